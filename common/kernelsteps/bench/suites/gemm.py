"""The GEMM ladder's problem: its checks, and its case against cuBLAS."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kernelsteps.measure import checker, timer
from kernelsteps.measure.case import Baseline, BenchmarkCase, Candidate, Comparison
from kernelsteps.measure.checker import Verdict
from kernelsteps.measure.problem import Problem, Shapes
from kernelsteps.measure.trials import Trials, judged, seeded
from kernelsteps.ops.gemm import dispatch as gemm_dispatch
from kernelsteps.ops.gemm import ladder as gemm_ladder
from kernelsteps.ops.gemm import launch as gemm_launch
from kernelsteps.ops.gemm.api import gemm
from kernelsteps.ops.gemm.product import Product
from kernelsteps.runtime import backends
from kernelsteps.runtime.arrays import Array, describe
from kernelsteps.runtime.call import calling
from kernelsteps.runtime.dtypes import FLOAT32, INT8, DType

LAYOUTS = ("NN", "NT", "TN", "TT")
# One element; inside one tile; ragged on every side; aligned but off the grid; a long K.
CHECK_SHAPES = ((1, 1, 1), (35, 79, 19), (257, 301, 131), (384, 528, 208), (130, 136, 1040))
# The same kinds, smaller, for where every multiply-add is simulated by itself.
SMALL_SHAPES = ((1, 1, 1), (35, 79, 19), (131, 141, 35), (144, 272, 48), (34, 40, 144))


@dataclass(frozen=True)
class GemmProblem(Problem):
    """An M x K matrix times a K x N one. A "T" in the layout marks one stored transposed."""

    depths: Sequence[int | None] = (None,)  # of the pipeline. Each rung runs at each of them

    ladder = "gemm"
    check_shapes = CHECK_SHAPES

    @property
    def peer(self) -> str:
        """torch has no other name for an int8 product."""
        return "torch._int_mm" if self.dtype == INT8 else "cuBLAS"

    def inputs(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Random A and B that use all their bits: on zeros a card runs cooler, and faster."""
        m, n, k = self.shape
        dtype, device = getattr(torch, self.dtype.name), generator.device

        def draw(rows: int, cols: int, letter: str) -> Tensor:
            size = (cols, rows) if letter == "T" else (rows, cols)
            stored = torch.empty(size, dtype=dtype, device=device)
            if self.dtype == INT8:
                stored.random_(-128, 128, generator=generator)
            else:
                stored.normal_(generator=generator)
            return stored.T if letter == "T" else stored

        return draw(m, k, self.layout[0]), draw(k, n, self.layout[1])

    @property
    def result_type(self) -> torch.dtype:
        """The type of C."""
        return torch.int32 if self.dtype == INT8 else getattr(torch, self.dtype.name)

    def output(self, device: torch.device | str) -> Tensor:
        """A C that fails the check wherever it is not written."""
        return checker.poisoned(self.shape[:2], self.result_type, device)

    @property
    def array_bytes(self) -> int:
        """Of A, B and C."""
        m, n, k = self.shape
        return (m + n) * k * self.dtype.size + m * n * self.result_type.itemsize

    def launcher(self, kernel: str, generator: torch.Generator) -> Callable[[], object]:
        """With the tile that the library picks."""
        arrays = *self.inputs(generator), self.output(generator.device)
        return functools.partial(gemm, *arrays, kernel=kernel)

    def attempt(self, kernel: str) -> Verdict:
        """With the rung's largest tile."""
        rung = gemm_ladder.named("counts", kernel)
        a, b = self.inputs(torch.Generator().manual_seed(0))
        c = self.output("cpu")
        multiply(replace(rung, tilings=rung.tilings[:1]), a, b, c)
        return checker.expect(a, b, c.dtype).judge(c)

    def trials(self, kernel: str, shapes: Shapes) -> Trials:
        """Plain, and with alpha and beta. Simulated float32 has SMALL_SHAPES for CHECK_SHAPES."""
        generator = seeded()
        if shapes is CHECK_SHAPES and self.dtype == FLOAT32 and backends.backend() == "sim":
            shapes = SMALL_SHAPES
        for stages, shape in itertools.product(self.depths, shapes):
            small = GemmProblem(shape, self.dtype, usual_layout(self.dtype))
            a, b = small.inputs(generator)
            for alpha, beta in ((1, 0), (2, -3)):
                c = small.output(generator.device)
                if beta:
                    c.random_(-100, 100, generator=generator)
                expected = checker.expect(a, b, c.dtype, c, alpha, beta)
                gemm(a, b, c, alpha=alpha, beta=beta, kernel=kernel, stages=stages)
                words = f"at M, N, K = {shape} with alpha={alpha} and beta={beta}"
                yield words, judged(kernel, expected, c)

    def case(self, kernels: Sequence[str | None]) -> BenchmarkCase:
        """All write into the same outputs."""
        generator, (m, n, k) = seeded(), self.shape
        sets = timer.buffer_sets((m + n) * k * self.dtype.size)
        inputs = [self.inputs(generator) for _ in range(sets)]
        count = min(sets, timer.buffer_sets(m * n))
        outputs = [self.output(generator.device) for _ in range(count)]
        comparison = Comparison(lambda: checker.expect(*inputs[0], self.result_type), outputs[0])

        def ours(kernel: str | None, stages: int | None) -> Candidate:
            name = kernel or chosen(*inputs[0], outputs[0])
            return Candidate(
                label(name, stages),
                lambda i: gemm(*inputs[i], outputs[i % count], kernel=kernel, stages=stages),
                comparison,
                replace(self, depths=[stages]).edges(kernel),
            )

        theirs = torch._int_mm if self.dtype == INT8 else torch.mm
        peer = Baseline(self.peer, lambda i: theirs(*inputs[i], out=outputs[i % count]))
        rungs = itertools.starmap(ours, itertools.product(kernels, self.depths))
        return BenchmarkCase(self.parameters, [*rungs, peer], [self.peer], sets)


def _described(a: Tensor, b: Tensor, c: Tensor) -> list[Array]:
    """With B as N x K, as a Product has it."""
    return [describe("gemm", name, x) for name, x in zip("ABC", (a, b.T, c), strict=True)]


def multiply(rung: gemm_ladder.GemmRung, a: Tensor, b: Tensor, c: Tensor) -> None:
    """Launch exactly this rung, with none of the choices that dispatch makes."""
    arrays = _described(a, b, c)
    with calling("gemm", arrays, arrays[2:]) as call:
        left, right, result = map(call.view, arrays)
        gemm_launch.run(call, rung, Product(left, right, result))


def chosen(a: Tensor, b: Tensor, c: Tensor) -> str:
    """The kernel that the library runs for these arrays."""
    left, right, result = (array.view for array in _described(a, b, c))
    return gemm_dispatch.choose("gemm", Product(left, right, result), backends.card()).rung.name


def usual_layout(dtype: DType) -> str:
    """The layout that every rung of this type reads without a copy."""
    return "NN" if dtype == FLOAT32 else "NT"


def label(kernel: str, stages: int | None) -> str:
    """A rung's name in a race, with its pipeline's depth if one was chosen."""
    return f"{kernel}, {stages} stages" if stages else kernel
