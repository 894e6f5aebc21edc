"""Run a few blocks of a launch, and keep a journal of one that stands for them all."""

import math
import time
from dataclasses import dataclass

import numpy as np

from kernelsteps.sim.arrays import Array
from kernelsteps.sim.checks import stalls
from kernelsteps.sim.exec.batch import Batch, SimulatedLaunch
from kernelsteps.sim.exec.lanes import WARP, Lanes, LaunchShape
from kernelsteps.sim.exec.scheduler import Scheduler, StopReason
from kernelsteps.sim.exec.step import Block, Step
from kernelsteps.sim.faults import TooSlow
from kernelsteps.sim.settings import Settings
from kernelsteps.sim.timing import slicing
from kernelsteps.sim.timing.journal import Journal

_FEW, _MANY = 6, 64  # clusters from all over the grid: at first, and if their work differs
_MOST_LANES = 1 << 15
_UNEVEN = 0.1  # of the mean, the spread of the work at which more are run
_GOLDEN = (math.sqrt(5) - 1) / 2


@dataclass(frozen=True, eq=False)
class Sample:
    """What a timed run has found."""

    geometry: LaunchShape
    dependent: bool
    journal: Journal
    file: str  # the kernel's own
    steps: dict[Block, list[Step]]
    needed: frozenset[Step]  # those on which a branch or an address depends
    array_bytes: dict[int, int]  # by region
    axes: tuple[int, ...]  # along which the rows after the first are its neighbours
    clusters: Array  # those that ran, by their numbers
    work: Array  # the instructions that each one's warps executed


def _neighbours(geometry: LaunchShape, cluster: int) -> dict[int, int]:
    """By axis."""
    found, stride = {}, 1
    for axis, size in enumerate(geometry.clusters):
        if size > 1:
            found[axis] = cluster + (stride if cluster // stride % size + 1 < size else -stride)
        stride *= size
    return found


def _spread(total: int, count: int) -> list[int]:
    """The first and the last, and others that fall into step with no period of the grid."""
    if total <= count:
        return list(range(total))
    return [0, total - 1, *(int(n * _GOLDEN % 1 * total) for n in range(1, count - 1))]


def _work(journal: Journal, steps: dict[Block, list[Step]], rows: int) -> Array:
    lengths: dict[Lanes, int] = {}
    for block, lanes in journal.visits:
        lengths[lanes] = lengths.get(lanes, 0) + len(steps[block])
    work = np.zeros(rows)
    for lanes, length in lengths.items():
        work += length * lanes.mask.reshape(len(lanes.mask), -1, WARP).any(2).sum(1)
    return work


def _sample(
    launch: SimulatedLaunch, settings: Settings, dependent: bool, followed: int, others: int
) -> Sample:
    geometry, stripped = launch.geometry, slicing.strip(launch.program)
    neighbours = _neighbours(geometry, followed)
    spread = _spread(math.prod(geometry.clusters), others)
    clusters = list(dict.fromkeys([followed, *neighbours.values(), *spread]))
    journal = Journal(stripped.needed, stripped.reads_shared)
    batch, started = Batch(launch, clusters, journal), time.thread_time()

    def tick(batch: Batch) -> None:
        if (seconds := time.thread_time() - started) > settings.max_seconds:
            raise TooSlow(seconds, 0, batch.step.where)

    scheduler = Scheduler(batch, tick)
    with np.errstate(all="ignore"):
        while (outcome := scheduler.run()) is StopReason.BUSY:
            pass
    if outcome is StopReason.STUCK:
        raise stalls.deadlock(scheduler)
    batch.discard()
    return Sample(
        geometry,
        dependent,
        journal,
        launch.program.file,
        stripped.steps,
        stripped.needed,
        {number: one.end - one.start for number, one in launch.memory.regions.items()},
        tuple(neighbours),
        np.array(clusters),
        _work(journal, stripped.steps, len(clusters)),
    )


def run(launch: SimulatedLaunch, settings: Settings, dependent: bool) -> Sample:
    """Raises a Fault, or TooSlow."""
    x, y, z = launch.geometry.clusters
    inner = x // 3 + x * (y // 3 + y * (z // 3))
    first = _sample(launch, settings, dependent, inner, _FEW)
    if first.work.std() <= _UNEVEN * first.work.mean():
        return first
    # Follow a block like those in which most of the time goes.
    typical = np.abs(first.work - np.average(first.work, weights=first.work)).argmin()
    others = max(_FEW, min(_MANY, _MOST_LANES // launch.geometry.width))
    return _sample(launch, settings, dependent, int(first.clusters[typical]), others)
