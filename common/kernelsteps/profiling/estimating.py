"""`ks.estimate`: check a call, have the model time it, and explain each launch."""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from kernelsteps.bench import edited, estimating, probed_cards, work
from kernelsteps.bench.probed_cards import ProbedCard
from kernelsteps.bench.suites import problems
from kernelsteps.bench.work import Work
from kernelsteps.ops.ladders import RACED
from kernelsteps.primitives.rung import find
from kernelsteps.profiling import advice, bottleneck, replay, subjects
from kernelsteps.profiling.breakdown import Breakdown
from kernelsteps.profiling.estimate_report import Estimate, Part
from kernelsteps.runtime import backends, simulator
from kernelsteps.runtime.errors import TooSlowError, message_alone
from kernelsteps.runtime.raw import RawKernel

CHECK_SECONDS = 1.5  # that a launch's dry run may take
_UNCHECKED = (
    "It was not checked for mistakes, which would take too long at this size. Run it in the "
    "simulator at a small one."
)


@message_alone
def estimate(
    kernel: str | RawKernel | Callable[[], object],
    grid: Sequence[int] | None = None,
    block: Sequence[int] | None = None,
    args: Sequence[Any] | None = None,
    shared_mem: int = 0,
    *,
    dtype: object = None,
    shape: Sequence[int] | None = None,
    card: str | os.PathLike[str] | None = None,
    warm: bool = False,
    dependent: bool = False,
) -> Estimate:
    """How long a kernel would take on a card, and why. It needs no GPU, and changes no array.

    `kernel` is a RawKernel, followed by the arguments of its launch, which may be `dependent`. Or
    it is a rung's name, with the `dtype` and `shape` of its problem if the usual ones will not do.
    Or it is a function without arguments: that is called twice, and its launches add up.

    `card` is the name or the file of one that was probed, and by default the H100. Inputs start in
    global memory, or in L2 if they are `warm`.

    >>> import kernelsteps as ks
    >>> found = ks.estimate("gemm_naive", shape=(1024, 1024, 1024), card="H100")
    >>> found.bound, found.advice[0].topic, found.seconds > 1e-3
    ('memory-bound', 'coalescing', True)
    """
    for name, flag in (("warm", warm), ("dependent", dependent)):
        if not isinstance(flag, bool):
            raise TypeError(f"estimate: {name} is {flag!r}, but must be True or False")
    if not (isinstance(kernel, str) or callable(kernel)):
        raise TypeError(
            f"estimate: kernel is of type {type(kernel).__name__}, but must be a rung's name, a "
            "ks.RawKernel, or a function that launches kernels, as in lambda: ks.gemm(A, B)"
        )
    probed = probed_cards.find("estimate", card)
    if dependent and not isinstance(kernel, RawKernel):
        raise TypeError("estimate: dependent is for a RawKernel. Others launch as their code says")

    with backends.dry_run(), simulator.dispatching_as(probed.card):
        if isinstance(kernel, RawKernel):
            given = subjects.launch_of("estimate", kernel, grid, block, args, dtype, shape)
            run = functools.partial(kernel, *given, shared_mem, dependent=dependent)
            return _of_launch(kernel.name, run, given[2], probed, warm)
        if isinstance(kernel, str):
            subjects.refuse_launch("estimate", kernel, grid, block, args, shared_mem)
            return _of_rung(kernel, dtype, shape, probed, warm)
        others = (grid, block, args, shared_mem or None, dtype, shape)
        return _of_function(kernel, any(one is not None for one in others), probed, warm)


def of_call(
    title: str,
    run: Callable[[], object],
    counted: Sequence[Work] | None,
    probed: ProbedCard,
    warm: bool = False,
) -> Estimate:
    """`counted` is what a dry run has found of its launches, or None if it has had none."""
    launches = estimating.of_call(run, probed, warm)
    if not launches:
        raise ValueError(
            f"estimate: {title} launches nothing. A grid needs at least one block, and only "
            "kernels that run through kernelsteps count, not torch's or CuPy's"
        )
    parts, left = [], list(counted or ())
    for one in launches:
        name = one.launch.kernel.name
        place = next((n for n, own in enumerate(left) if own.launch.kernel.name == name), None)
        counts = None if place is None else left.pop(place)
        breakdown = Breakdown(one)
        verdict = bottleneck.of_estimate(breakdown, counts)
        parts.append(Part(breakdown, verdict, advice.for_estimate(one, counts, probed, verdict)))
    notes = (_UNCHECKED,) if counted is None else ()
    return Estimate(title, probed.card.name, warm, tuple(parts), notes)


@contextlib.contextmanager
def _unless_too_slow() -> Iterator[None]:
    """Give up the `with` block if a launch in it takes too long."""
    seconds = min(CHECK_SECONDS, backends.settings().max_seconds)
    with contextlib.suppress(TooSlowError), backends.use_backend("sim", max_seconds=seconds):
        yield


def _of_launch(
    title: str, run: Callable[[], object], args: Sequence[Any], probed: ProbedCard, warm: bool
) -> Estimate:
    counted = None
    with _unless_too_slow():
        counted = [
            work.of_launch(launch, report, replay.array_bytes(launch, args))
            for launch, report in work.dry_run(run)
        ]
    return of_call(title, run, counted, probed, warm)


def _of_rung(rung: str, dtype: object, shape: object, probed: ProbedCard, warm: bool) -> Estimate:
    problem = problems.for_rungs("estimate", [rung], dtype, shape, counted=False)
    if lacking := find("estimate", rung, RACED).refuses(problem.dtype, probed.card):
        raise ValueError(f"estimate: {lacking}")
    work.require_room("estimate", problem, [rung])
    counted = None
    with _unless_too_slow():
        counted = [work.of_rung(problem, rung)]
    title = subjects.rung_title(problem, rung)
    found = of_call(title, subjects.rung_call(problem, rung), counted, probed, warm)
    if any(edited.is_edited(part.model.launch.kernel) for part in found.parts):
        return found
    return replace(found, notes=())  # the course's own code has been checked


def _of_function(
    function: Callable[[], object], has_more: bool, probed: ProbedCard, warm: bool
) -> Estimate:
    name = getattr(getattr(function, "func", function), "__name__", "<lambda>")
    title = "the function" if name == "<lambda>" else name
    if has_more or _needs_arguments(function):
        raise TypeError(
            f"estimate: {title} is called with no arguments, and picks its own grids and shapes. "
            "Wrap the whole call, as in ks.estimate(lambda: ks.gemm(A, B))"
        )
    counted = None
    with _unless_too_slow():
        # Its arrays are unknown, so each launch is taken to need all the bytes that it asks for.
        counted = [
            work.of_launch(launch, report, work.asked_bytes(report.counters))
            for launch, report in work.dry_run(function)
        ]
    found = of_call(title, function, counted, probed, warm)
    if name == "<lambda>" and len(found.parts) == 1:
        return replace(found, title=found.parts[0].kernel)
    return found


def _needs_arguments(function: Callable[..., object]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    except ValueError:  # it has no signature to ask
        pass
    return False
