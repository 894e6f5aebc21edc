"""Check GEMM rungs, and race them against their peer."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kernelsteps.measure import checker, timer
from kernelsteps.measure.checker import Expectation, Verdict, without_tf32
from kernelsteps.measure.machine import measuring_card
from kernelsteps.measure.problem import Candidates, Problem, bind_candidates
from kernelsteps.measure.results import Entry, Race
from kernelsteps.measure.room import empty_pools, needs_room
from kernelsteps.measure.trials import entered, judged, seeded, unavailable, worst
from kernelsteps.ops.gemm import ladder as gemm_ladder
from kernelsteps.ops.gemm import launch as gemm_launch
from kernelsteps.ops.gemm.api import gemm
from kernelsteps.ops.gemm.product import Product
from kernelsteps.runtime import backends
from kernelsteps.runtime.arrays import describe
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

    def output(self, device: str = "cuda") -> Tensor:
        """A C that fails the check wherever it is not written."""
        return checker.poisoned(self.shape[:2], self.result_type, device)

    @property
    def array_bytes(self) -> int:
        """Of A, B and C."""
        m, n, k = self.shape
        return (m + n) * k * self.dtype.size + m * n * self.result_type.itemsize

    def runner(self, kernel: str, generator: torch.Generator) -> Callable[[], object]:
        """With the tile that the library picks."""
        arrays = *self.inputs(generator), self.output(generator.device.type)
        return functools.partial(gemm, *arrays, kernel=kernel)

    def attempt(self, kernel: str) -> Verdict:
        """With the rung's largest tile."""
        rung = gemm_ladder.named("counts", kernel)
        a, b = self.inputs(torch.Generator().manual_seed(0))
        c = self.output("cpu")
        arrays = [describe("counts", name, x) for name, x in zip("ABC", (a, b.T, c), strict=True)]
        with calling("counts", arrays, arrays[2:]) as call:
            left, right, result = map(call.view, arrays)
            largest = replace(rung, tilings=rung.tilings[:1])
            gemm_launch.run(call, largest, Product(left, right, result))
        return checker.expect(a, b, c.dtype).judge(c)

    def check(self, kernel: str) -> Verdict:
        """At the rung's own depth."""
        return check(kernel, self.dtype)

    def race(
        self, kernels: Sequence[str] | None = None, candidates: Candidates | None = None
    ) -> Race:
        """Check these rungs, or the library's own choice, and time those that are right."""
        return race(self, kernels, candidates=candidates)


def usual_layout(dtype: DType) -> str:
    """The layout that every rung of this type reads without a copy."""
    return "NN" if dtype == FLOAT32 else "NT"


def label(kernel: str, stages: int | None) -> str:
    """A rung's name in a race, with its pipeline's depth if one was chosen."""
    return f"{kernel}, {stages} stages" if stages else kernel


@needs_room
def check(kernel: str | None, dtype: DType, stages: int | None = None) -> Verdict:
    """Run a rung on each of CHECK_SHAPES, plain and with alpha and beta: the worst verdict."""
    return worst(_cases(kernel, dtype, stages))


def _cases(kernel: str | None, dtype: DType, stages: int | None) -> Iterator[tuple[str, Verdict]]:
    generator, simulated = seeded(), backends.backend() == "sim"
    for shape in SMALL_SHAPES if simulated and dtype == FLOAT32 else CHECK_SHAPES:
        problem = GemmProblem(shape, dtype, usual_layout(dtype))
        a, b = problem.inputs(generator)
        for alpha, beta in ((1, 0), (2, -3)):
            c = problem.output(generator.device.type)
            if beta:
                c.random_(-100, 100, generator=generator)
            expected = checker.expect(a, b, c.dtype, c, alpha, beta)
            gemm(a, b, c, alpha=alpha, beta=beta, kernel=kernel, stages=stages)
            case = f"at M, N, K = {shape} with alpha={alpha} and beta={beta}"
            yield case, judged(kernel, expected, c)


@needs_room
def race(
    problem: GemmProblem,
    kernels: Sequence[str] | None = None,
    depths: Sequence[int | None] = (None,),
    candidates: Candidates | None = None,
) -> Race:
    """Check these rungs, or the library's own choice, and time those that are right."""
    card = measuring_card()
    generator = torch.Generator("cuda").manual_seed(0)
    m, n, k = problem.shape
    count = timer.buffer_sets((m + n) * k * problem.dtype.size, card.l2_bytes)
    inputs = [problem.inputs(generator) for _ in range(count)]
    outputs = [problem.output() for _ in range(min(count, timer.buffer_sets(m * n, card.l2_bytes)))]
    expected = checker.expect(*inputs[0], problem.result_type)

    def ours(kernel: str | None, stages: int | None, index: int) -> Tensor:
        c = outputs[index % len(outputs)]
        return gemm(*inputs[index], c, kernel=kernel, stages=stages)  # type: ignore[no-any-return]

    def theirs(index: int) -> Tensor:
        multiply = torch._int_mm if problem.dtype == INT8 else torch.mm
        return multiply(*inputs[index], out=outputs[index % len(outputs)])

    def trial(expected: Expectation, kernel: str | None, stages: int | None) -> Verdict:
        verdict = judged(kernel, expected, ours(kernel, stages, 0))
        if not (verdict.passed and kernel):
            return verdict
        edges = check(kernel, problem.dtype, stages)
        return verdict if edges.passed else edges

    entries = []
    rivals: dict[str, timer.Rival] = {}
    for kernel in [None] if kernels is None else kernels:
        for stages in depths:
            outputs[0].copy_(checker.poisoned((), problem.result_type, outputs[0].device))
            name = label(kernel or gemm_ladder.choose("gemm", problem.dtype, card).name, stages)
            entries.append(
                entered("gemm", name, functools.partial(trial, expected, kernel, stages))
            )
            if entries[-1].status == "ok":
                rivals[name] = functools.partial(ours, kernel, stages)

    del expected  # two float64 arrays, whose room the peer and the graphs may need
    empty_pools()
    with without_tf32():
        peer = Entry(kernel=problem.peer, status="ok")
        try:
            theirs(0)
            rivals[peer.kernel] = theirs
        except RuntimeError as error:  # _int_mm, for one, takes only some shapes
            peer = unavailable(peer.kernel, error)
        timings = timer.race(rivals | bind_candidates(candidates, count), count)
    return problem.outcome(
        "dispatch" if kernels is None else "rungs", entries, timings, peer, candidates
    )
