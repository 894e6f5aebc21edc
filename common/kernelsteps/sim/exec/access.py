"""Load, store and update memory in any space, with every check and every count."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from kernelsteps.sim.arrays import CELLS, UNSIGNED, Array, split
from kernelsteps.sim.checks import unset_memory
from kernelsteps.sim.checks.global_races import GlobalTouch, as_slice
from kernelsteps.sim.checks.races import ATOMIC, STRONG, WARP_WIDE, Touch
from kernelsteps.sim.exec.batch import Batch
from kernelsteps.sim.exec.lanes import Lanes, at
from kernelsteps.sim.exec.memory import LOCAL, PARAMETERS, REGION_BITS, SHARED, region_of
from kernelsteps.sim.exec.shared import Pattern
from kernelsteps.sim.timing import caches, counting

_LONG = 20_000  # steps


@dataclass(frozen=True)
class _Part:
    """The accesses that go to one space, and for global memory to one region."""

    space: str
    addresses: Array
    low: int = 0
    high: int = 0
    counted: bool = False  # parameters and constants are not


def _parts(
    batch: Batch, space: str, addresses: Array, counter: str, whole: bool = True
) -> Iterator[_Part]:
    """Each in turn, with its threads made active. Idle threads get a harmless address.

    A request is counted once, while it is `whole`.
    """
    if space == "shared":
        yield _Part(space, addresses)
        return
    if not batch.lanes.full and addresses.size > 1:
        addresses = np.where(batch.lanes.mask, addresses, at(addresses, batch.lanes.first()))
    if space == "local":
        yield _Part(space, addresses)
        return
    low, high = int(addresses.min()), int(addresses.max())
    number = region_of(low)
    if number != region_of(high):
        regions = (addresses + (1 << REGION_BITS - 1)) >> REGION_BITS
        if counter and (in_global := batch.lanes.only(regions > LOCAL)):
            batch.count(f"global_{counter}_requests", in_global.warps)
            batch.count(f"global_{counter}_sectors", _sectors(addresses, regions, in_global))
        for _ in batch.each_value(regions):
            yield from _parts(batch, space, addresses, counter, whole=False)
    elif space == "generic" and number in (SHARED, LOCAL):
        yield _Part("shared" if number == SHARED else "local", addresses - (number << REGION_BITS))
    else:
        counted = bool(counter) and space in ("global", "generic")
        yield _Part("global", addresses, low, high, counted)
        if counted and whole:
            batch.count(f"global_{counter}_requests", batch.lanes.warps)
            batch.count(f"global_{counter}_sectors", counting.sectors(addresses, batch.lanes))
        if counted and batch.fetched:
            batch.count("cache_lines", caches.lines(addresses, batch.lanes))
            if counter == "load":
                batch.count("first_load_sectors", batch.fetched.add(addresses, batch.lanes))


def _sectors(addresses: Array, regions: Array, lanes: Lanes) -> int:
    parts = (lanes.only(regions == number) for number in np.unique(regions))
    return sum(counting.sectors(addresses, part) for part in parts if part)


def _locate(batch: Batch, part: _Part, width: int, verb: str) -> tuple[Array, Array]:
    if part.space == "local":
        return batch.local.locate(batch, part.addresses, width, verb)
    found = batch.memory.locate(batch, part.addresses, part.low, part.high, width, verb)
    if batch.tracer and part.counted:
        batch.tracer.request("global", part.addresses, width, verb != "reads")
    return found


def shared_request(batch: Batch, addresses: Array, width: int, verb: str, merge: bool) -> Pattern:
    """Check and count a request to shared memory by the active threads."""
    pattern = batch.shared.pattern(addresses, width, verb, merge)
    counter = "load" if verb == "reads" else "store"
    batch.count(f"shared_{counter}_requests", batch.lanes.warps)
    batch.count(f"shared_{counter}_wavefronts", pattern.wavefronts)
    batch.count(f"shared_{counter}_conflicts", pattern.conflicts)
    if batch.tracer:
        batch.tracer.request("shared", pattern.offsets, width, verb != "reads", merge)
    return pattern


def scatter(lanes: Lanes, cells: Array, index: Array, values: Array) -> None:
    """Write these threads' values."""
    mask, index, values = np.broadcast_arrays(lanes.mask, index, values)
    if lanes.full:
        cells[index] = values
    else:
        cells[index[mask]] = values[mask]


def _differ(a: Array, b: Array) -> Array:
    if a.itemsize <= 8:
        return a != b
    halves = split(a, UNSIGNED[8]) != split(b, UNSIGNED[8])
    return halves[..., 0] | halves[..., 1]


def _synchronize(batch: Batch, in_global: bool) -> None:
    """A flag may have been read: the reader sees what fences have published."""
    if batch.step.result_used:
        batch.look()
        if batch.clocks.published.any():
            batch.clocks.acquire(batch.warps_of(batch.lanes), batch.clocks.published)
        if in_global and batch.launch.races:
            batch.launch.races.acquire(batch)


def publish(batch: Batch, wide: bool) -> None:
    """A fence: whoever reads a flag after this sees what the active threads have done.

    Unless it is `wide`, that holds only within their cluster.
    """
    clocks = batch.clocks
    clocks.published = clocks.release_lanes(batch.lanes, clocks.published)
    if wide:
        clocks.published_widely = clocks.release_lanes(batch.lanes, clocks.published_widely)


def _listed(batch: Batch, values: Array) -> Array:
    """The active threads' values, in their order."""
    shape, lanes = (batch.rows, batch.width), batch.lanes
    spread = values if values.shape == shape else np.broadcast_to(values, shape)
    return spread.reshape(-1) if lanes.full else spread[lanes.places]


def _touch(batch: Batch, part: _Part, index: Array, width: int, verb: str) -> GlobalTouch:
    """The active threads' access to global memory, which a dependent launch may have to refuse."""
    number = region_of(part.low)
    touch = GlobalTouch(number, *batch.lanes.places, _listed(batch, index), width)
    if number in batch.launch.overlap.running:
        batch.launch.overlap.check(batch, touch, verb)
    return touch


def _check_global_read(batch: Batch, part: _Part, index: Array, width: int, flags: int) -> None:
    races, overlap, number = batch.launch.races, batch.launch.overlap, region_of(part.low)
    if races and number > PARAMETERS and not batch.step.speculative:
        base = number << REGION_BITS
        overlap.note_read(number, part.low - base, part.high - base + width)
        if races.watches(number, batch.memory.regions[number]):
            read = races.defer if batch.step.deferred and not flags else races.read
            read(batch, _touch(batch, part, index, width, "reads"), flags)
        elif number in overlap.running:
            _touch(batch, part, index, width, "reads")


def _check_shared_read(batch: Batch, pattern: Pattern, values: Array, flags: int) -> None:
    if not (races := batch.shared.races):
        return
    if batch.step.speculative:
        batch.postponed[batch.step] = batch.lanes, pattern.offsets, values.itemsize
        readers = races.reading_unwritten(pattern.touch)
    else:
        readers = races.read(pattern.touch, flags, followed=bool(batch.step.loaded))
    if readers:
        unset_memory.note_unwritten(batch, values, pattern.offsets, readers)


def load(
    batch: Batch,
    space: str,
    addresses: Array,
    width: int,
    flags: int = 0,
    counted: bool = True,
) -> Array:
    """A cell of `width` bytes for each active thread."""
    if batch.journal and not batch.journal.access(batch, space, addresses, width, "reads"):
        return np.zeros((1, batch.width), CELLS[width])
    result, in_global, polls = None, False, flags & ATOMIC
    flags |= STRONG * batch.step.tolerant
    for part in _parts(batch, space, addresses, "load" if counted else ""):
        if part.space == "shared":
            pattern = shared_request(batch, part.addresses, width, "reads", not flags & WARP_WIDE)
            values = batch.shared.gather(pattern.offsets, width)
            _check_shared_read(batch, pattern, values, flags)
            if batch.shared.marks is not None:
                _load_shared_marks(batch, pattern, values, batch.shared.marks)
        else:
            cells, index = _locate(batch, part, width, "reads")
            values = cells.take(index)
            if part.space == "global":
                _check_global_read(batch, part, index, width, flags)
                in_global = True
            elif batch.launch.check and batch.step.loaded:
                unset_memory.note_load(batch, values, _cells(batch.local.marks, width).take(index))
        result = values if result is None else np.where(batch.lanes.mask, values, result)
    if polls:
        _synchronize(batch, in_global)
    assert result is not None
    return result


def _cells(marks: Array, width: int) -> Array:
    return marks.reshape(-1).view(CELLS[width])


def _load_shared_marks(batch: Batch, pattern: Pattern, values: Array, marks: Array) -> None:
    if not batch.step.loaded:
        unset_memory.require_shared_set(batch, pattern.touch)
        return
    _, index = batch.shared.locate(pattern.offsets, values.itemsize)
    unset_memory.note_load(batch, values, _cells(marks, values.itemsize).take(index))


def _store_marks(batch: Batch, marks: Array, index: Array, width: int, new: Array | None) -> None:
    new = np.zeros((1, 1), CELLS[width]) if new is None else new
    scatter(batch.lanes, _cells(marks, width), index, new)


def _note_store(batch: Batch, cells: Array, index: Array, values: Array) -> None:
    """One that changes nothing is no event. That is worth finding out once a loop has run long."""
    if batch.steps < _LONG or batch.lanes.only(_differ(cells.take(index), values)):
        batch.events += 1


def _store_local(batch: Batch, part: _Part, values: Array) -> None:
    cells, index = _locate(batch, part, width := values.itemsize, "writes")
    _note_store(batch, cells, index, values)
    scatter(batch.lanes, cells, index, values)
    if batch.launch.check:
        new = unset_memory.stored_marks(batch, width)
        _store_marks(batch, batch.local.marks, index, width, new)


def _store_global(batch: Batch, part: _Part, values: Array, flags: int) -> None:
    unset_memory.require_result_set(batch, width := values.itemsize)
    cells, index = _locate(batch, part, width, "writes")
    _note_store(batch, cells, index, values)
    if not (races := batch.launch.races):
        scatter(batch.lanes, cells, index, values)
        return
    touch, values = _touch(batch, part, index, width, "writes"), _listed(batch, values)
    places = as_slice(touch.places)
    races.write(batch, touch, flags, lambda: _differ(cells[places], values))
    cells[places] = values
    may_collide = flags != ATOMIC and not isinstance(places, slice)
    if may_collide and (lost := _differ(cells[places], values)).any():
        races.collision(batch, touch, int(lost.argmax()))


def _store_shared(batch: Batch, part: _Part, values: Array, flags: int) -> None:
    shared, width = batch.shared, values.itemsize
    offsets, touch, *_ = shared_request(batch, part.addresses, width, "writes", merge=False)
    cells, index = shared.locate(offsets, width)
    _note_store(batch, cells, index, values)
    if shared.races:
        shared.races.write(touch, flags, _differ(cells.take(index), values))
    scatter(batch.lanes, cells, index, values)
    if flags != ATOMIC:
        require_kept(batch, offsets, values)
    if (new := unset_memory.stored_marks(batch, width)) is not None and shared.marks is None:
        shared.marks = np.zeros_like(shared.data)
    if shared.marks is not None:
        _store_marks(batch, shared.marks, index, width, new)


def store(batch: Batch, space: str, addresses: Array, values: Array, flags: int = 0) -> None:
    """Write a cell for each active thread."""
    journal = batch.journal
    if journal and not journal.access(batch, space, addresses, values.itemsize, "writes"):
        return
    for part in _parts(batch, space, addresses, "store"):
        if part.space == "local":
            _store_local(batch, part, values)
        else:
            (_store_shared if part.space == "shared" else _store_global)(batch, part, values, flags)


def require_kept(batch: Batch, offsets: Array, values: Array) -> None:
    """After a store to shared memory: a value that is not there has lost to another thread's."""
    shared = batch.shared
    if shared.races and (
        losers := batch.lanes.only(_differ(shared.gather(offsets, values.itemsize), values))
    ):
        shared.races.collision(losers.first(), at(offsets, losers.first()))


def update(
    batch: Batch, space: str, addresses: Array, width: int, apply: Callable[[Array, Array], Array]
) -> Array | None:
    """An atomic. `apply(cells, index)` makes the change, and gives each thread's old values.

    A timed run skips one whose effect steers nothing, which gives None.
    """
    if batch.journal and not batch.journal.access(batch, space, addresses, width, "updates"):
        return None
    result, in_global = None, False
    for part in _parts(batch, space, addresses, "atomic"):
        if part.space == "shared":
            offsets = batch.shared.offsets(part.addresses, width, "updates")
            if batch.shared.races:
                batch.shared.races.update(touch := Touch.of(batch.lanes, offsets, width))
                unset_memory.require_shared_set(batch, touch)
            batch.count("shared_atomic_requests", batch.lanes.warps)
            old = apply(*batch.shared.locate(offsets, width))
        else:
            cells, index = _locate(batch, part, width, "updates")
            if part.space == "global" and batch.launch.races:
                batch.launch.races.update(batch, _touch(batch, part, index, width, "updates"))
            old, in_global = apply(cells, index), True
        result = old if result is None else np.where(batch.lanes.mask[..., None], old, result)
    _synchronize(batch, in_global)
    assert result is not None
    return result
