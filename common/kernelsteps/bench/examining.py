"""The checks that a reader's kernel must pass before `ks.benchmark` times it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from kernelsteps.bench import check_shapes, sampling
from kernelsteps.bench.problem_arrays import hard_values
from kernelsteps.bench.readers_kernel import ReadersKernel
from kernelsteps.measure import hard_cases
from kernelsteps.measure.checker import Verdict
from kernelsteps.measure.hard_cases import Shape, Values
from kernelsteps.runtime import backends
from kernelsteps.runtime.call import Launch
from kernelsteps.runtime.errors import KernelError, TooSlowError, WrongResultError
from kernelsteps.sim.report import Report

DryRun = Sequence[tuple[Launch, Report]]

_MOST_WORK = 3e8  # instructions of single threads: what the simulator runs in a few seconds
_MOST_WORK_IN_DOUBT = 1.2e9  # the same, once a grid seems too small for its result
_FAR_SHORT = 0.6  # of the result. The uneven shares of a persistent grid seem to be more
_FAILURES = (AssertionError, KernelError, ValueError)
# What can come of a tile that hangs over an edge. None is a launch that was refused.
_AT_EDGES = (
    None,
    "access out of bounds",
    "misaligned access",
    "data race",
    "read of unwritten shared memory",
    "divergent barrier",
    "divergent warp",
    "deadlock",
    "endless loop",
    "failed assertion",
)


def _require(verdict: Verdict, shape: Shape, values: Values = Values.ORDINARY) -> Verdict:
    if not verdict.passed:
        kind = "" if values is Values.ORDINARY else f", with {values.value}"
        raise WrongResultError(f"Your kernel is wrong at the shape {shape}{kind}: {verdict.detail}")
    return verdict


def require_right(mine: ReadersKernel, shape: Shape, values: Values = Values.ORDINARY) -> Verdict:
    """On the current backend. Raises AssertionError for a wrong result."""
    return _require(mine.judge(shape, values), shape, values)


def _hint(mine: ReadersKernel, shape: Shape, error: Exception, limits: Mapping[str, int]) -> str:
    """How to ask for whole tiles, if they cure the error and the kernel would then pass."""
    whole = check_shapes.whole_tiles(mine.problem, shape)
    diagnosis = error.diagnosis if isinstance(error, KernelError) else None
    if whole == shape or diagnosis not in _AT_EDGES or isinstance(error, TooSlowError):
        return ""
    try:
        require_right(mine, whole)
        at_small_shapes(mine, check_shapes.small_shapes(mine.problem, False, limits), None)
        at_real_shape(mine, mine.dry_run(), whole)
    except _FAILURES:
        return ""
    example = {list(check_shapes.axes(mine.problem))[-1]: 8}
    cure = (
        f"add its other limits to `multiples={limits}`"
        if limits
        else f"state its limits, as in `multiples={example}`"
    )
    return (
        f"It is right at {whole}. If it is written for whole tiles only, {cure}, or pass "
        "`ragged=False`."
    )


def at_small_shapes(
    mine: ReadersKernel, shapes: Sequence[Shape], limits: Mapping[str, int] | None
) -> None:
    """In the simulator, with ordinary values at each shape, and each hard kind at one of them.

    `limits` are the reader's, if the shapes are ragged but for those. An error that whole tiles
    would cure then says how to ask for them.
    """
    with backends.use_backend("sim", check=True):
        for shape in shapes:
            try:
                require_right(mine, shape)
            except _FAILURES as error:
                if limits is not None and (hint := _hint(mine, shape, error, limits)):
                    error.args = (f"{error}\n\n{hint}",)
                raise
        depths = [check_shapes.depth(mine.problem, shape) for shape in shapes]
        for values in hard_values(mine.problem):
            require_right(mine, shapes[hard_cases.for_hard_values(values, depths)], values)


def _is_affordable(dry_run: DryRun, most: float) -> bool:
    counts = [report.counters for _, report in dry_run]
    work = sum(one.active_lanes + one.tensor_flops / 8 for one in counts)
    return work <= most or not any(report.estimated for _, report in dry_run)


def _at_full_width(mine: ReadersKernel, small: Shape | None, most_work: float) -> bool:
    """Run whole grids with a short loop, to see what they leave out. True if the widest ran."""
    ran = False
    for shape in check_shapes.at_full_width(mine.problem, small) if small else ():
        trial = replace(mine, problem=replace(mine.problem, shape=shape))
        if ran := _is_affordable(trial.dry_run(), most_work):
            require_right(mine, shape)
    return ran


def _in_a_sample(mine: ReadersKernel, launch: Launch, small: Shape | None) -> str:
    """Says what it compared, if anything. Only a whole grid proves that a part is left out."""
    sample = mine.judge_sample()
    _require(sample.verdict, mine.problem.shape)
    if not sample.elements:
        return ""
    words = f"and at this size in a sample of its blocks, which wrote {sample.elements:,} elements"
    share = sample.per_block * math.prod(launch.grid)
    if share > 0.999 or _at_full_width(mine, small, _MOST_WORK_IN_DOUBT):
        return words
    if share < _FAR_SHORT and not sample.has_corner:
        words += (
            f". But at that rate its grid writes only {share:.0%} of the result, and the last "
            "element was not among them: check that the grid covers it all"
        )
    return words


def at_real_shape(mine: ReadersKernel, dry_run: DryRun, small: Shape | None) -> str:
    """Compare as much as the simulator can of the real shape, and say how much that was.

    Where no blocks can be run alone, the shape `small` stands in, with the real sizes of the result
    and then with the real length of the loop.
    """
    shape = mine.problem.shape
    with backends.use_backend("sim", check=True):
        if _is_affordable(dry_run, _MOST_WORK):
            require_right(mine, shape)
            return "and at this size"
        alone = sampling.blocks_stand_alone([report for _, report in dry_run])
        if alone and (words := _in_a_sample(mine, dry_run[0][0], small)):
            return words
        _at_full_width(mine, small, _MOST_WORK)
        deep = small and check_shapes.at_full_depth(mine.problem, small)
        if deep and math.prod(deep) < math.prod(shape):
            require_right(mine, deep)
            return f"and at {deep}. This size is too large to compare without a GPU"
    return "but this size is too large to compare without a GPU"


def covered(mine: ReadersKernel, shapes: Sequence[Shape], multiples: Mapping[str, int]) -> str:
    """What `at_small_shapes` has tried, as the start of a sentence."""
    limits = [f"{name} a multiple of {size}" for name, size in multiples.items() if size > 1]
    kinds = [values.value for values in hard_values(mine.problem)]
    count = f"{len(shapes)} small shape{'s' * (len(shapes) > 1)}"
    within = f" ({hard_cases.listed(limits)})" if limits else ""
    return f"Yours is right in the simulator on {count}{within}, on {hard_cases.listed(kinds)}"
