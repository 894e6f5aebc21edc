"""Check W4A16 rungs, and race them against 16-bit cuBLAS, torch's int4 kernel and a bare read."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kernelsteps.measure import checker, timer
from kernelsteps.measure.checker import Expectation, Verdict
from kernelsteps.measure.gemm import without_tf32
from kernelsteps.measure.machine import measuring_card
from kernelsteps.measure.results import Entry, Race
from kernelsteps.measure.trials import entered, judged, seeded
from kernelsteps.ops import w4a16_ladder
from kernelsteps.ops.formats import BLOCK_SIZE, FORMATS, Q4_0
from kernelsteps.ops.linear import linear
from kernelsteps.ops.quantized import QuantizedTensor, dequantize, quantize
from kernelsteps.ops.rung import find
from kernelsteps.runtime.arrays import describe
from kernelsteps.runtime.call import calling
from kernelsteps.runtime.dtypes import DType
from kernelsteps.runtime.errors import KernelError

READING, TORCH_INT4 = "only reading the weights", "torch's int4 kernel"
# One block; inside one tile; ragged on every side; more tokens than a tile; K for many laps.
CHECK_SHAPES = ((1, 1, 32), (3, 13, 96), (11, 77, 416), (37, 136, 128), (2, 40, 4640))
# Beyond this many tokens a rung would take most of a race's time, to show nothing new.
MOST_TOKENS = {"w4a16_naive": 1, "w4a16_warp": 64}


def _codes_and_scales(data: Tensor) -> tuple[Tensor, Tensor]:
    """Q4_0 in plain PyTorch, as (N, blocks, 32) and (N, blocks, 1). It owes nothing to a kernel."""
    blocks = data.reshape(len(data), -1, Q4_0.block_bytes)
    codes = torch.cat([blocks[..., 2:] & 15, blocks[..., 2:] >> 4], -1)
    return codes, blocks[..., :2].contiguous().view(torch.float16)


def reference_weights(data: Tensor) -> Tensor:
    """The N x K values that these Q4_0 bytes stand for. float32 holds them exactly."""
    codes, scales = _codes_and_scales(data)
    return ((codes.float() - 8) * scales).flatten(1)


def expect(x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Expectation:
    """As for a product, and each weight may have been rounded to x's type, in either direction."""
    offsets = None if bias is None else bias.expand(len(x), -1)
    product = checker.expect(x, weights.T, x.dtype, offsets, 1, 1)
    spread = (x.double().square() @ weights.double().square().T).sqrt_()
    return Expectation(
        product.exact, product.bound.add_(spread, alpha=2 * torch.finfo(x.dtype).eps)
    )


@dataclass(frozen=True)
class Problem:
    """M tokens times N x K weights in Q4_0."""

    shape: tuple[int, int, int]
    dtype: DType
    layout: str = "Q4_0"

    def inputs(self, generator: torch.Generator) -> tuple[Tensor, QuantizedTensor]:
        """Random x and weights."""
        (m, n, k), device = self.shape, generator.device
        x, w = (torch.randn(rows, k, generator=generator, device=device) for rows in (m, n))
        return x.to(getattr(torch, self.dtype.name)), quantize(w / 16, Q4_0.name)


def _judge(
    kernel: str | None, expected: Expectation, x: Tensor, w: QuantizedTensor, bias: Tensor | None
) -> Verdict:
    # The result gets the memory that this has just let go, and so starts as NaNs.
    checker.poisoned((len(x), w.shape[0]), x.dtype, x.device)
    return judged(kernel, expected, linear(x, w, bias, kernel=kernel))


def check(kernel: str | None, dtype: DType) -> Verdict:
    """Run a rung on each of CHECK_SHAPES, with and without a bias: the worst verdict."""
    generator, worst = seeded(), Verdict(0, 0.0)
    for shape in CHECK_SHAPES:
        x, w = Problem(shape, dtype).inputs(generator)
        offsets = x.new_empty(shape[1]).normal_(generator=generator)
        for bias in (None, offsets):
            verdict = _judge(kernel, expect(x, reference_weights(w.data), bias), x, w, bias)
            if not verdict.passed:
                case = f"at M, N, K = {shape} {'without' if bias is None else 'with'} a bias"
                return Verdict(verdict.wrong, verdict.worst, f"{case}, {verdict.detail}")
            worst = max(worst, verdict, key=lambda verdict: verdict.worst)
    return worst


def _read(data: Tensor) -> None:
    with calling("read", [array := describe("read", "data", data)]) as call:
        file, constants = "common/kernels/read_bytes.cu", ("kThreads", "kBytes")
        kernel = call.kernel(file, "read_bytes", (), constants)
        threads, each = kernel.constants.values()
        arguments = call.view(array), data.numel() // 16, None
        call.launch(
            kernel, (-(-data.numel() // each),), (threads,), arguments, 0, call.card.sm >= 90
        )


def _torch_int4(x: Tensor, data: Tensor, exact: Tensor, sets: int) -> timer.Rival:
    """On the same codes, in bfloat16. Raises RuntimeError if it cannot run, or is wrong."""
    codes, scales = _codes_and_scales(data)
    codes, x = codes.flatten(1), x.bfloat16()
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    table = torch.cat([scales, 0 * scales], -1).transpose(0, 1).bfloat16().contiguous()
    copies = [(packed.clone(), table.clone()) for _ in range(sets)]

    def rival(index: int) -> Tensor:
        return torch._weight_int4pack_mm(x, copies[index][0], BLOCK_SIZE, copies[index][1])

    if not (rival(0) - exact).norm() < 0.02 * exact.norm():
        raise RuntimeError("its result is not the product")
    return rival


def race(problem: Problem, kernels: Sequence[str] | None = None) -> Race:
    """Check these rungs, or the library's own choice, and time those that are right."""
    card, tokens = measuring_card(), problem.shape[0]
    x, w = problem.inputs(torch.Generator("cuda").manual_seed(0))
    weights = reference_weights(w.data)
    expected, sets = expect(x, weights), timer.buffer_sets(w.nbytes, card.l2_bytes)
    plain = [QuantizedTensor.from_bytes(w.data.clone(), w.format, w.shape) for _ in range(sets)]
    prepared = [one.prepare() for one in plain]
    dense = [weights.to(x.dtype, copy=True) for _ in range(sets)]

    def ours(kernel: str | None, copies: list[QuantizedTensor], index: int) -> object:
        return linear(x, copies[index], kernel=kernel)

    def trial(kernel: str | None, copy: QuantizedTensor) -> Verdict:
        verdict = _judge(kernel, expected, x, copy, None)
        if not (verdict.passed and kernel and tokens == 1):
            return verdict
        edges = check(kernel, problem.dtype)
        return verdict if edges.passed else edges

    entries = []
    rivals: dict[str, timer.Rival] = {}
    chosen = w4a16_ladder.choose(problem.shape, problem.dtype, Q4_0, True, card)
    for kernel in [None] if kernels is None else kernels:
        rung = find("race", kernel, w4a16_ladder.LADDER) if kernel else chosen
        name = rung.name if rung else "expanded weights"
        copies = plain if rung and not rung.packed else prepared
        entries.append(entered("linear", name, functools.partial(trial, kernel, copies[0])))
        if entries[-1].status == "ok":
            rivals[name] = functools.partial(ours, kernel, copies)

    try:
        rivals[TORCH_INT4] = _torch_int4(x, w.data, expected.exact, sets)
        entries.append(Entry(kernel=TORCH_INT4, status="ok"))
    except RuntimeError as error:
        entries.append(
            Entry(kernel=TORCH_INT4, status="unavailable", note=str(error).splitlines()[0])
        )
    entries.append(Entry(kernel=READING, status="ok"))
    rivals[READING] = lambda index: _read(plain[index].data)
    rivals["cuBLAS"] = lambda index: x @ dense[index].T
    with without_tf32():
        timings = timer.race(rivals, sets)

    return Race(
        ladder="w4a16",
        kind="dispatch" if kernels is None else "rungs",
        dtype=problem.dtype.name,
        layout=problem.layout,
        shape=problem.shape,
        peer=Entry(kernel="cuBLAS", status="ok", seconds=timings["cuBLAS"]),
        entries=tuple(e.model_copy(update={"seconds": timings.get(e.kernel)}) for e in entries),
    )


def _always(work: Callable[[], object]) -> timer.Rival:
    return lambda index: work()


def bandwidths() -> dict[str, float]:
    """Bytes read and written a second: for each type by a copy, and by each conversion."""
    found: dict[str, float] = {}
    for dtype in (torch.float16, torch.float32):
        x, name = torch.randn(2**13, 2**13, dtype=dtype, device="cuda"), str(dtype).split(".")[1]
        rivals: dict[str, Callable[[], object]] = {
            f"copy of {name}": functools.partial(torch.neg, x)
        }
        moved = {f"copy of {name}": 2 * x.nbytes}
        for form in FORMATS:
            q = quantize(x, form)
            if not (dequantize(q, dtype).float() - x).norm() < 0.09 * x.float().norm():
                raise KernelError(f"{name} does not come back from {form} as it should")
            there, back = f"{name} to {form}", f"{form} to {name}"
            rivals[there] = functools.partial(quantize, x, form, check=False)
            rivals[back] = functools.partial(dequantize, q, dtype)
            moved[there] = moved[back] = x.nbytes + q.nbytes
        timings = timer.race({key: _always(work) for key, work in rivals.items()})
        found |= {key: moved[key] / timing.median for key, timing in timings.items()}
    return found
