"""Check rungs in the simulator, and count what they do there."""

from collections.abc import Sequence
from dataclasses import replace

from kernelsteps.measure.problem import Problem
from kernelsteps.measure.results import Entry, Race
from kernelsteps.ops.gemm.call import require_simulable
from kernelsteps.runtime import backends, simulator
from kernelsteps.runtime.dtypes import FLOAT32, DType
from kernelsteps.runtime.errors import CompileError, KernelError, TooSlowError
from kernelsteps.sim.report import Counters

LAYER_SHAPE = (1, 512, 2048)  # for the rungs with quantized weights


def usual_shape(dtype: DType) -> tuple[int, int, int]:
    """A product that takes a GEMM rung under a second."""
    return (256, 256, 256) if dtype == FLOAT32 else (512, 512, 512)


def count(problem: Problem, kernel: str) -> Entry:
    """Run a rung as it runs on a large problem: with large tiles, and more of them than SMs."""
    require_simulable("counts", problem.dtype, problem.shape[:2], problem.shape[2])
    on_two_sms = simulator.dispatching_as(replace(simulator.CARD, multiprocessors=2))
    with backends.use_backend("sim"), simulator.recording() as reports, on_two_sms:
        verdict = problem.attempt(kernel)
    if not verdict.passed:
        return Entry(kernel=kernel, status="wrong", note=verdict.detail)
    counters = Counters(report.counters for report in reports if report.kernel == kernel)
    return Entry(kernel=kernel, status="ok", error=verdict.worst, counts=dict(counters))


def survey(problem: Problem, kernels: Sequence[str]) -> Race:
    """Count each rung, and check it on the awkward shapes too. A broken one is marked wrong."""

    def entry(kernel: str) -> Entry:
        try:
            counted = count(problem, kernel)
            if counted.status != "ok" or (edges := problem.check(kernel)).passed:
                return counted
            return Entry(kernel=kernel, status="wrong", note=edges.detail)
        except TooSlowError:
            raise
        except (CompileError, KernelError, ValueError, TypeError) as error:
            return Entry(kernel=kernel, status="wrong", note=str(error))

    return problem.counted(map(entry, kernels))
