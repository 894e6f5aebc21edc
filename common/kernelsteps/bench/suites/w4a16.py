"""Check W4A16 rungs, and race them against 16-bit cuBLAS, torch's int4 kernel and a bare read."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kernelsteps.measure import checker, problem, timer
from kernelsteps.measure.checker import Expectation, Verdict, without_tf32
from kernelsteps.measure.machine import measuring_card
from kernelsteps.measure.problem import Candidates, bind_candidates
from kernelsteps.measure.quant_reference import codes_and_scales
from kernelsteps.measure.results import Entry, Race
from kernelsteps.measure.room import needs_room
from kernelsteps.measure.trials import entered, judged, seeded, unavailable, with_edges, worst
from kernelsteps.ops.linear import w4a16_ladder
from kernelsteps.ops.linear.api import linear
from kernelsteps.primitives.rung import find
from kernelsteps.quant.ggml import FORMATS, Q4_0
from kernelsteps.quant.tensor import QuantizedTensor, dequantize, quantize
from kernelsteps.runtime.cards import Card
from kernelsteps.runtime.errors import KernelError

READING, TORCH_INT4 = "only reading the weights", "torch's int4 kernel"


def reference_weights(data: Tensor) -> Tensor:
    """The N x K values that these Q4_0 bytes stand for. float32 holds them exactly."""
    codes, scales = codes_and_scales(data)
    return codes.float().sub_(8).mul_(scales).flatten(1)


def random_weights(n: int, k: int, generator: torch.Generator) -> QuantizedTensor:
    """Any codes, under scales of either sign. Quantizing would take the simulator long."""
    size, device = (n, k // Q4_0.block_size), generator.device
    blocks = torch.empty(*size, Q4_0.block_bytes, dtype=torch.uint8, device=device)
    blocks.random_(generator=generator)
    scales = torch.randn(*size, 1, generator=generator, device=device) / 64
    blocks[..., :2] = scales.half().view(torch.uint8)
    return QuantizedTensor.from_bytes(blocks.flatten(1), Q4_0.name, (n, k))


def expect(x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Expectation:
    """As for a product, and each weight may have been rounded to x's type, in either direction."""

    def tile(rows: slice, cols: slice) -> Expectation:
        a, b = x[rows], weights[cols].T
        product = checker.expect_tile(a, b, x.dtype, None if bias is None else bias[cols], 1, 1)
        spread = (a.double().square() @ b.double().square()).sqrt_()
        product.bound.add_(spread, alpha=2 * torch.finfo(x.dtype).eps)
        return product

    return checker.in_tiles((len(x), len(weights)), x.shape[1], tile, x.device)


def _judge(
    kernel: str | None, expected: Expectation, x: Tensor, w: QuantizedTensor, bias: Tensor | None
) -> Verdict:
    # The result gets the memory that this has just let go, and so starts as NaNs.
    checker.poisoned((len(x), w.shape[0]), x.dtype, x.device)
    return judged(kernel, expected, linear(x, w, bias, kernel=kernel))


def _torch_int4(x: Tensor, data: Tensor, exact: Tensor, sets: int) -> timer.Rival:
    """On the same codes, in bfloat16. Raises RuntimeError if it cannot run, or is wrong."""
    codes, scales = codes_and_scales(data)
    codes, x = codes.flatten(1), x.bfloat16()
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    table = torch.cat([scales, 0 * scales], -1).transpose(0, 1).bfloat16().contiguous()
    copies = [(packed.clone(), table.clone()) for _ in range(sets)]

    def rival(index: int) -> Tensor:
        return torch._weight_int4pack_mm(x, copies[index][0], Q4_0.block_size, copies[index][1])

    if not (rival(0) - exact).norm() < 0.02 * exact.norm():
        raise RuntimeError("its result is not the product")
    return rival


@dataclass(frozen=True)
class Copies:
    """One layer's weights in each form, as many times over as it takes to keep them out of L2."""

    plain: Sequence[QuantizedTensor]
    prepared: Sequence[QuantizedTensor]
    dense: Sequence[Tensor]

    @classmethod
    def of(cls, w: QuantizedTensor, dtype: torch.dtype, card: Card) -> "Copies":
        """The dense ones are of this type."""
        sets, values = range(timer.buffer_sets(w.nbytes, card.l2_bytes)), reference_weights(w.data)
        plain = [QuantizedTensor.from_bytes(w.data.clone(), w.format, w.shape) for _ in sets]
        dense = [values.to(dtype, copy=True) for _ in sets]
        return cls(plain, [one.prepare() for one in plain], dense)

    def dense_rival(self, x: Tensor) -> timer.Rival:
        """The peer: cuBLAS on the same weights in 16 bits."""

        def rival(index: int) -> Tensor:
            with without_tf32():
                return x @ self.dense[index].T

        return rival


@dataclass(frozen=True)
class W4A16Problem(problem.Problem):
    """M tokens times N x K weights in Q4_0."""

    layout: str = "Q4_0"

    ladder = "w4a16"
    # One block; inside one tile; ragged on every side; more tokens than a tile; K for many steps.
    check_shapes = ((1, 1, 32), (3, 13, 96), (11, 77, 416), (37, 136, 128), (2, 40, 4640))

    def inputs(self, generator: torch.Generator) -> tuple[Tensor, QuantizedTensor]:
        """Random x and weights."""
        (m, n, k), device = self.shape, generator.device
        x, w = (torch.randn(rows, k, generator=generator, device=device) for rows in (m, n))
        return x.to(getattr(torch, self.dtype.name)), quantize(w.div_(16), Q4_0.name)

    def stand_ins(self, generator: torch.Generator) -> tuple[Tensor, QuantizedTensor]:
        """Activations and weights like those of `inputs`, made without running a kernel."""
        m, n, k = self.shape
        x = torch.randn(m, k, generator=generator, device=generator.device)
        return x.to(getattr(torch, self.dtype.name)), random_weights(n, k, generator)

    @property
    def array_bytes(self) -> int:
        """Of x, the weights and y."""
        m, n, k = self.shape
        return m * (k + n) * self.dtype.size + n * k // Q4_0.block_size * Q4_0.block_bytes

    def runner(self, kernel: str, generator: torch.Generator) -> Callable[[], object]:
        """On weights in the form that the rung reads."""
        x, w = self.stand_ins(generator)
        packed = find("runner", kernel, w4a16_ladder.LADDER).packed
        return functools.partial(linear, x, w.prepare() if packed else w, kernel=kernel)

    def attempt(self, kernel: str) -> Verdict:
        """Run this rung once on host arrays, without a bias, and judge its result."""
        x, w = self.inputs(torch.Generator().manual_seed(0))
        return _judge(kernel, expect(x, reference_weights(w.data)), x, w, None)

    @needs_room
    def check(self, kernel: str) -> Verdict:
        """With and without a bias."""

        def cases() -> Iterator[tuple[str, Verdict]]:
            generator = seeded()
            for shape in self.check_shapes:
                x, w = W4A16Problem(shape, self.dtype).inputs(generator)
                for bias in (None, x.new_empty(shape[1]).normal_(generator=generator)):
                    case = f"at M, N, K = {shape} {'without' if bias is None else 'with'} a bias"
                    yield (
                        case,
                        _judge(kernel, expect(x, reference_weights(w.data), bias), x, w, bias),
                    )

        return worst(cases())

    @needs_room
    def race(
        self, kernels: Sequence[str] | None = None, candidates: Candidates | None = None
    ) -> Race:
        """Beside torch's int4 kernel, and one that only reads."""
        card = measuring_card()
        x, w = self.inputs(torch.Generator("cuda").manual_seed(0))
        expected, copies = expect(x, reference_weights(w.data)), Copies.of(w, x.dtype, card)

        def ours(kernel: str | None, weights: Sequence[QuantizedTensor], index: int) -> object:
            return linear(x, weights[index], kernel=kernel)

        entries, sets = [], len(copies.plain)
        rivals: dict[str, timer.Rival] = {}
        chosen = w4a16_ladder.choose(self.shape, self.dtype, Q4_0, True, card)
        for kernel in [None] if kernels is None else kernels:
            rung = find("race", kernel, w4a16_ladder.LADDER) if kernel else chosen
            name = rung.name if rung else "expanded weights"
            weights = copies.plain if rung and not rung.packed else copies.prepared
            trial = functools.partial(_judge, kernel, expected, x, weights[0], None)
            entries.append(entered("linear", name, with_edges(trial, self, kernel)))
            if entries[-1].status == "ok":
                rivals[name] = functools.partial(ours, kernel, weights)

        try:
            rivals[TORCH_INT4] = _torch_int4(x, w.data, expected.exact, sets)
            entries.append(Entry(kernel=TORCH_INT4, status="ok"))
        except RuntimeError as error:
            entries.append(unavailable(TORCH_INT4, error))
        entries.append(Entry(kernel=READING, status="ok"))
        rivals[READING] = lambda index: timer.read(copies.plain[index].data)
        rivals[self.peer] = copies.dense_rival(x)
        timings = timer.race(rivals | bind_candidates(candidates, sets), sets)
        return self.outcome(
            "dispatch" if kernels is None else "rungs", entries, timings, candidates=candidates
        )


def _always(work: Callable[[], object]) -> timer.Rival:
    return lambda index: work()


@needs_room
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
            most = 0.12 if form == "mxfp4" else 0.09  # its scale is only a power of two
            if not (dequantize(q, dtype).float() - x).norm() < most * x.float().norm():
                raise KernelError(f"{name} does not come back from {form} as it should")
            there, back = f"{name} to {form}", f"{form} to {name}"
            rivals[there] = functools.partial(quantize, x, form, check=False)
            rivals[back] = functools.partial(dequantize, q, dtype)
            moved[there] = moved[back] = x.nbytes + q.nbytes
        timings = timer.race({key: _always(work) for key, work in rivals.items()})
        found |= {key: moved[key] / timing.median for key, timing in timings.items()}
    return found
