"""The contests of the operator interface. Each function makes one, on the generator's device."""

import functools
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Generator, Tensor
from torch.nn import functional

from kernelsteps.measure import checker, timer
from kernelsteps.measure.checker import Expectation
from kernelsteps.measure.contest import Contest, Run
from kernelsteps.ops.extras import conv
from kernelsteps.ops.gemm import grouped_launch
from kernelsteps.ops.gemm.api import gemm
from kernelsteps.ops.gemm.grouped import grouped_gemm
from kernelsteps.ops.gemm.variants import gemm_with_activation, gemm_with_bias, splitk_gemm
from kernelsteps.runtime import backends, dtypes

Shape = tuple[int, int, int]
LIBRARY = "kernelsteps"
_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "gelu": functional.gelu,
    "swish": functional.silu,
}


def random(generator: Generator, *shape: int, dtype: torch.dtype = torch.float16) -> Tensor:
    """An array of standard normal values, on the generator's device."""
    return torch.randn(shape, generator=generator, device=generator.device).to(dtype)


def sets_for(generator: Generator, bytes_read: int) -> int:
    """How many sets of inputs a contest needs."""
    simulated = generator.device.type == "cpu"
    return 1 if simulated else timer.buffer_sets(bytes_read, backends.card().l2_bytes)


def _pairs(
    generator: Generator, shape: Shape, dtype: torch.dtype, layout: str = "NT"
) -> list[tuple[Tensor, Tensor]]:
    """Sets of A and B. With the layout "NT", B is stored transposed."""
    m, n, k = shape
    a, b = (random(generator, *size, dtype=dtype) for size in ((m, k), (n, k)))
    b = b.T if layout == "NT" else b.T.contiguous()
    return [(a.clone(), b.clone()) for _ in range(sets_for(generator, a.nbytes + b.nbytes))]


def product(
    generator: Generator,
    shape: Shape,
    dtype: torch.dtype = torch.float16,
    layout: str = "NT",
    kernels: Sequence[str] = (),
    splits: Sequence[int] = (),
) -> Contest:
    """The library's choice against cuBLAS. These rungs, and K in so many parts, run beside it."""
    pairs, is_fp8 = _pairs(generator, shape, dtype, layout), dtype.itemsize == 1
    c = pairs[0][0].new_empty(shape[:2], dtype=torch.float16 if is_fp8 else dtype)
    expected, one = checker.expect(*pairs[0], c.dtype), torch.ones((), device=c.device)

    def run(function: Callable[..., object], **options: object) -> Run:
        return lambda index, c: function(*pairs[index], c, **options)

    def theirs(index: int, c: Tensor) -> Tensor:
        if is_fp8:
            return torch._scaled_mm(*pairs[index], one, one, out_dtype=c.dtype, out=c)
        return torch.mm(*pairs[index], out=c)

    ours = {LIBRARY: run(gemm)} | {name: run(gemm, kernel=name) for name in kernels}
    ours |= {f"split_k={parts}": run(splitk_gemm, split_k=parts) for parts in splits}
    peer = "torch._scaled_mm" if is_fp8 else "cuBLAS", theirs
    name = dtypes.of(dtype).name
    return Contest(f"{name} {layout}", shape, name, len(pairs), c, lambda _: expected, ours, peer)


def epilogues(generator: Generator, shape: Shape) -> Contest:
    """Against our own plain product, and torch's product followed by a second kernel."""
    # Sums of about 1, where the activations bend.
    pairs = [(a, b * shape[2] ** -0.5) for a, b in _pairs(generator, shape, torch.float16)]
    bias, c = random(generator, shape[1]), random(generator, *shape[:2])

    def run(name: str, index: int, c: Tensor) -> object:
        if "bias" not in name:
            return gemm_with_activation(*pairs[index], c, activation=name)
        return gemm_with_bias(*pairs[index], bias, c, activation=name.partition(", ")[2] or "none")

    def expect(name: str) -> Expectation:
        before = checker.expect(*pairs[0], torch.float32, bias, 1, "bias" in name)
        return before.through(_FUNCTIONS.get(name.split()[-1], torch.clone), c.dtype)

    def apart(index: int, c: Tensor) -> Tensor:
        return functional.gelu(torch.addmm(bias, *pairs[index], out=c))

    ours: dict[str, Run] = {
        name: functools.partial(run, name) for name in ("bias", *_FUNCTIONS, "bias, gelu")
    }
    peer: tuple[str, Run] = "our plain product", lambda index, c: gemm(*pairs[index], c)
    others = {"torch: addmm, then gelu": apart}
    return Contest("float16 NT", shape, "float16", len(pairs), c, expect, ours, peer, others)


def grouped(generator: Generator, count: int, rows: tuple[int, int], n: int, k: int) -> Contest:
    """As the experts of one layer: each has its own weights, and between so many rows."""
    seeded = torch.Generator().manual_seed(0)
    heights = torch.randint(rows[0], rows[1] + 1, (count,), generator=seeded).tolist()
    a, c = random(generator, sum(heights), k), random(generator, sum(heights), n)
    weights = random(generator, count, n, k).mT
    sets = [list(weights.clone()) for _ in range(sets_for(generator, weights.nbytes))]
    shapes, a_list = [(m, n, k) for m in heights], a.split(heights)
    parts = [checker.expect(x, w, c.dtype) for x, w in zip(a_list, weights, strict=True)]
    expected = Expectation(torch.cat([p.exact for p in parts]), torch.cat([p.bound for p in parts]))

    def together(kernel: str | None) -> Run:
        return lambda i, c: grouped_gemm(shapes, a_list, sets[i], c.split(heights), kernel=kernel)

    def loop(multiply: Callable[[Tensor, Tensor, Tensor], object]) -> Run:
        return lambda index, c: list(map(multiply, a_list, sets[index], c.split(heights)))

    first = grouped_launch.GROUPED.name
    ours = {LIBRARY: together(None), first: together(first), "a loop over ks.gemm": loop(gemm)}
    peer = "a loop over cuBLAS", loop(lambda a, b, c: torch.mm(a, b, out=c))
    label, shape = f"{count} of {rows[0]}–{rows[1]} rows", (len(a), n, k)
    return Contest(label, shape, "float16", len(sets), c, lambda _: expected, ours, peer)


def convolution(
    generator: Generator, images: int, channels: int, side: int, stride: int, last: bool
) -> Contest:
    """3 x 3 filters, as many as there are channels. `last` stores the channels last."""
    order = torch.channels_last if last else torch.contiguous_format
    x = random(generator, images, channels, side, side).contiguous(memory_format=order)
    w = random(generator, channels, channels, 3, 3).contiguous(memory_format=order)
    sets = [(x.clone(), w.clone()) for _ in range(sets_for(generator, x.nbytes + w.nbytes))]
    size = images, channels, *itertools.repeat(-(-side // stride), 2)
    y = torch.empty(size, dtype=x.dtype, device=x.device, memory_format=order)
    patches = functional.unfold(x.float(), 3, padding=1, stride=stride).half()
    flat = checker.expect(w.flatten(1), patches, y.dtype)
    expected = Expectation(flat.exact.view(size), flat.bound.view(size))

    def theirs(index: int, _: Tensor) -> Tensor:
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            return functional.conv2d(*sets[index], stride=stride, padding=1)

    ours: dict[str, Run] = {
        LIBRARY: lambda index, y: conv.conv2d(*sets[index], None, y, stride=stride, padding=1)
    }
    label = f"{'NHWC' if last else 'NCHW'}, {channels} channels of {side}×{side}, stride {stride}"
    shape = channels, y.numel() // channels, 9 * channels
    return Contest(
        label, shape, "float16", len(sets), y, lambda _: expected, ours, ("cuDNN", theirs)
    )
