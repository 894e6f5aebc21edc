"""Check GEMM rungs in the simulator, and count what they do there."""

import dataclasses
from collections.abc import Sequence

import torch

from kernelsteps.measure import checker, gemm
from kernelsteps.measure.gemm import Problem
from kernelsteps.measure.results import Entry, Race
from kernelsteps.ops import gemm_ladder, gemm_launch
from kernelsteps.ops.gemm import require_simulable
from kernelsteps.runtime import backends, simulator
from kernelsteps.runtime.arrays import describe
from kernelsteps.runtime.call import calling
from kernelsteps.runtime.dtypes import FLOAT32, DType
from kernelsteps.runtime.errors import CompileError, KernelError, TooSlowError
from kernelsteps.sim.report import Counters


def usual_shape(dtype: DType) -> tuple[int, int, int]:
    """One that takes a rung under a second."""
    return (256, 256, 256) if dtype == FLOAT32 else (512, 512, 512)


def count(problem: Problem, kernel: str) -> Entry:
    """Run a rung as it runs on a large product: with its largest tile, and more tiles than SMs."""
    rung = gemm_ladder.named("counts", kernel)
    if reason := rung.refuses_type(problem.dtype):
        raise TypeError(f"counts: {reason}")
    require_simulable("counts", problem.dtype, problem.shape[:2], problem.shape[2])
    a, b = problem.inputs(torch.Generator().manual_seed(0))
    c = problem.output("cpu")
    arrays = [describe("counts", name, x) for name, x in zip("ABC", (a, b.T, c), strict=True)]
    with (
        backends.use_backend("sim"),
        simulator.recording() as reports,
        calling("counts", arrays, arrays[2:]) as call,
    ):
        call.card = dataclasses.replace(call.card, multiprocessors=2)
        left, right, result = map(call.view, arrays)
        largest = dataclasses.replace(rung, tilings=rung.tilings[:1])
        gemm_launch.run(call, largest, gemm_launch.Product(left, right, result, 1, 0))

    verdict = checker.expect(a, b, c.dtype).judge(c)
    if not verdict.passed:
        return Entry(kernel=kernel, status="wrong", note=verdict.detail)
    counters = Counters(report.counters for report in reports if report.kernel == kernel)
    return Entry(kernel=kernel, status="ok", error=verdict.worst, counts=dict(counters))


def as_race(problem: Problem, entries: Sequence[Entry]) -> Race:
    """Counted entries, in the form in which results are kept."""
    return Race(
        ladder="gemm",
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
            if counted.status != "ok" or (edges := gemm.check(kernel, problem.dtype)).passed:
                return counted
            return Entry(kernel=kernel, status="wrong", note=edges.detail)
        except TooSlowError:
            raise
        except (CompileError, KernelError, ValueError, TypeError) as error:
            return Entry(kernel=kernel, status="wrong", note=str(error))

    return as_race(problem, [entry(kernel) for kernel in kernels])
