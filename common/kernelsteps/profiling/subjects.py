"""What a profile or an estimate is of: a rung and its problem, or a RawKernel and its launch."""

from collections.abc import Callable, Sequence
from typing import Any

from kernelsteps.bench.report.tables import shape_name
from kernelsteps.measure.problem import Problem
from kernelsteps.measure.trials import seeded
from kernelsteps.runtime import backends
from kernelsteps.runtime.call import watching
from kernelsteps.runtime.raw import RawKernel


def launch_of(
    caller: str,
    kernel: RawKernel,
    grid: Sequence[int] | None,
    block: Sequence[int] | None,
    args: Sequence[Any] | None,
    dtype: object,
    shape: object,
) -> tuple[Sequence[int], Sequence[int], Sequence[Any]]:
    """The grid, the block and the arguments, all of which a RawKernel must be given."""
    if dtype is not None or shape is not None:
        raise TypeError(
            f"{caller}: dtype and shape are for a rung, and a RawKernel has its own arrays: "
            "leave them out"
        )
    if grid is None or block is None or args is None:
        raise TypeError(
            f"{caller}: {kernel.name} is a RawKernel, so grid, block and args must follow it, "
            "as in its launch"
        )
    return grid, block, args


def refuse_launch(
    caller: str, rung: str, grid: object, block: object, args: object, shared_mem: int
) -> None:
    """Raise if a rung was given what only a RawKernel takes."""
    if not (grid is None and block is None and args is None and shared_mem == 0):
        raise TypeError(
            f"{caller}: {rung} is a rung, which picks its own grid and block: give it only "
            "`dtype=` and `shape=`"
        )


def rung_title(problem: Problem, rung: str) -> str:
    return f"{rung}, {problem.dtype}, {shape_name(problem.shape)}"


def rung_call(problem: Problem, rung: str) -> Callable[[], object]:
    """A call of the rung on host arrays. What prepares those, such as repacking, is skipped."""
    with backends.dry_run(), watching(skip=True):
        return problem.launcher(rung, seeded())
