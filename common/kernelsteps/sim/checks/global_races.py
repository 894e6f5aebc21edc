"""Find data races in global memory, within a block and between any two of a launch.

Each cell remembers its last write, and two reads: those of the lowest and the highest thread. If
any reader is in another warp or block than a later writer, one of those two is. Only arrays that
the kernel may write have such stamps.

Within a cluster the clocks say what is ordered. Between clusters it takes a fence, then an atomic
or a volatile store, and on the other side a look at a flag. Which flag it was is not followed.
"""

from array import array
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import numpy as np

from kernelsteps.sim.arrays import Array
from kernelsteps.sim.checks.races import (
    ATOMIC,
    AWAITED,
    POLLED,
    STRONG,
    VOLATILE,
    VOLATILE_CURE,
    WARP_WIDE,
    excusing,
)
from kernelsteps.sim.exec.lanes import WARP, LaunchShape
from kernelsteps.sim.exec.memory import Region
from kernelsteps.sim.exec.step import Step
from kernelsteps.sim.faults import quoted

if TYPE_CHECKING:
    from kernelsteps.sim.exec.batch import Batch

# A stamp's bits, from the lowest: five flags, the instruction's serial number, the thread plus 1.
_STRONG, _VOLATILE, _WARP_WIDE, _UPDATE, _NARROW = 1, 2, 4, 8, 16
_UPDATES = 1  # beside the flags of `races`
_FLAGS = {STRONG: _STRONG, VOLATILE: _VOLATILE, WARP_WIDE: _WARP_WIDE, _UPDATES: _UPDATE}
_SERIAL_SHIFT, _THREAD_SHIFT = 5, 31
_MOST_THREADS = 1 << 31  # a dry run's last block may lie beyond, and then wraps round
_READS = "lowest", "highest"  # the second stays empty while a cell has had one reader
_OTHERS = "other clusters"  # an agent, whose times are serial numbers

_WITHIN_CURE = (
    "Put a barrier between the two: __syncthreads(), or __syncwarp() within one warp. If several "
    "threads must update one place, use an atomic. If each needs its neighbours' old values, write "
    "to a second array."
)
_NARROW_CURE = " An atomic whose scope is the block is not atomic for other blocks."
_BETWEEN_CURE = (
    "Blocks run in any order, and __syncthreads() does not reach across them. Use an atomic, a "
    "second array or a second launch. Or have the first block execute __threadfence() and then set "
    "a flag with an atomic, which the second reads before it goes on."
)
_Changes = Callable[[], Array] | None


class GlobalTouch(NamedTuple):
    """Accesses of one width to one region, in the order of their threads."""

    number: int  # the region's
    rows: Array
    columns: Array
    places: Array  # of each, in units of the width
    width: int

    @property
    def offsets(self) -> Array:
        """In bytes."""
        return self.places * self.width


class DeferredRead(NamedTuple):
    """One that counts only for the threads that go on to use its value."""

    touch: GlobalTouch
    serial: int


def as_slice(index: Array) -> Array | slice:
    """A run of neighbours, which is the usual case, as a slice. That is several times faster."""
    first, last = int(index[0]), int(index[-1])
    if last - first == len(index) - 1 and (index[1:] > index[:-1]).all():
        return slice(first, last + 1)
    return index


@dataclass
class Shadow:
    """One region's stamps. They start as zeros, which take no memory until they are touched."""

    region: Region
    cell: int
    stamps: dict[str, Array]
    updated: bool = False  # by an atomic

    def plane(self, name: str) -> Array:
        """The stamps of this kind, one for each cell."""
        if name not in self.stamps:
            self.stamps[name] = np.zeros(len(self.region.data) // self.cell, np.int64)
        return self.stamps[name]

    def refine(self, cell: int) -> None:
        """Make the cells this small."""
        coarse, parts, self.cell, self.stamps = self.stamps, self.cell // cell, cell, {}
        for name, stamps in coarse.items():
            (used,) = stamps.nonzero()
            self.plane(name).reshape(-1, parts)[used] = stamps[used, None]


class _Access(NamedTuple):
    """A touch, cell by cell. Each of its entries has `parts` cells."""

    batch: "Batch"
    shadow: Shadow
    touch: GlobalTouch
    cells: Array | slice
    parts: int
    stamps: Array
    flags: int

    def held(self, plane: str) -> Array | None:
        """The cells' stamps of this kind, unless none has one."""
        stamps = self.shadow.stamps.get(plane)
        return found if stamps is not None and (found := stamps[self.cells]).any() else None

    def excused(self, held: Array, overwrites: bool) -> Array:
        """Whether each cell's access and the one with that stamp are of kinds that may meet."""
        if not self.flags & ATOMIC:
            return np.zeros(len(held), bool)
        uses = self.held("polled")
        flags = excusing(self.flags, np.zeros(1, int) if uses is None else uses, overwrites)
        excused: Array = (
            held & (_STRONG * (flags & STRONG != 0) | _VOLATILE * (flags & VOLATILE != 0)) != 0
        )
        return excused


class GlobalRaces:
    """Of one launch. `writable` has the regions that it may write; None stands for all."""

    def __init__(self, geometry: LaunchShape, writable: Container[int] | None) -> None:
        self._geometry, self._writable = geometry, writable
        self._most_clusters = _MOST_THREADS // geometry.width
        self.shadows: dict[int, Shadow] = {}
        # By serial number: an instruction's time in its own batch, and its step.
        self._times, self._steps = array("i"), list[Step]()
        # The last touch's rows, and its threads' numbers in their batch, as stamps have them.
        self._threads: tuple[Array, Array] = np.empty(0), np.empty(0)
        self._exported: Array | None = None  # for each thread, the time up to which a flag speaks

    def watches(self, number: int, region: Region) -> bool:
        """Whether reads of this region need a stamp."""
        writable = self._writable is None or number in self._writable or number in self.shadows
        return writable and region.writable

    def _number(self, batch: "Batch") -> int:
        """A serial number for the present instruction."""
        batch.clocks.now += 1
        self._times.append(batch.clocks.now)
        self._steps.append(batch.step)
        return len(self._steps) - 1

    def _begin(self, batch: "Batch", touch: GlobalTouch, flags: int, serial: int) -> _Access:
        if not (shadow := self.shadows.get(touch.number)):
            shadow = Shadow(batch.memory.regions[touch.number], touch.width, {})
            self.shadows[touch.number] = shadow
        elif touch.width < shadow.cell:
            shadow.refine(touch.width)

        own = sum(bit for flag, bit in _FLAGS.items() if flags & flag)
        if self._threads[0] is not touch.rows:  # most instructions have the last one's threads
            self._threads = touch.rows, touch.rows * batch.width + touch.columns << _THREAD_SHIFT
        own |= serial << _SERIAL_SHIFT | _NARROW * batch.step.narrow
        first = self._first_cluster(batch) * batch.width + 1
        stamps = self._threads[1] + (first << _THREAD_SHIFT | own)
        cells = touch.places
        if (parts := touch.width // shadow.cell) > 1:
            cells = (cells[:, None] * parts + np.arange(parts)).reshape(-1)
            stamps = stamps.repeat(parts)
        return _Access(batch, shadow, touch, as_slice(cells), parts, stamps, flags)

    def _first_cluster(self, batch: "Batch") -> int:
        return int(batch.cluster[0, 0]) % self._most_clusters

    def read(self, batch: "Batch", touch: GlobalTouch, flags: int) -> None:
        """Check a read, and remember it."""
        self._read(self._begin(batch, touch, flags, self._number(batch)), flags)

    def defer(self, batch: "Batch", touch: GlobalTouch, flags: int) -> None:
        """Leave that until `use`."""
        batch.deferred[batch.step] = DeferredRead(touch, self._number(batch))

    def use(self, batch: "Batch", load: Step) -> None:
        """The active threads use the value of a load whose check was deferred."""
        (number, rows, columns, places, width), serial = batch.deferred.pop(load)
        mask = batch.lanes.mask
        active = mask[rows % len(mask), columns]
        users, others = (
            GlobalTouch(number, rows[some], columns[some], places[some], width)
            for some in (active, ~active)
        )
        if len(others.rows):
            batch.deferred[load] = DeferredRead(others, serial)
        if len(users.rows):
            user, batch.step = batch.step, load
            self._read(self._begin(batch, users, 0, serial), 0)
            batch.step = user

    def _read(self, access: _Access, flags: int) -> None:
        self._require_ordered(access, "written", "reads", "wrote")
        for plane in _READS if access.shadow.updated else ():
            self._require_ordered(access, plane, "reads", "updated")
        self._remember_reads(access)
        if flags & STRONG:
            access.shadow.plane("polled")[access.cells] |= (
                POLLED | AWAITED * access.batch.step.awaits
            )

    def write(
        self, batch: "Batch", touch: GlobalTouch, flags: int, changes: _Changes = None
    ) -> None:
        """Check a write, and remember it. `changes` tells which entries change what was there."""
        access = self._begin(batch, touch, flags, self._number(batch))
        self._write(access, "writes", changes)
        if flags & STRONG:
            self._export(batch)

    def update(self, batch: "Batch", touch: GlobalTouch) -> None:
        """Check an atomic, and remember it."""
        access = self._begin(batch, touch, ATOMIC | _UPDATES, self._number(batch))
        self._write(access, "updates", None)
        if batch.step.narrow:  # against the other blocks in this same instruction
            self._require_ordered(access, "written", "updates", "wrote")
        self._remember_reads(access)
        access.shadow.updated = True
        if batch.step.decides:
            access.shadow.plane("polled")[access.cells] |= POLLED
        self._export(batch)

    def _write(self, access: _Access, verb: str, changes: _Changes) -> None:
        self._require_ordered(access, "written", verb, "wrote", changes)
        for plane in _READS:
            self._require_ordered(access, plane, verb, "read")
        access.shadow.plane("written")[access.cells] = access.stamps

    def collision(self, batch: "Batch", touch: GlobalTouch, entry: int) -> NoReturn:
        """This entry's value was overwritten by another's, in the same instruction."""
        shadow = self.shadows[touch.number]
        stamp = int(shadow.plane("written")[touch.offsets[entry] // shadow.cell])
        self._report(batch, touch, entry, stamp, "writes", "wrote")

    def _remember_reads(self, access: _Access) -> None:
        """A read that its whole cluster has seen gives way to any other of that cluster."""
        batch, cells, stamps = access.batch, access.cells, access.stamps
        lowest = access.held("lowest")
        if isinstance(cells, slice):
            if lowest is None:
                access.shadow.plane("lowest")[cells] = stamps
                return
            cells = np.arange(cells.start, cells.stop)
        if lowest is not None:
            highest = access.shadow.plane("highest")
            highest[cells] = np.where(highest[cells], highest[cells], lowest)
        for name, order in (("lowest", -1), ("highest", 1)):  # the last one to be assigned stays
            plane = access.shadow.plane(name)
            held = plane[cells]
            gap = (stamps >> _THREAD_SHIFT) - (held >> _THREAD_SHIFT)
            takes = (held == 0) | (gap * order >= 0)
            if batch.clocks.floor and not takes.all():
                cluster, _, serial = self._decoded(held)
                settled = self._time_of(serial) <= batch.clocks.floor
                takes |= settled & (cluster == self._decoded(stamps)[0])
            plane[cells[takes][::order]] = stamps[takes][::order]

    def _export(self, batch: "Batch") -> None:
        """The active threads set a flag. It speaks for what they have seen, and a fence too."""
        clocks = batch.clocks
        if not clocks.published_widely.any():
            return
        if self._exported is None:
            clusters = min(int(np.prod(self._geometry.clusters)), self._most_clusters)
            self._exported = np.zeros((clusters, batch.width), np.int32)
        seen = clocks.release_lanes(batch.lanes, clocks.nothing())
        both = np.minimum(clocks.by_thread(seen), clocks.by_thread(clocks.published_widely))
        own = self._first_cluster(batch) + np.arange(batch.rows)
        self._exported[own] = np.maximum(self._exported[own], both)

    def acquire(self, batch: "Batch") -> None:
        """The active threads have looked at a flag in global memory."""
        clocks = batch.clocks
        clocks.learn(batch.warps_of(batch.lanes), clocks.agent(_OTHERS), len(self._steps))

    def _decoded(self, stamps: Array) -> tuple[Array, Array, Array]:
        """The cluster, the thread's column in it, and the serial number."""
        cluster, column = np.divmod((stamps >> _THREAD_SHIFT) - 1, self._geometry.width)
        return cluster, column, stamps % (1 << _THREAD_SHIFT) >> _SERIAL_SHIFT

    def _time_of(self, serial: Array) -> Array:
        return np.frombuffer(self._times, np.int32)[serial]

    def _require_ordered(
        self, access: _Access, plane: str, verb: str, earlier: str, changes: _Changes = None
    ) -> None:
        batch, shadow, touch, cells, parts, stamps, flags = access
        if (held := access.held(plane)) is None:
            return
        if not (others := (held ^ stamps) >> _THREAD_SHIFT).any():
            return
        overwrites = (verb, earlier) == ("writes", "wrote")
        excused = access.excused(held, overwrites)
        if (narrow := (held | stamps) & _NARROW != 0).any():
            excused &= ~narrow | (self._decoded(held)[0] == self._decoded(stamps)[0])
        doubtful = (others != 0) & (held != 0) & ~excused
        if batch.step.deferred:  # what has happened since the load is not before it
            doubtful &= self._decoded(held)[2] < self._decoded(stamps[:1])[2]
        if earlier == "updated":
            doubtful &= held & _UPDATE != 0
        if changes:  # threads that all store one value do each other no harm
            doubtful &= changes().repeat(parts)
        if not len(index := doubtful.nonzero()[0]):
            return
        clocks, held, entries = batch.clocks, held[index], index // parts
        rows, columns = touch.rows[entries], touch.columns[entries]
        cluster, who, serial = self._decoded(held)
        time, warps = self._time_of(serial), columns // WARP

        together = np.minimum(clocks.warp_synced[rows, columns], clocks.warp_synced[rows, who])
        if earlier == "read":  # a lane has its values by the time that it takes part in a shuffle
            together = np.maximum(together, clocks.last_meetings()[rows, warps])
        in_step = (together >= time) | ((held | stamps[index]) & _WARP_WIDE != 0)
        ordered = clocks.have_seen(rows, warps, who, time) | (who // WARP == warps) & in_step
        ordered &= cluster == self._first_cluster(batch) + rows
        if not ordered.all():
            looked_since = clocks.known_of(_OTHERS)[rows, warps] > serial
            if self._exported is not None:
                ordered |= looked_since & (self._exported[cluster, who] >= time)
            # The flag itself needs no fence. But a look does not make a volatile update atomic.
            if "polled" in shadow.stamps and not (overwrites and flags == STRONG):
                is_flag = (held & _STRONG != 0) & (shadow.plane("polled")[cells][index] != 0)
                ordered |= looked_since & is_flag
        if not ordered.all():
            bad = int(ordered.argmin())
            self._report(batch, touch, int(entries[bad]), int(held[bad]), verb, earlier)

    def _report(
        self, batch: "Batch", touch: GlobalTouch, entry: int, stamp: int, verb: str, earlier: str
    ) -> NoReturn:
        geometry, lane = self._geometry, (int(touch.rows[entry]), int(touch.columns[entry]))
        cluster, who, serial = map(int, self._decoded(np.array(stamp)))
        step, same_cluster = self._steps[serial], cluster == self._first_cluster(batch) + lane[0]
        same_block = same_cluster and who // geometry.padded == lane[1] // geometry.padded
        other = geometry.thread_name(cluster, who, block=not same_block)
        earlier = "updated" if stamp & _UPDATE else earlier
        volatile = any(".volatile" in one.instruction.opcode for one in (step, batch.step))
        raise batch.fault(
            "data race",
            lane,
            f"{verb} {batch.memory.regions[touch.number].describe(int(touch.offsets[entry]))}",
            (_WITHIN_CURE if same_block else _BETWEEN_CURE)
            + VOLATILE_CURE * volatile
            + _NARROW_CURE * (step.narrow or batch.step.narrow),
            f"and nothing orders that after {other}, which {earlier} it at{quoted(step.where)}",
        )
