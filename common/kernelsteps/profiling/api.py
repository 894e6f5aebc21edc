"""`ks.profile`: gather what is known of one kernel on one card."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from kernelsteps.bench import ceilings, edited, probed_cards, stored, work
from kernelsteps.bench.ceilings import Ceilings
from kernelsteps.bench.run import ladder_shape
from kernelsteps.bench.suites import problems
from kernelsteps.bench.work import Work
from kernelsteps.measure import timer
from kernelsteps.measure.problem import Problem
from kernelsteps.measure.results import Timing
from kernelsteps.measure.trials import seeded
from kernelsteps.ops.ladders import RACED
from kernelsteps.primitives.rung import find
from kernelsteps.profiling import estimating, nsight, replay, subjects
from kernelsteps.profiling.estimate_report import Estimate
from kernelsteps.profiling.nsight import Reading
from kernelsteps.profiling.report import Profile
from kernelsteps.runtime import backends, gpu, sources
from kernelsteps.runtime.errors import (
    KernelError,
    NoEstimateError,
    SetupError,
    TooSlowError,
    message_alone,
)
from kernelsteps.runtime.raw import RawKernel, compiled

_NO_GPU = Reading(why_missing="Nsight Compute's counters need the kernel to run on a GPU.")


@message_alone
def profile(
    kernel: str | RawKernel,
    grid: Sequence[int] | None = None,
    block: Sequence[int] | None = None,
    args: Sequence[Any] | None = None,
    shared_mem: int = 0,
    *,
    dtype: object = None,
    shape: Sequence[int] | None = None,
    nsight: bool = True,
) -> Profile:
    """What limits a kernel, and what to try next.

    `kernel` is a rung's name, with the `dtype` and `shape` of its problem if the usual ones will
    not do. Or it is a RawKernel, followed by the arguments of its launch, which runs on copies of
    the arrays. Without a GPU the time, the verdict and the advice are those of `ks.estimate`.
    `nsight=False` saves the seconds that Nsight Compute takes, where it is installed.

    >>> import kernelsteps as ks
    >>> with ks.use_backend("sim"):
    ...     found = ks.profile("gemm_naive")
    >>> found.bound, found.advice[0].topic
    ('memory-bound', 'coalescing')
    """
    if not isinstance(nsight, bool):
        raise TypeError(f"profile: nsight is {nsight!r}, but must be True or False")
    if isinstance(kernel, RawKernel):
        grid, block, args = subjects.launch_of("profile", kernel, grid, block, args, dtype, shape)
        return _of_launch(kernel, grid, block, args, shared_mem, nsight)
    if not isinstance(kernel, str):
        raise TypeError(
            f"profile: kernel is of type {type(kernel).__name__}, but must be a rung's name or a "
            "ks.RawKernel"
        )
    subjects.refuse_launch("profile", kernel, grid, block, args, shared_mem)
    problem = problems.for_rungs("profile", [kernel], dtype, shape, counted=False)
    work.require_room("profile", problem, [kernel])
    return _of_rung(problem, kernel, nsight)


def _ceilings() -> Ceilings:
    return ceilings.measured(ladder_shape(backends.card()))


def _reading(wanted: bool, kernel: str, run: Callable[[], object]) -> Reading:
    if not wanted:
        return Reading()
    torch.cuda.empty_cache()  # the child needs memory too
    return nsight.read(kernel, replay.ReplayJob(run, gpu.current_device(), sources.roots()[0]))


def _estimated(
    title: str, counted: Work, run: Callable[[], object], with_nsight: bool, notes: Sequence[str]
) -> Profile:
    """The profile without a GPU."""
    estimate: Estimate | None = None
    try:
        probed = probed_cards.find("profile", None)
        estimate = estimating.of_call(title, run, [counted], probed)
    except (NoEstimateError, TooSlowError, SetupError) as error:
        reason = str(error).partition("\n")[0].rstrip(".:")
        notes = [f"There is no estimate of its time: {reason}.", *notes]
    reading = _NO_GPU if with_nsight else Reading()
    return Profile(title, counted, stored.ceilings(), None, reading, tuple(notes), None, estimate)


def _stored_time(problem: Problem, kernel: str, counted: Work) -> list[str]:
    """A sentence, if this very code was measured at this shape."""
    race, card = stored.race([kernel], problem.dtype.name, problem.shape) or (None, "")
    time = next((e.seconds for e in race.entries if e.kernel == kernel), None) if race else None
    if not time:
        return []
    if edited.is_edited(counted.launch.kernel):
        return ["You have edited this rung, so the stored run's time does not apply to it."]
    return [f"Measured on {card}, it took {time.median * 1e6:,.1f} µs."]


def _of_rung(problem: Problem, kernel: str, with_nsight: bool) -> Profile:
    title = subjects.rung_title(problem, kernel)
    counted = work.of_rung(problem, kernel)
    lacking = find("profile", kernel, RACED).refuses(problem.dtype, backends.card())
    if lacking or backends.backend() == "sim":
        notes = [f"{lacking}."] if lacking else []
        notes += _stored_time(problem, kernel, counted)
        return _estimated(title, counted, subjects.rung_call(problem, kernel), with_nsight, notes)

    race = problem.race([kernel])
    entry = race.entries[0]
    if entry.status == "wrong":
        raise KernelError(f"{kernel} is wrong for {problem.dtype}, so it has no time: {entry.note}")
    if entry.status == "unavailable":
        raise ValueError(f"profile: {entry.note}")
    counted = replace(counted, launch=work.launches_of(problem, kernel)[kernel])
    reading = _reading(with_nsight, kernel, functools.partial(replay.run_rung, problem, kernel))
    return Profile(title, counted, _ceilings(), entry.seconds, reading, (), race)


def _of_launch(
    kernel: RawKernel,
    grid: Sequence[int],
    block: Sequence[int],
    args: Sequence[Any],
    shared_mem: int,
    with_nsight: bool,
) -> Profile:
    run = functools.partial(kernel, grid, block, args, shared_mem)
    launched = work.dry_run(run)
    if not launched:
        raise ValueError(f"profile: grid is {tuple(grid)}, but must have at least one block")
    launch, report = launched[0]
    report = work.with_inner_blocks(run, launch, report)
    launch = launch._replace(kernel=compiled(kernel))  # for the real card, if there is one
    counted = work.of_launch(launch, report, replay.array_bytes(launch, args))
    if backends.backend() == "sim":
        return _estimated(kernel.name, counted, run, with_nsight, ())

    limits = _ceilings()
    torch.cuda.synchronize()
    snapshot = replay.Snapshot.of(launch, args)
    # An atomic counter that went on rising from call to call might index beyond its array.
    restored = snapshot.integers if report.counters.global_atomic_requests else ()
    notes = ("The time includes resetting the integer arrays, since it has atomics.",)
    time = _timed(snapshot, restored)
    reading = _reading(with_nsight, launch.kernel.name, snapshot.run)
    return Profile(kernel.name, counted, limits, time, reading, notes if restored else ())


def _timed(snapshot: replay.Snapshot, restored: Sequence[int]) -> Timing:
    device = seeded().device
    originals = [torch.from_numpy(buffer).to(device) for buffer in snapshot.buffers]
    sets = timer.buffer_sets(sum(buffer.nbytes for buffer in originals))
    copies = [[buffer.clone() for buffer in originals] for _ in range(sets)]

    def run(index: int) -> None:
        for number in restored:  # as a kernel: in a graph, a plain copy is slower
            torch.add(originals[number], 0, out=copies[index][number])
        snapshot.run(copies[index])

    name = snapshot.launch.kernel.title
    try:
        return timer.in_graphs({name: run}, sets)[name]
    except (KernelError, torch.OutOfMemoryError):
        raise
    except RuntimeError as error:
        raise gpu.failure(f"{name} failed", error) from None
