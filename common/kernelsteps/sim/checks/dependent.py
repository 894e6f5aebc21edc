"""Dependent launch: what a kernel may not touch before it has waited for the one ahead of it.

Kernels run one after another here. So each leaves a footprint, and a dependent one is held to the
footprints of those that a GPU could still be running.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from kernelsteps.sim.arrays import Array
from kernelsteps.sim.checks.global_races import GlobalTouch, Shadow
from kernelsteps.sim.exec.lanes import WARP

if TYPE_CHECKING:
    from kernelsteps.sim.exec.batch import Batch

_PREVIOUS = "the previous kernel"  # an agent, of which a warp has seen 1 once it has ended
_MOST_KERNELS = 4  # whose footprints on one region are kept


class Footprint(NamedTuple):
    """What one launch did to one region. Offsets count from the region's first element."""

    kernel: str
    read: tuple[int, int]  # from the first byte to just past the last
    written: Array | None  # true for each cell that it wrote
    cell: int
    start: int  # how far into the cells the first element lies

    def wrote(self, offsets: Array, width: int) -> Array:
        """For each access, whether its first or its last byte was written."""
        if self.written is None:
            return np.zeros(len(offsets), bool)
        first, last = ((offsets + self.start + byte) // self.cell for byte in (0, width - 1))
        found: Array = self.written[first] | self.written[last]
        return found


Footprints = dict[int, list[Footprint]]  # by region


class Overlap:
    """Of one launch with those ahead of it, whose footprints are `running`."""

    def __init__(self, kernel: str, running: Footprints) -> None:
        self._kernel, self.running = kernel, running
        self._reads: dict[int, tuple[int, int]] = {}
        self._has_waited = False
        self._lets_next_start_early = False

    def note_read(self, number: int, low: int, high: int) -> None:
        """The launch reads between these offsets of this region's data."""
        first, last = self._reads.get(number, (low, high))
        self._reads[number] = min(first, low), max(last, high)

    def wait(self, batch: "Batch") -> None:
        """griddepcontrol.wait. Barriers pass it on to the rest of a cluster."""
        self._has_waited, clocks = True, batch.clocks
        if self.running:
            clocks.learn(batch.warps_of(batch.lanes), clocks.agent(_PREVIOUS), 1)

    def let_next_start(self) -> None:
        """griddepcontrol.launch_dependents."""
        self._lets_next_start_early |= not self._has_waited

    def check(self, batch: "Batch", touch: GlobalTouch, verb: str) -> None:
        """For a touch of one of the regions in `running`."""
        early = batch.clocks.known_of(_PREVIOUS)[touch.rows, touch.columns // WARP] == 0
        movable = ".nc" in batch.step.instruction.opcode
        if not (movable or early.any()):
            return
        region = batch.memory.regions[touch.number]
        offsets = touch.offsets - region.start
        for kernel in reversed(self.running[touch.number]):
            written, (low, high) = kernel.wrote(offsets, touch.width), kernel.read
            read = (verb != "reads") & (low < offsets + touch.width) & (offsets < high)
            if (hits := early & (written | read)).any():
                how, use = (
                    "before it has waited",
                    "writes" if written[hits.argmax()] else "reads around",
                )
                cure = (
                    "A dependent launch starts while that kernel is running. Execute "
                    "griddepcontrol.wait, which is cudaGridDependencySynchronize(), first."
                )
            elif movable and (hits := written).any():
                how, use = "with a non-coherent load", "writes"
                cure = (
                    "Such a load promises that nobody writes its data while this kernel runs, so "
                    "the compiler may move it above the wait. Use a plain load: no __ldg, and no "
                    "__restrict__ on a const pointer."
                )
            else:
                continue
            entry = int(hits.argmax())
            raise batch.fault(
                "race with the previous kernel",
                (int(touch.rows[entry]), int(touch.columns[entry])),
                f"{verb} {region.describe(int(touch.offsets[entry]))} {how}",
                cure,
                f"and {kernel.kernel}, which was launched ahead of it, {use} that.",
            )

    def left_running(self, starts: Mapping[int, int], shadows: Mapping[int, Shadow]) -> Footprints:
        """What the next launch may overlap with. `starts` has each region's first offset."""
        passes_on = self._lets_next_start_early
        found = {number: prints[1 - _MOST_KERNELS :] for number, prints in self.running.items()}
        found = found if passes_on else {}
        for number in (self._reads.keys() | shadows.keys()) & starts.keys():
            start, shadow = starts[number], shadows.get(number)
            low, high = self._reads.get(number, (start, start))
            written, cell = (shadow.stamps.get("written"), shadow.cell) if shadow else (None, 1)
            written = None if written is None else written != 0
            own = Footprint(self._kernel, (low - start, high - start), written, cell, start)
            found.setdefault(number, []).append(own)
        return found
