"""Check rungs in the simulator, and count what they do there."""

import dataclasses
from collections.abc import Sequence

import torch

from kernelsteps.measure import checker, gemm, w4a16
from kernelsteps.measure.checker import Verdict
from kernelsteps.measure.results import Entry, Race
from kernelsteps.ops import gemm_ladder, gemm_launch
from kernelsteps.ops.gemm import require_simulable
from kernelsteps.ops.linear import linear
from kernelsteps.runtime import backends, simulator
from kernelsteps.runtime.arrays import describe
from kernelsteps.runtime.call import calling
from kernelsteps.runtime.dtypes import FLOAT32, DType
from kernelsteps.runtime.errors import CompileError, KernelError, TooSlowError
from kernelsteps.sim.report import Counters

Problem = gemm.Problem | w4a16.Problem
LAYER_SHAPE = (1, 512, 2048)  # for the W4A16 rungs


def usual_shape(dtype: DType) -> tuple[int, int, int]:
    """A product that takes a GEMM rung under a second."""
    return (256, 256, 256) if dtype == FLOAT32 else (512, 512, 512)


def _product(problem: gemm.Problem, kernel: str) -> Verdict:
    rung = gemm_ladder.named("counts", kernel)
    a, b = problem.inputs(torch.Generator().manual_seed(0))
    c = problem.output("cpu")
    arrays = [describe("counts", name, x) for name, x in zip("ABC", (a, b.T, c), strict=True)]
    with calling("counts", arrays, arrays[2:]) as call:
        left, right, result = map(call.view, arrays)
        largest = dataclasses.replace(rung, tilings=rung.tilings[:1])
        gemm_launch.run(call, largest, gemm_launch.Product(left, right, result, 1, 0))
    return checker.expect(a, b, c.dtype).judge(c)


def _layer(problem: w4a16.Problem, kernel: str) -> Verdict:
    x, w = problem.inputs(torch.Generator().manual_seed(0))
    return w4a16.expect(x, w4a16.reference_weights(w.data)).judge(linear(x, w, kernel=kernel))


def count(problem: Problem, kernel: str) -> Entry:
    """Run a rung as it runs on a large problem: with large tiles, and more of them than SMs."""
    require_simulable("counts", problem.dtype, problem.shape[:2], problem.shape[2])
    with backends.use_backend("sim"), simulator.recording() as reports, simulator.shrunk(2):
        verdict = (
            _product(problem, kernel)
            if isinstance(problem, gemm.Problem)
            else _layer(problem, kernel)
        )
    if not verdict.passed:
        return Entry(kernel=kernel, status="wrong", note=verdict.detail)
    counters = Counters(report.counters for report in reports if report.kernel == kernel)
    return Entry(kernel=kernel, status="ok", error=verdict.worst, counts=dict(counters))


def check(problem: Problem, kernel: str) -> Verdict:
    """On the awkward shapes of the problem's ladder."""
    return (gemm if isinstance(problem, gemm.Problem) else w4a16).check(kernel, problem.dtype)  # type: ignore[no-any-return]


def as_race(problem: Problem, entries: Sequence[Entry]) -> Race:
    """Counted entries, in the form in which results are kept."""
    return Race(
        ladder="gemm" if isinstance(problem, gemm.Problem) else "w4a16",
        kind="counts",
        dtype=problem.dtype.name,
        layout=problem.layout,
        shape=problem.shape,
        peer=Entry(kernel=gemm.peer_name(problem.dtype), status="unavailable"),
        entries=tuple(entries),
    )


def survey(problem: Problem, kernels: Sequence[str]) -> Race:
    """Count each rung, and check it on the awkward shapes too. A broken one is marked wrong."""

    def entry(kernel: str) -> Entry:
        try:
            counted = count(problem, kernel)
            if counted.status != "ok" or (edges := check(problem, kernel)).passed:
                return counted
            return Entry(kernel=kernel, status="wrong", note=edges.detail)
        except TooSlowError:
            raise
        except (CompileError, KernelError, ValueError, TypeError) as error:
            return Entry(kernel=kernel, status="wrong", note=str(error))

    return as_race(problem, [entry(kernel) for kernel in kernels])
