"""Check the rungs of `quantized_gemm`, and race them against float16 cuBLAS."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelsteps.measure import checker, problem, timer
from kernelsteps.measure.checker import Expectation, Verdict
from kernelsteps.measure.machine import measuring_card
from kernelsteps.measure.problem import Candidates, bind_candidates
from kernelsteps.measure.results import Race
from kernelsteps.measure.room import needs_room
from kernelsteps.measure.trials import entered, judged, seeded, with_edges, worst
from kernelsteps.ops.linear import scaled_ladder
from kernelsteps.ops.linear.prepared import prepare_weights
from kernelsteps.ops.linear.quantized_gemm import quantized_gemm
from kernelsteps.quant.narrow import QUANT_TYPES
from kernelsteps.runtime.dtypes import INT8

_MANY_ROWS = (131, 77, 301)


class Operands(NamedTuple):
    """The first four arguments of `quantized_gemm`."""

    a: Tensor
    b: Tensor
    scales_a: Tensor
    scales_b: Tensor

    def expect(self, result_type: torch.dtype) -> Expectation:
        """As for any product on tensor cores, of A and B times their scales."""

        def tile(rows: slice, cols: slice) -> Expectation:
            a = self.a[rows].double() * self.scales_a[rows, None]
            b = self.b[:, cols].double() * self.scales_b[cols]
            return checker.expect_tile(a, b, result_type)

        k, n = self.b.shape
        return checker.in_tiles((len(self.a), n), k, tile, self.a.device)


@dataclass(frozen=True)
class ScaledProblem(problem.Problem):
    """Its layout is a quant_type, and its type that of A."""

    layout: str = ""

    ladder = "quantized_gemm"
    # One element; inside one tile; ragged on every side; more rows than a tile; K for many steps.
    check_shapes = ((1, 1, 1), (3, 13, 96), (11, 77, 301), (37, 136, 128), (2, 40, 4640))

    def __post_init__(self) -> None:
        if not self.layout:
            object.__setattr__(self, "layout", "w4a8" if self.dtype == INT8 else "w8a16")

    def inputs(self, generator: torch.Generator) -> Operands:
        """Random operands that use all their bits."""
        (m, n, k), kind = self.shape, QUANT_TYPES[self.layout]

        def draw(rows: int, bits: int) -> tuple[Tensor, Tensor]:
            dtype = torch.int8 if bits < 16 else getattr(torch, self.dtype.name)
            values = torch.empty(rows, k, dtype=dtype, device=generator.device)
            scales = torch.rand(rows, generator=generator, device=generator.device) + 0.5
            if bits == 16:
                return values.normal_(generator=generator), scales
            limit = 2 ** (bits - 1)
            return values.random_(-limit, limit, generator=generator), scales / limit

        (a, scales_a), (b, scales_b) = draw(m, kind.activation_bits), draw(n, kind.weight_bits)
        return Operands(a, b.T, scales_a, scales_b)

    def _judge(self, kernel: str | None, operands: Operands) -> Verdict:
        a, b, scales_a, scales_b = operands
        c = checker.poisoned(self.shape[:2], torch.float16, a.device)
        prepared = prepare_weights(b, self.layout)
        quantized_gemm(a, prepared, scales_a, scales_b, c, quant_type=self.layout, kernel=kernel)
        return judged(kernel, operands.expect(c.dtype), c)

    @property
    def array_bytes(self) -> int:
        """Of A, the narrow weights, the scales and C."""
        (m, n, k), bits = self.shape, QUANT_TYPES[self.layout].weight_bits
        return m * k * self.dtype.size + n * k * bits // 8 + 4 * (m + n) + 2 * m * n

    def runner(self, kernel: str, generator: torch.Generator) -> Callable[[], object]:
        """A function that runs this rung on prepared weights, unchecked."""
        a, b, *scales = self.inputs(generator)
        given = a, prepare_weights(b, self.layout, check=False), *scales
        return functools.partial(self._multiply, kernel, *given)

    def _multiply(self, kernel: str | None, *operands: Any) -> object:
        """Into float16, as the peer does."""
        return quantized_gemm(
            *operands, quant_type=self.layout, dtype="float16", kernel=kernel, check=False
        )

    def attempt(self, kernel: str) -> Verdict:
        """Run this rung once on prepared weights on the host, and judge its result."""
        return self._judge(kernel, self.inputs(torch.Generator().manual_seed(0)))

    @needs_room
    def check(self, kernel: str) -> Verdict:
        """With every quant_type that has this type, and once with the rung for many rows."""

        def cases() -> Iterator[tuple[str, Verdict]]:
            generator = seeded()
            runs = [*((shape, kernel) for shape in self.check_shapes), (_MANY_ROWS, None)]
            for name, kind in QUANT_TYPES.items():
                for shape, rung in runs if self.dtype in kind.activation_types else ():
                    small = replace(self, shape=shape, layout=name)
                    case = f"at M, N, K = {shape} in {name}" + ", by the library's GEMM" * (
                        not rung
                    )
                    yield case, small._judge(rung, small.inputs(generator))

        return worst(cases())

    @needs_room
    def race(
        self, kernels: Sequence[str] | None = None, candidates: Candidates | None = None
    ) -> Race:
        """On prepared weights. The peer multiplies the same values, in float16."""
        card, kind = measuring_card(), QUANT_TYPES[self.layout]
        operands = self.inputs(torch.Generator("cuda").manual_seed(0))
        sets = timer.buffer_sets(operands.b.numel() * kind.weight_bits // 8, card.l2_bytes)
        prepared = [prepare_weights(operands.b, self.layout) for _ in range(sets)]
        a = (operands.a * operands.scales_a[:, None]).half()
        b = (operands.b * operands.scales_b).half()
        dense = [b.clone() for _ in range(sets)]

        def ours(kernel: str | None, index: int) -> object:
            given = operands.a, prepared[index], operands.scales_a, operands.scales_b
            return self._multiply(kernel, *given)

        entries = []
        rivals: dict[str, timer.Rival] = {self.peer: lambda index: a @ dense[index]}
        for kernel in [None] if kernels is None else kernels:
            name = kernel or scaled_ladder.choose(len(a), kind, self.dtype, True, card).name
            trial = with_edges(functools.partial(self._judge, kernel, operands), self, kernel)
            entries.append(entered("quantized_gemm", name, trial))
            if entries[-1].status == "ok":
                rivals[name] = functools.partial(ours, kernel)
        timings = timer.race(rivals | bind_candidates(candidates, sets), sets)
        return self.outcome(
            "dispatch" if kernels is None else "rungs", entries, timings, candidates=candidates
        )

    @property
    def peer(self) -> str:
        """Whatever the type of A."""
        return "float16 cuBLAS"
