"""The cases of the operator interface. Each function makes one, on the generator's device."""

import itertools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Generator, Tensor
from torch.nn import functional

from kernelsteps.measure import checker, timer
from kernelsteps.measure.case import (
    LIBRARY,
    Baseline,
    BenchmarkCase,
    Candidate,
    Comparison,
    rotating,
)
from kernelsteps.measure.checker import Expectation
from kernelsteps.measure.results import Parameters
from kernelsteps.measure.timer import Run
from kernelsteps.measure.trials import random
from kernelsteps.ops.extras import conv
from kernelsteps.ops.gemm import grouped_launch
from kernelsteps.ops.gemm.api import gemm
from kernelsteps.ops.gemm.grouped import grouped_gemm
from kernelsteps.ops.gemm.variants import gemm_with_activation, gemm_with_bias, splitk_gemm
from kernelsteps.runtime import dtypes

Shape = tuple[int, int, int]
_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "gelu": functional.gelu,
    "swish": functional.silu,
}


def _case(
    parameters: Parameters,
    sets: int,
    comparison: Comparison,
    ours: Mapping[str, Run],
    peer: Baseline,
) -> BenchmarkCase:
    candidates = [Candidate(name, run, comparison) for name, run in ours.items()]
    return BenchmarkCase(parameters, [*candidates, peer], [peer.name], sets)


def _parameters(shape: Shape, dtype: torch.dtype, layout: str) -> Parameters:
    name = dtypes.of(dtype).name
    return Parameters(dtype=name, shape=shape, layout=layout, label=f"{name} {layout}")


def _pairs(
    generator: Generator, shape: Shape, dtype: torch.dtype, layout: str = "NT"
) -> list[tuple[Tensor, Tensor]]:
    """Sets of A and B. With the layout "NT", B is stored transposed."""
    m, n, k = shape
    a, b = (random(generator, *size, dtype=dtype) for size in ((m, k), (n, k)))
    b = b.T if layout == "NT" else b.T.contiguous()
    return [(a.clone(), b.clone()) for _ in range(timer.buffer_sets(a.nbytes + b.nbytes))]


def product(
    generator: Generator,
    shape: Shape,
    dtype: torch.dtype = torch.float16,
    layout: str = "NT",
    kernels: Sequence[str] = (),
    splits: Sequence[int] = (),
) -> BenchmarkCase:
    """The library's choice against cuBLAS. These rungs, and K in so many parts, run beside it."""
    pairs, is_fp8 = _pairs(generator, shape, dtype, layout), dtype.itemsize == 1
    c = pairs[0][0].new_empty(shape[:2], dtype=torch.float16 if is_fp8 else dtype)
    out, one = rotating(c, len(pairs)), torch.ones((), device=c.device)

    def run(function: Callable[..., object], **options: object) -> Run:
        return lambda index: function(*pairs[index], out(index), **options)

    def theirs(index: int) -> Tensor:
        if is_fp8:
            return torch._scaled_mm(*pairs[index], one, one, out_dtype=c.dtype, out=out(index))
        return torch.mm(*pairs[index], out=out(index))

    ours = {LIBRARY: run(gemm)} | {name: run(gemm, kernel=name) for name in kernels}
    ours |= {f"split_k={parts}": run(splitk_gemm, split_k=parts) for parts in splits}
    peer = Baseline("torch._scaled_mm" if is_fp8 else "cuBLAS", theirs)
    comparison = Comparison(lambda: checker.expect(*pairs[0], c.dtype), c)
    return _case(_parameters(shape, dtype, layout), len(pairs), comparison, ours, peer)


def epilogues(generator: Generator, shape: Shape) -> BenchmarkCase:
    """Against our own plain product, and torch's product followed by a second kernel."""
    # Sums of about 1, where the activations bend.
    pairs = [(a, b * shape[2] ** -0.5) for a, b in _pairs(generator, shape, torch.float16)]
    bias, c = random(generator, shape[1]), random(generator, *shape[:2])
    out = rotating(c, len(pairs))

    def fused(with_bias: bool, activation: str) -> Candidate:
        def run(index: int) -> object:
            if with_bias:
                return gemm_with_bias(*pairs[index], bias, out(index), activation=activation)
            return gemm_with_activation(*pairs[index], out(index), activation=activation)

        def expect() -> Expectation:
            before = checker.expect(*pairs[0], torch.float32, bias, 1, with_bias)
            return before.through(_FUNCTIONS.get(activation, torch.clone), c.dtype)

        name = f"bias, {activation}".removesuffix(", none") if with_bias else activation
        return Candidate(name, run, Comparison(expect, c))

    def apart(index: int) -> Tensor:
        return functional.gelu(torch.addmm(bias, *pairs[index], out=out(index)))

    calls: list[Candidate | Baseline] = [
        fused(True, "none"),
        *(fused(False, activation) for activation in _FUNCTIONS),
        fused(True, "gelu"),
        Baseline("torch: addmm, then gelu", apart),
        Baseline("our plain product", lambda index: gemm(*pairs[index], out(index))),
    ]
    return BenchmarkCase(_parameters(shape, c.dtype, "NT"), calls, [calls[-1].name], len(pairs))


def grouped(
    generator: Generator, count: int, rows: tuple[int, int], n: int, k: int
) -> BenchmarkCase:
    """As the experts of one layer: each has its own weights, and between so many rows."""
    seeded = torch.Generator().manual_seed(0)
    heights = torch.randint(rows[0], rows[1] + 1, (count,), generator=seeded).tolist()
    a, c = random(generator, sum(heights), k), random(generator, sum(heights), n)
    weights = random(generator, count, n, k).mT
    sets = [list(weights.clone()) for _ in range(timer.buffer_sets(weights.nbytes))]
    shapes, a_list, out = [(m, n, k) for m in heights], a.split(heights), rotating(c, len(sets))

    def expect() -> Expectation:
        parts = [checker.expect(x, w, c.dtype) for x, w in zip(a_list, sets[0], strict=True)]
        return Expectation(torch.cat([p.exact for p in parts]), torch.cat([p.bound for p in parts]))

    def together(kernel: str | None) -> Run:
        return lambda i: grouped_gemm(shapes, a_list, sets[i], out(i).split(heights), kernel=kernel)

    def loop(multiply: Callable[[Tensor, Tensor, Tensor], object]) -> Run:
        return lambda i: list(map(multiply, a_list, sets[i], out(i).split(heights)))

    first = grouped_launch.GROUPED.name
    ours = {LIBRARY: together(None), first: together(first), "a loop over ks.gemm": loop(gemm)}
    peer = Baseline("a loop over cuBLAS", loop(lambda a, b, c: torch.mm(a, b, out=c)))
    label = f"{count} of {rows[0]}–{rows[1]} rows"
    parameters = Parameters(dtype="float16", shape=(len(a), n, k), label=label)
    return _case(parameters, len(sets), Comparison(expect, c), ours, peer)


def convolution(
    generator: Generator, images: int, channels: int, side: int, stride: int, last: bool
) -> BenchmarkCase:
    """3 x 3 filters, as many as there are channels. `last` stores the channels last."""
    order = torch.channels_last if last else torch.contiguous_format
    x = random(generator, images, channels, side, side).contiguous(memory_format=order)
    w = random(generator, channels, channels, 3, 3).contiguous(memory_format=order)
    sets = [(x.clone(), w.clone()) for _ in range(timer.buffer_sets(x.nbytes + w.nbytes))]
    size = images, channels, *itertools.repeat(-(-side // stride), 2)
    y = torch.empty(size, dtype=x.dtype, device=x.device, memory_format=order)
    out, layout = rotating(y, len(sets)), "NHWC" if last else "NCHW"

    def expect() -> Expectation:
        patches = functional.unfold(x.float(), 3, padding=1, stride=stride).half()
        flat = checker.expect(w.flatten(1), patches, y.dtype)
        return Expectation(flat.exact.view(size), flat.bound.view(size))

    def ours(index: int) -> object:
        return conv.conv2d(*sets[index], None, out(index), stride=stride, padding=1)

    def theirs(index: int) -> Tensor:
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            return functional.conv2d(*sets[index], stride=stride, padding=1)

    shape = channels, y.numel() // channels, 9 * channels  # of the product that it amounts to
    sizes = f"{channels} channels of {side}×{side}, stride {stride}"
    parameters = Parameters(dtype="float16", shape=shape, layout=layout, label=layout, sizes=sizes)
    peer = Baseline("cuDNN", theirs)
    return _case(parameters, len(sets), Comparison(expect, y), {LIBRARY: ours}, peer)
