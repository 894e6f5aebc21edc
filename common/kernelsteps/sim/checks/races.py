"""Find data races in shared memory, reads of what was never written, and uses before a wait.

Threads here run in step, so a missing barrier rarely changes a result. Instead each cell remembers
its last write, and each warp's last read, as a stamp. An access is a race if the clocks do not
order it after a stamp that it conflicts with.
"""

from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from kernelsteps.sim.arrays import Array
from kernelsteps.sim.exec.lanes import WARP, Lanes
from kernelsteps.sim.exec.step import Step
from kernelsteps.sim.faults import quoted

if TYPE_CHECKING:
    from kernelsteps.sim.exec.batch import Batch

# A stamp's bits, from the lowest: the thread or agent, five flags, the step, the time.
_WHO = (1 << 14) - 1
STRONG = 1 << 14  # atomic, a volatile store or a volatile flag's load; see `excusing`
WARP_WIDE = 1 << 15  # by a whole warp, whose lanes it cannot race with
_BY_AGENT = 1 << 16
_SEVERAL = 1 << 17  # a read by other lanes of the warp too
VOLATILE = 1 << 18  # atomic, or a volatile load
ATOMIC = STRONG | VOLATILE
_STEP_SHIFT, _TIME_SHIFT = 19, 35
_UNWAITED = 1 << 62  # puts a stamp above any time, since a barrier alone does not order it

# What makes a cell a flag: its value has decided a branch, or a loop has waited for it.
POLLED, AWAITED = 1, 2

_MOST_NOTED = 512

_BARRIER_CURE = (
    "Put a barrier between the two: __syncthreads(), or __syncwarp() within one warp. If several "
    "threads must update one place, use an atomic."
)
VOLATILE_CURE = " `volatile` makes the compiler repeat an access, but orders nothing."
UNWRITTEN_CURE = (
    "Shared memory starts with arbitrary contents. Write every element that is read, with zeros "
    "past an edge, and have a barrier or a wait between the two."
)
_LANE_CURE = " A lane that arrives at an mbarrier for its whole warp needs a __syncwarp() first."
_RING_CURE = (
    "Start the copy only after a barrier, or after waiting on an mbarrier at which every warp that "
    "uses this memory has arrived."
)


@dataclass(frozen=True)
class Touch:
    """Accesses of one width, in a list. `rows` is a slice if those rows all make them alike."""

    rows: Array | slice
    threads: Array
    offsets: Array
    width: int

    @classmethod
    def of(cls, lanes: Lanes, offsets: Array, width: int) -> "Touch":
        """One access for each of these threads."""
        mask = lanes.mask
        if offsets.shape != mask.shape:
            mask, offsets = np.broadcast_arrays(mask, offsets)
        if len(mask) == 1:
            (threads,) = mask[0].nonzero()
            return cls(slice(None), threads, offsets[0, threads], width)
        rows, threads = mask.nonzero()
        return cls(rows, threads, offsets[mask], width)


def _empty(cells: Touch, written: Array) -> Array:
    """The cells of accesses that find nothing written. If a part is, the rest may be padding."""
    found = written.reshape(*written.shape[:-1], -1, cells.width).any(-1)
    return np.repeat(~found, cells.width, -1)


def excusing(flags: int, uses: Array, overwrites: bool) -> Array:
    """For each cell, the flags of which an earlier access needs one so as not to race with this.

    `uses` tells which cells are POLLED or AWAITED, and `overwrites` whether both accesses write.
    """
    if overwrites and flags == STRONG:  # volatile stores take turns only through a wait
        return np.where(uses & AWAITED, STRONG, VOLATILE)
    return np.where(uses, flags, flags & ~VOLATILE)  # what atomics add up is data, and no flag


def _ordered(
    clocks: tuple[Array, Array, Array],
    rows: Array,
    threads: Array,
    stamps: Array,
    flags: Array | int,
) -> Array:
    """Whether each of these threads may make an access with these flags after that stamp."""
    seen, synced, lane_agents = clocks
    who, time = stamps & _WHO, (stamps & ~_UNWAITED) >> _TIME_SHIFT
    by_thread, settled = stamps & _BY_AGENT == 0, stamps < _UNWAITED
    ordered: Array = seen[rows, threads // WARP, np.where(by_thread, who // WARP, who)] >= time
    ordered &= ~by_thread | settled
    if not ordered.all():
        lane = lane_agents[who * by_thread]
        ordered |= (seen[rows, threads // WARP, lane] >= time) & by_thread & settled
        together = np.minimum(synced[rows, threads], synced[rows, who * by_thread]) >= time
        together |= (who == threads) & (stamps & _SEVERAL == 0) | (
            (stamps | flags) & WARP_WIDE != 0
        )
        same_warp = who // WARP == threads // WARP
        ordered |= (same_warp & together | (stamps & flags & ATOMIC != 0)) & settled
    return ordered


class Races:
    """While all rows do the same, one row of stamps serves them. A cell is as wide as it can be."""

    def __init__(self, batch: "Batch", row_bytes: int) -> None:
        self._batch, self._clocks = batch, batch.clocks
        self._cell = 16
        self._written = np.zeros((1, row_bytes // 16), np.int64)
        self._last_read = np.zeros_like(self._written)
        self._uses = np.zeros(row_bytes // 16, np.uint8)  # as a flag, in any row
        self._warps = batch.geometry.padded // WARP  # a cluster's blocks share these places
        self._read = np.zeros((1, self._warps, row_bytes // 16), np.int64)
        self._read_by_agent: dict[int, Array] = {}
        self._steps: dict[Step, int] = {}
        # Reads are only noted at first, since a barrier usually comes before the next write.
        self._noted: deque[tuple[Touch, int]] = deque()

    def _cells(self, touch: Touch) -> Touch:
        """The same accesses, cell by cell, with cell numbers for offsets."""
        alike = isinstance(touch.rows, slice) and touch.rows.stop is None
        if not alike and len(self._written) < self._batch.rows:
            self._repeat(self._batch.rows, axis=0)
        if touch.width < self._cell:
            self._repeat(self._cell // touch.width, axis=-1)
            self._uses = self._uses.repeat(self._cell // touch.width)
            self._cell = touch.width
        parts, cells = touch.width // self._cell, touch.offsets // self._cell
        if parts == 1:
            return Touch(touch.rows, touch.threads, cells, 1)
        rows = touch.rows if isinstance(touch.rows, slice) else touch.rows.repeat(parts)
        cells = (cells[:, None] + np.arange(parts)).reshape(-1)
        return Touch(rows, touch.threads.repeat(parts), cells, parts)

    def _repeat(self, times: int, axis: int) -> None:
        self._written, self._last_read, self._read = (
            stamps.repeat(times, axis) for stamps in (self._written, self._last_read, self._read)
        )
        for agent, stamps in self._read_by_agent.items():
            self._read_by_agent[agent] = stamps.repeat(times, axis)

    def _stamp(self, flags: int, step: Step | None = None) -> int:
        """For the present moment, without the thread or agent."""
        self._clocks.now += 1
        if flags & WARP_WIDE and not flags & _BY_AGENT:
            self._clocks.meet(self._batch.lanes)
        number = self._steps.setdefault(step or self._batch.step, len(self._steps))
        return self._clocks.now << _TIME_SHIFT | number << _STEP_SHIFT | flags

    def _enter_reads(self, left: int) -> None:
        """Stamp the cells of the oldest noted reads, until that many are left."""
        while len(self._noted) > left:
            touch, stamp = self._noted.popleft()
            if stamp >> _TIME_SHIFT > self._clocks.floor:
                cells = self._cells(touch)
                stamps = self._last_read[cells.rows, cells.offsets] = cells.threads | stamp
                warps = cells.threads // WARP % self._warps
                self._read[cells.rows, warps, cells.offsets] = stamps
                kept = self._read[cells.rows, warps, cells.offsets]
                lost = (kept != stamps).reshape(-1, len(stamps))[0]
                rows = cells.rows if isinstance(cells.rows, slice) else cells.rows[lost]
                self._read[rows, warps[lost], cells.offsets[lost]] |= _SEVERAL

    def read(
        self, touch: Touch, flags: int = 0, agent: int | None = None, followed: bool = False
    ) -> Lanes | None:
        """Check a read, and remember it. An agent goes on reading until somebody waits for it.

        If its values can be `followed`, it may read what nothing has written: this tells who does.
        """
        cells = self._cells(touch)
        place = cells.rows, cells.offsets
        written = self._written[place]
        readers = None
        if np.count_nonzero(written) < written.size:
            if followed:
                readers = self.reading_unwritten(touch)
            else:
                self._require_written(cells, written)
        self._require_ordered(cells, written, flags, "reads", "wrote")
        if flags & STRONG:
            self._uses[cells.offsets] |= POLLED | AWAITED * self._batch.step.awaits
        if agent is None:
            self._noted.append((touch, self._stamp(flags)))
            self._enter_reads(_MOST_NOTED if isinstance(touch.rows, slice) else 0)
            return readers
        if (by_threads := written < _UNWAITED).any():
            self._require_fenced(cells, written * by_threads)
        if agent not in self._read_by_agent:
            self._read_by_agent[agent] = np.zeros_like(self._written)
        self._read_by_agent[agent][place] = agent | self._stamp(_BY_AGENT | _UNWAITED)
        return None

    def reading_unwritten(self, touch: Touch) -> Lanes | None:
        """Those of the active threads whose access finds nothing that has been written."""
        cells = self._cells(touch)
        rows, index = self._entries(cells, _empty(cells, self._written[cells.rows, cells.offsets]))
        mask = np.zeros((len(self._written), self._batch.width), bool)
        mask[rows, cells.threads[index]] = True
        return self._batch.lanes.only(mask)

    def write(
        self, touch: Touch, flags: int = 0, changes: Array | None = None, agent: int | None = None
    ) -> None:
        """Check a write, and remember it. `changes` tells which threads change what was there."""
        self._enter_reads(0)
        cells = self._cells(touch)
        place = cells.rows, cells.offsets
        written = self._written[place]
        self._require_ordered(cells, written, flags, "writes", "wrote", changes)
        if self._last_read[place].max() >> _TIME_SHIFT > self._clocks.floor:
            for warp in range(self._warps):
                self._require_ordered(cells, self._read[:, warp][place], flags, "writes", "read")
        for stamps in self._read_by_agent.values():
            self._require_ordered(cells, stamps[place], flags, "writes", "read")
        if agent is None:
            self._written[place] = cells.threads | self._stamp(flags)
        else:
            self._written[place] = agent | self._stamp(_BY_AGENT | _UNWAITED)

    def update(self, touch: Touch) -> None:
        """Check and stamp an atomic update of shared memory."""
        cells = self._cells(touch)
        self._require_written(cells, self._written[cells.rows, cells.offsets])
        self.write(touch, ATOMIC)
        if self._batch.step.decides:
            self._uses[cells.offsets] |= POLLED

    def begin_copy(self, touch: Touch) -> None:
        """A cp.async. Nobody may touch its destination until `end_copy`."""
        self.write(touch, _UNWAITED)

    def end_copy(self, touch: Touch, step: Step) -> None:
        """From now on it counts as a write by the thread that waited."""
        cells = self._cells(touch)
        self._written[cells.rows, cells.offsets] = cells.threads | self._stamp(0, step)

    def collision(self, lane: tuple[int, int], offset: int) -> NoReturn:
        """This thread's value was overwritten by another's, in the same instruction."""
        stamp = int(self._written[lane[0] % len(self._written), offset // self._cell])
        self._report(lane, offset, stamp & ~_UNWAITED, "writes", "wrote")

    def _entries(self, cells: Touch, chosen: Array) -> tuple[Array, Array]:
        """The row, and the place in the list, of each of the chosen."""
        if isinstance(cells.rows, slice):
            rows, index = chosen.nonzero()
            return rows + (cells.rows.start or 0), index
        (index,) = chosen.nonzero()
        return cells.rows[index], index

    def _first(self, cells: Touch, chosen: Array) -> tuple[tuple[int, int], int]:
        row, index = (int(values[0]) for values in self._entries(cells, chosen))
        return (row, int(cells.threads[index])), int(cells.offsets[index]) * self._cell

    def _require_written(self, cells: Touch, written: Array) -> None:
        if (empty := _empty(cells, written)).any():
            lane, offset = self._first(cells, empty)
            raise self._batch.fault(
                "read of unwritten shared memory",
                lane,
                f"reads {self._batch.shared.layout.describe(offset)}, which nothing has written",
                UNWRITTEN_CURE,
            )

    def _require_ordered(
        self,
        cells: Touch,
        stamps: Array,
        flags: int,
        verb: str,
        earlier: str,
        changes: Array | None = None,
    ) -> None:
        clocks = self._clocks
        recent = stamps >= (clocks.floor + 1) << _TIME_SHIFT
        if not np.count_nonzero(recent):
            return
        rows, index = self._entries(cells, recent)
        stamps, threads = stamps[recent], cells.threads[index]
        seen, synced = clocks.seen, clocks.warp_synced

        def flags_at(index: Array) -> Array | int:
            if not flags & ATOMIC:
                return flags
            overwrites = (verb, earlier) == ("writes", "wrote")
            return excusing(flags, self._uses[cells.offsets[index]], overwrites)

        if len(self._written) == 1:  # the stamps stand for every row: try the least that one knows
            least = seen.min(0, keepdims=True), synced.min(0, keepdims=True), clocks.lane_agents
            (doubts,) = np.nonzero(~_ordered(least, rows, threads, stamps, flags_at(index)))
            if not len(doubts):
                return
            rows, doubts = np.arange(len(seen)).repeat(len(doubts)), np.tile(doubts, len(seen))
            index, threads, stamps = index[doubts], threads[doubts], stamps[doubts]
        known = seen, synced, clocks.lane_agents
        ordered = _ordered(known, rows, threads, stamps, flags_at(index))
        if changes is not None:  # threads that all set one flag to 1 do each other no harm
            ordered |= ~np.broadcast_to(changes, synced.shape)[rows, threads] & (stamps < _UNWAITED)
        if not ordered.all():
            bad = int(ordered.argmin())
            lane, offset = (int(rows[bad]), int(threads[bad])), cells.offsets[index[bad]]
            self._report(lane, int(offset) * self._cell, int(stamps[bad]), verb, earlier)

    def _step_of(self, stamp: int) -> Step:
        return list(self._steps)[stamp % (1 << _TIME_SHIFT) >> _STEP_SHIFT]

    def _origin(self, stamp: int) -> str:
        return quoted(self._step_of(stamp).where)

    def _report(
        self, lane: tuple[int, int], offset: int, stamp: int, verb: str, earlier: str
    ) -> NoReturn:
        batch, origin = self._batch, self._origin(stamp)
        deed = f"{verb} {batch.shared.layout.describe(offset)}"
        if stamp < _UNWAITED:
            other = batch.thread_name((lane[0], stamp & _WHO), block=batch.geometry.ranks > 1)
            sequel = f"and nothing orders that after {other}, which {earlier} it at{origin}"
            by_tma = batch.step.instruction.opcode.startswith("cp.async.bulk")
            opcodes = batch.step.instruction.opcode + self._step_of(stamp).instruction.opcode
            cure = _RING_CURE if by_tma else _BARRIER_CURE + VOLATILE_CURE * ("volatile" in opcodes)
            lanes = self._clocks.lane_agents.reshape(-1, WARP)[(stamp & _WHO) // WARP]
            cure += _LANE_CURE * bool(lanes.max() >= self._clocks.warps)
            raise batch.fault("data race", lane, deed, cure, sequel)
        if earlier == "read":
            sequel = f"while an asynchronous instruction may still be reading it, from{origin}"
            cure = (
                "Wait for that instruction's group before its memory is handed back, and let "
                "whoever overwrites it wait for that."
            )
            raise batch.fault("data race", lane, deed, cure, sequel)
        cure = (
            "Wait on the copy's mbarrier first, with the parity of this phase, and announce all "
            "of the copy's bytes to it."
            if stamp & _BY_AGENT
            else "The thread that began a cp.async must commit it and wait for its group, and "
            "other threads need a barrier after that wait."
        )
        sequel = f"while a copy to it may still be under way, from{origin}"
        raise batch.fault("asynchronous data used before its wait", lane, deed, cure, sequel)

    def _require_fenced(self, cells: Touch, written: Array) -> None:
        """A proxy fence must have followed each store, in a thread that has seen that store."""
        clocks, writers = self._clocks, (written & _WHO) // WARP
        fenced = clocks.by_any_lane(clocks.widened(clocks.proxy_fenced))
        if len(self._written) == 1:
            until = fenced.min(0)[writers]
        else:
            rows = np.arange(len(fenced))[cells.rows]
            until = fenced[rows[:, None] if written.ndim > 1 else rows, writers]
        if not (unfenced := written >> _TIME_SHIFT > until).any():
            return
        lane, offset = self._first(cells, unfenced)
        raise self._batch.fault(
            "data race",
            lane,
            f"has an asynchronous unit read {self._batch.shared.layout.describe(offset)}",
            "TMA and wgmma reach shared memory by a path of their own. The writers must execute "
            "fence.proxy.async after their stores.",
            f"but no fence shows it the store at{self._origin(int(written[unfenced][0]))}",
        )
