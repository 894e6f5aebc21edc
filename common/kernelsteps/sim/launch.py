"""Run a grid, a batch of clusters at a time, so that memory does not grow with it."""

import math
import sys
import time
from collections.abc import Callable, Sequence

import numpy as np

from kernelsteps.sim.checks import stalls
from kernelsteps.sim.checks.dependent import Overlap
from kernelsteps.sim.checks.global_races import GlobalRaces
from kernelsteps.sim.exec.batch import Batch, SimulatedLaunch
from kernelsteps.sim.exec.lanes import WARP, LaunchShape
from kernelsteps.sim.exec.memory import PARAMETERS, Memory, Region, poisoned, region_of
from kernelsteps.sim.exec.printout import Printout
from kernelsteps.sim.exec.program import Program
from kernelsteps.sim.exec.scheduler import Scheduler, StopReason
from kernelsteps.sim.exec.shared import SharedLayout
from kernelsteps.sim.exec.special import MULTIPROCESSORS
from kernelsteps.sim.faults import TooSlow
from kernelsteps.sim.ptx.parser import plain_name
from kernelsteps.sim.report import Report, Tally
from kernelsteps.sim.settings import Settings

_LANES = 1 << 14  # in a batch: enough to hide Python's share, and few enough for the CPU's cache
_BYTES = 1 << 27  # for a batch's shared and local memory, with what the checks keep about it
RESIDENT_LANES = MULTIPROCESSORS * 2048  # blocks that wait for each other must fit a GPU together
_RESIDENT_BYTES = 1 << 30
_DRY_RUN_LANES = 1 << 13  # a dry run of more threads runs only the first and last cluster
_SAMPLE_SECONDS = 0.5  # the least from which the whole launch's time is estimated


# Takes the seconds so far, the share of the blocks that is done, and the running ones' steps.
Progress = Callable[[float, float, int], None]


def _cluster_bytes(launch: SimulatedLaunch) -> int:
    """About what its shared and local memory take, with what the checks keep about them."""
    geometry, program = launch.geometry, launch.program
    stamps = 2 * (geometry.padded // WARP + 2) if launch.check else 0  # for each shared byte
    stack = sum(code.local_bytes for code in (program.entry, *program.functions.values()))
    return geometry.ranks * launch.layout.size * (1 + stamps) + geometry.width * 2 * stack


def _inner(geometry: LaunchShape) -> list[int]:
    """The numbers of the clusters at a third and at two thirds of every axis of the grid."""
    x, y, z = geometry.clusters
    return [n * x // 3 + x * (n * y // 3 + y * (n * z // 3)) for n in (1, 2)]


class _Grid:
    """A batch whose threads may be waiting for other blocks stays resident while those start."""

    def __init__(self, launch: SimulatedLaunch, settings: Settings, progress: Progress) -> None:
        self._launch, self._max_seconds, self._progress = launch, settings.max_seconds, progress
        width, size = launch.geometry.width, _cluster_bytes(launch)
        # These all count clusters.
        self._total, self._begun, self._done = math.prod(launch.geometry.clusters), 0, 0
        self._rows = max(1, min(_LANES // width, _BYTES // size))
        self.skipped = 0
        self._order: Sequence[int] = range(self._total)
        if settings.dry_run and self._total > max(2, _DRY_RUN_LANES // width):
            self._order = _inner(launch.geometry) if settings.inner else (0, self._total - 1)
            self.skipped, self._total, self._rows = self._total - 2, 2, 1
        self._room = max(1, min(RESIDENT_LANES // width, _RESIDENT_BYTES // size))
        self._resident: list[Scheduler] = []
        self._started = time.thread_time()

    def run(self) -> None:
        while self._done < self._total:
            if self._begun < self._total and self._begun - self._done < self._room:
                first = self._order[self._begun]
                rows = min(self._rows, self._total - self._begun)
                batch = Batch(self._launch, range(first, first + rows))
                self._begun += batch.rows
                self._resident.append(Scheduler(batch, self._tick))
                self._turn(self._resident[-1])
            elif not sum(map(self._turn, self._resident.copy())):
                raise stalls.deadlock(self._resident[0])

    def _turn(self, scheduler: Scheduler) -> bool:
        """Let a batch run. False if that has come to nothing."""
        batch, events = scheduler.batch, scheduler.batch.events
        try:
            outcome = scheduler.run()
        finally:
            sys.stdout.write(self._launch.printout.take())
        if outcome is StopReason.STUCK:
            if not scheduler.polling:
                raise stalls.deadlock(scheduler)
            return batch.events != events
        if outcome is StopReason.FINISHED:
            self._resident.remove(scheduler)
            self._done += batch.rows
            if self._done < self._total:
                self._tick(batch)
            batch.discard()
        return True

    def _tick(self, batch: Batch) -> None:
        seconds, limit = time.thread_time() - self._started, self._max_seconds
        least = seconds * self._total / self._begun
        if seconds > min(_SAMPLE_SECONDS, limit) and least > limit:
            fitting = batch.geometry.ranks * self._done * limit / seconds
            raise TooSlow(least, fitting, batch.step.where)
        self._progress(seconds, self._done / self._total, batch.steps)


def _set_parameters(program: Program, memory: Memory, arguments: Sequence[bytes]) -> None:
    data = poisoned(program.parameter_bytes)
    for offset, argument in zip(program.parameters.values(), arguments, strict=True):
        data[offset : offset + len(argument)] = np.frombuffer(argument, np.uint8)
    name, size = "the kernel's parameters", program.parameter_bytes
    memory.regions[PARAMETERS] = Region(name, data, 0, size, writable=False)


def _writable(program: Program, memory: Memory) -> set[int] | None:
    """The regions that the kernel may write, or None if its text does not tell."""
    if program.written_parameters is None:
        return None
    words = (memory.bytes_from(address)[:8].tobytes() for address in program.written_parameters)
    pointers = (int.from_bytes(word, "little") for word in words)
    return {*map(region_of, pointers), *program.variables.regions}


def prepared(
    program: Program,
    memory: Memory,
    geometry: LaunchShape,
    arguments: Sequence[bytes],
    shared_bytes: int,
    settings: Settings,
    dependent: bool,
) -> SimulatedLaunch:
    """A `dependent` launch may overlap those in `memory.running`."""
    layout = SharedLayout(program.spans, shared_bytes)
    choices = settings.check, settings.dry_run, settings.max_steps
    records = Tally(), Printout(silent=settings.dry_run)
    _set_parameters(program, memory, arguments)
    memory.regions |= program.variables.regions
    races = GlobalRaces(geometry, _writable(program, memory)) if settings.check else None
    overlap = Overlap(plain_name(program.name), memory.running if dependent else {})
    return SimulatedLaunch(program, geometry, memory, layout, *choices, *records, races, overlap)


def run(launch: SimulatedLaunch, settings: Settings, progress: Progress) -> Report:
    """Raises a Fault, or TooSlow."""
    program, memory, races, overlap = launch.program, launch.memory, launch.races, launch.overlap
    blocks = _Grid(launch, settings, progress)
    with np.errstate(all="ignore"):
        blocks.run()
    starts = {number: region.start for number, region in memory.regions.items()}
    memory.running = (
        overlap.left_running(starts, races.shadows) if races and not settings.dry_run else {}
    )
    return launch.tally.report(program.name, program.file, program.text, 1 + blocks.skipped / 2)
