"""Shared memory: where its variables lie, and its bytes for a batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from kernelsteps.sim.arrays import CELLS, Array
from kernelsteps.sim.checks.races import Races, Touch
from kernelsteps.sim.exec.lanes import WARP, at, compact
from kernelsteps.sim.exec.memory import GUARD_CURE, overrun, poisoned, require_aligned
from kernelsteps.sim.exec.step import Step
from kernelsteps.sim.timing import counting

if TYPE_CHECKING:
    from kernelsteps.sim.exec.batch import Batch

# An address in another block of the cluster has that block's rank, plus one, from this bit on.
RANK_SHIFT = 24
DYNAMIC = "the dynamic shared memory"
_UNIT = 1024  # every variable starts on a multiple, which suits any swizzle
_MOST_PATTERNS = 1024


@dataclass(frozen=True)
class Span:
    """The place of one variable in shared memory."""

    name: str
    start: int
    size: int


def spans(sizes: Sequence[tuple[str, int]]) -> list[Span]:
    """Place these variables, and last the dynamic memory, with gaps that catch an overrun.

    The gaps come to about 20 KB at most, so that all addresses fit a wgmma descriptor's 18 bits.
    """
    placed, start = [], _UNIT
    gap = min(4 * _UNIT, 12 * _UNIT // max(len(sizes), 1))
    for name, size in (*sizes, (DYNAMIC, 0)):
        placed.append(Span(name, start, size))
        start = -(-(start + size + max(gap, 1)) // _UNIT) * _UNIT
    return placed


class SharedLayout:
    """One block's shared memory, for one launch."""

    def __init__(self, static: Sequence[Span], dynamic_bytes: int) -> None:
        self.dynamic_bytes = dynamic_bytes
        self.spans = [*static[:-1], Span(DYNAMIC, static[-1].start, dynamic_bytes)]
        self.size = -(-(static[-1].start + dynamic_bytes + 1) // _UNIT) * _UNIT
        self.room = np.zeros(self.size, np.int32)  # from each address to its variable's end
        for span in self.spans:
            self.room[span.start : span.start + span.size] = np.arange(span.size, 0, -1)

    def nearest(self, offset: int) -> Span:
        """The variable that an access was probably meant for."""
        real = [span for span in self.spans if span.size] or self.spans
        return min(real, key=lambda span: max(span.start - offset, offset - span.start - span.size))

    def describe(self, offset: int) -> str:
        """Such as "byte 12 of `tile`", for an offset in a row."""
        span = self.nearest(offset % self.size)
        return f"byte {offset % self.size - span.start} of {span.name}"


class Pattern(NamedTuple):
    """All that follows from the addresses of one request."""

    offsets: Array
    touch: Touch
    wavefronts: int
    conflicts: int


class SharedMemory:
    """A row of bytes for each cluster, with its blocks side by side. An offset counts along it."""

    def __init__(self, batch: "Batch", layout: SharedLayout) -> None:
        self._batch, self.layout = batch, layout
        self.row_bytes = batch.geometry.ranks * layout.size
        self.data = poisoned(batch.rows * self.row_bytes).reshape(batch.rows, -1)
        self.marks: Array | None = None  # see `unset_memory`; None while all would be 0
        self.races = Races(batch, self.row_bytes) if batch.launch.check else None
        # When each warp last reached into another block, by that block's rank and the step.
        self._visits: dict[tuple[int, Step], Array] = {}
        self._patterns: dict[object, Pattern] = {}

    def pattern(self, addresses: Array, width: int, verb: str, pairs_merge: bool) -> Pattern:
        """Of the active threads' request. A loop over tiles repeats a few, so those are kept."""
        lanes = self._batch.lanes
        small = (
            len(addresses) == len(lanes.mask) == 1 and not self._batch.launch.program.maps_addresses
        )
        key = small and (addresses.tobytes(), lanes.mask.tobytes(), width, pairs_merge)
        if not (known := self._patterns.get(key)):
            offsets = self.offsets(addresses, width, verb)
            counts = counting.wavefronts(offsets, lanes, width, pairs_merge)
            known = Pattern(offsets, Touch.of(lanes, offsets, width), *counts)
            if small and len(self._patterns) < _MOST_PATTERNS:
                self._patterns[key] = known
        return known

    def offsets(self, addresses: Array, width: int, verb: str, alignment: int = 0) -> Array:
        """Check the active threads' accesses of `width` bytes, and say where they are."""
        batch, layout = self._batch, self.layout
        addresses, rank = compact(addresses), batch.geometry.rank
        if batch.launch.program.maps_addresses:
            given = addresses >> RANK_SHIFT
            remote = (given > 0) & (given <= batch.geometry.ranks)
            rank = np.where(remote, given - 1, rank)
            self._note_visits(rank)
            addresses = addresses - (remote * given << RANK_SHIFT)
        outside = layout.room.take(addresses, mode="clip") < width
        if outside.any():
            if stray := batch.lanes.only(outside):
                offset = at(addresses, stray.first())
                span = layout.nearest(offset)
                deed = f"{verb} {overrun(offset - span.start, width, span.size, span.name)}"
                dynamic = " Its size is the launch's `shared_mem`, in bytes."
                cure = GUARD_CURE + dynamic * (span.name == DYNAMIC)
                raise batch.fault("access out of bounds", stray.first(), deed, cure)
            addresses = np.where(outside, 0, addresses)
        require_aligned(batch, addresses, alignment or width, f"{verb} shared memory at")
        return addresses + rank * layout.size if batch.geometry.ranks > 1 else addresses

    def _note_visits(self, ranks: Array) -> None:
        batch = self._batch
        if self.races and (visitors := batch.lanes.only(ranks != batch.geometry.rank)):
            batch.clocks.now += 1
            with batch.narrowed(visitors):
                for rank in batch.each_value(ranks):
                    earlier, warps = (
                        self._visits.get((rank, batch.step), 0),
                        batch.warps_of(batch.lanes),
                    )
                    self._visits[rank, batch.step] = np.where(warps, batch.clocks.now, earlier)

    def require_visits_awaited(self) -> None:
        """A block's shared memory ends with it, so it must outlast whoever reaches into that."""
        batch, warps = self._batch, self._batch.geometry.padded // WARP
        for (rank, step), times in self._visits.items():
            known = batch.clocks.known_to_have_run()[:, rank * warps : (rank + 1) * warps].max(1)
            if (known < times).any():
                (row, warp), batch.step = np.argwhere(known < times)[0].tolist(), step
                raise batch.fault(
                    "data race",
                    (row, warp * WARP),
                    f"is in a warp that uses the shared memory of its cluster's block {rank}",
                    "End the kernel with a barrier for the whole cluster.",
                    "and nothing keeps that block from having ended by then.",
                )

    def locate(self, offsets: Array, width: int) -> tuple[Array, Array]:
        """The cells, and each thread's index in them."""
        starts = np.arange(0, self.data.size // width, self.row_bytes // width)[:, None]
        return self.data.reshape(-1).view(CELLS[width]), starts + offsets // width

    def gather(self, offsets: Array, width: int) -> Array:
        """The cells of `width` bytes at these offsets."""
        if len(offsets) == 1:
            return self.data.view(CELLS[width]).take(offsets[0] // width, axis=1)
        cells, index = self.locate(offsets, width)
        return cells.take(index)
