"""Run a grid, a batch of clusters at a time, so that memory does not grow with it."""

import math
import sys
import time
from collections.abc import Callable, Sequence

import numpy as np

from kernelsteps.sim import stalls
from kernelsteps.sim.batch import Batch, Launch
from kernelsteps.sim.faults import TooSlow
from kernelsteps.sim.lanes import WARP, Dim3, Geometry
from kernelsteps.sim.memory import PARAMETERS, Memory, Region, poisoned
from kernelsteps.sim.program import Program
from kernelsteps.sim.report import Report, Tally
from kernelsteps.sim.scheduler import Scheduler
from kernelsteps.sim.settings import Settings
from kernelsteps.sim.shared import SharedLayout
from kernelsteps.sim.special import MULTIPROCESSORS

_LANES = 1 << 14  # in a batch: enough to hide Python's share, and few enough for the CPU's cache
_BYTES = 1 << 27  # for a batch's shared and local memory, with what the checks keep about it
_RESIDENT_LANES = MULTIPROCESSORS * 2048  # blocks that wait for each other must fit a GPU together
_SAMPLE_SECONDS = 0.5  # the least from which the whole launch's time is estimated


def _rows(launch: Launch) -> int:
    """How many clusters make a batch."""
    geometry = launch.geometry
    stamps = 2 * (geometry.width // WARP + 2) if launch.check else 0  # bytes, for each shared one
    size = geometry.ranks * launch.layout.size * (1 + stamps)
    size += geometry.width * launch.program.entry.local_bytes
    return max(1, min(_LANES // geometry.width, _BYTES // size))


def _set_parameters(program: Program, memory: Memory, arguments: Sequence[bytes]) -> None:
    data = poisoned(program.parameter_bytes)
    for offset, argument in zip(program.parameters.values(), arguments, strict=True):
        data[offset : offset + len(argument)] = np.frombuffer(argument, np.uint8)
    name, size = "the kernel's parameters", program.parameter_bytes
    memory.regions[PARAMETERS] = Region(name, data, 0, size, writable=False)


def run(
    program: Program,
    memory: Memory,
    grid: Dim3,
    block: Dim3,
    arguments: Sequence[bytes],
    shared_bytes: int,
    settings: Settings,
    progress: Callable[[float, float], None],
) -> Report:
    """Raises a Fault, or TooSlow. `progress` gets the seconds so far and the share that is done."""
    x, y, z = (*program.attributes.get("reqnctapercluster", ()), 1, 1, 1)[:3]
    geometry, layout = Geometry(grid, block, (x, y, z)), SharedLayout(program.spans, shared_bytes)
    launch = Launch(program, geometry, memory, layout, settings.check, settings.max_steps, Tally())
    _set_parameters(program, memory, arguments)
    memory.regions |= program.variables.regions

    total, rows = math.prod(geometry.clusters), _rows(launch)
    started, begun, done = time.thread_time(), 0, 0

    def tick() -> None:
        seconds = time.thread_time() - started
        least = seconds * total / begun
        if seconds > min(_SAMPLE_SECONDS, settings.max_seconds) and least > settings.max_seconds:
            raise TooSlow(least, geometry.ranks * done * settings.max_seconds / seconds)
        progress(seconds, done / total)

    resident: list[Scheduler] = []  # those whose threads wait for another batch
    with np.errstate(all="ignore"):
        while done < total:
            admitted = begun < total and (begun - done) * geometry.width < _RESIDENT_LANES
            if admitted:
                resident.append(Scheduler(Batch(launch, begun, min(rows, total - begun)), tick))
                begun += resident[-1].batch.rows
            moving = admitted
            for scheduler in resident[::-1]:
                events = scheduler.batch.events
                try:
                    finished = scheduler.run()
                finally:
                    sys.stdout.write(scheduler.batch.take_output())
                moving |= finished or scheduler.restless or scheduler.batch.events != events
                if finished:
                    resident.remove(scheduler)
                    done += scheduler.batch.rows
                    scheduler.batch.discard()
                elif not scheduler.polling:
                    raise stalls.deadlock(scheduler)
            if not moving:
                raise stalls.deadlock(resident[0])
            if done < total:
                tick()
    return launch.tally.report(program.name, program.file)
