"""Let a reader's own kernel stand where a lesson's function takes a rung's name.

A rung knows how it is launched, and a reader's kernel does not. So it comes as the report of one
`simulate`, as a RawKernel that stands for its latest one, or as a function that launches it on a
problem's arrays, as for `ks.benchmark`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, TypeAlias

from kernelsteps.runtime import backends, dtypes, raw, simulator
from kernelsteps.runtime.errors import WrongResultError
from kernelsteps.runtime.raw import RawKernel
from kernelsteps.sim.report import Report

if TYPE_CHECKING:
    from kernelsteps.measure.problem import Problem

AnyKernel: TypeAlias = str | Report | RawKernel | Callable[..., object]


def own_report(caller: str, kernel: object) -> Report | None:
    """That of a launch which the reader has made. None for a rung's name, or for a function."""
    if isinstance(kernel, Report):
        return kernel
    if isinstance(kernel, RawKernel):
        if latest := raw.latest_simulation(kernel):
            return latest.report
        raise ValueError(
            f"{caller}: {kernel.name} has not been simulated yet, so its grid and arguments are "
            "unknown: call its `simulate(grid, block, args)` first"
        )
    if isinstance(kernel, str) or callable(kernel):
        return None
    raise TypeError(
        f"{caller}: got a {type(kernel).__name__}, but needs a rung's name, a RawKernel, the "
        "report that its `simulate` returns, or a function that launches it"
    )


def problem_for(
    caller: str, kernels: Sequence[AnyKernel], dtype: object, shape: object, operation: str
) -> "Problem":
    """That of the rungs among these. Without any, it is the operation's."""
    from kernelsteps.bench.problem_arrays import ARGUMENTS  # only now, since these need torch
    from kernelsteps.bench.suites import problems
    from kernelsteps.ops.ladders import LADDERS

    rungs = [kernel for kernel in kernels if isinstance(kernel, str)]
    if kernels and not rungs:
        if not isinstance(operation, str) or operation not in ARGUMENTS:
            raise ValueError(
                f"{caller}: operation is {operation!r}, but must be one of {', '.join(ARGUMENTS)}"
            )
        ladder, element = LADDERS[operation], dtype and dtypes.parse(caller, dtype)
        rungs = [next((rung for rung in ladder if element in rung.types), ladder[0]).name]
    return problems.for_rungs(caller, rungs, dtype, shape, counted=True)


def launched(caller: str, launch: Callable[..., object], problem: "Problem") -> list[Report]:
    """Simulate a function's launches on a problem. Raises AssertionError if its result is wrong.

    A product's operands are both row-major, as `ks.benchmark` gives them.
    """
    from kernelsteps.bench.problem_arrays import ARGUMENTS
    from kernelsteps.bench.readers_kernel import ReadersKernel

    if problem.ladder not in ARGUMENTS:
        raise TypeError(f"{caller}: beside these rungs, pass a RawKernel that you have simulated")
    own = replace(problem, layout="NN") if problem.ladder == "gemm" else problem
    with backends.use_backend("sim"), simulator.recording() as reports:
        verdict = ReadersKernel(launch, own).judge(own.shape)
    if not verdict.passed:
        raise WrongResultError(f"Your kernel is wrong at the shape {own.shape}: {verdict.detail}")
    return reports
