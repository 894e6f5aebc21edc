"""Load, store and update memory in any space, with every check and every count."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from kernelsteps.sim.arrays import UNSIGNED, Array, split
from kernelsteps.sim.checks.races import STRONG, WARP_WIDE, Touch
from kernelsteps.sim.exec.batch import Batch
from kernelsteps.sim.exec.lanes import Lanes, at
from kernelsteps.sim.exec.memory import LOCAL, REGION_BITS, SHARED, region_of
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


def _synchronize(batch: Batch) -> None:
    """A flag may have been read: the reader sees what fences have published."""
    if batch.step.result_used:
        batch.look()
        if batch.clocks.published.any():
            batch.clocks.acquire(batch.warps_of(batch.lanes), batch.clocks.published)


def publish(batch: Batch) -> None:
    """A fence: whoever reads a flag after this sees what the active threads have done."""
    clocks = batch.clocks
    clocks.published = clocks.release(batch.warps_of(batch.lanes), clocks.published)


def load(
    batch: Batch, space: str, addresses: Array, width: int, flags: int = 0, counted: bool = True
) -> Array:
    """A cell of `width` bytes for each active thread."""
    result = None
    for part in _parts(batch, space, addresses, "load" if counted else ""):
        if part.space == "shared":
            pattern = shared_request(batch, part.addresses, width, "reads", not flags & WARP_WIDE)
            if batch.step.speculative:
                batch.postponed[batch.step] = batch.lanes, pattern.offsets, width
            elif batch.shared.races:
                batch.shared.races.read(pattern.touch, flags | STRONG * batch.step.tolerant)
            values = batch.shared.gather(pattern.offsets, width)
        else:
            cells, index = _locate(batch, part, width, "reads")
            values = cells.take(index)
        result = values if result is None else np.where(batch.lanes.mask, values, result)
    if flags & STRONG:
        _synchronize(batch)
    assert result is not None
    return result


def _note_store(batch: Batch, cells: Array, index: Array, values: Array) -> None:
    """One that changes nothing is no event. That is worth finding out once a loop has run long."""
    if batch.steps < _LONG or batch.lanes.only(_differ(cells.take(index), values)):
        batch.events += 1


def store(batch: Batch, space: str, addresses: Array, values: Array, flags: int = 0) -> None:
    """Write a cell for each active thread."""
    width = values.itemsize
    for part in _parts(batch, space, addresses, "store"):
        if part.space != "shared":
            cells, index = _locate(batch, part, width, "writes")
            _note_store(batch, cells, index, values)
            scatter(batch.lanes, cells, index, values)
            continue
        shared, races = batch.shared, batch.shared.races
        offsets, touch, *_ = shared_request(batch, part.addresses, width, "writes", merge=False)
        cells, index = shared.locate(offsets, width)
        _note_store(batch, cells, index, values)
        if races:
            changes = _differ(cells.take(index), values)
            races.write(touch, flags, changes)
        scatter(batch.lanes, cells, index, values)
        if not flags & STRONG:
            require_kept(batch, offsets, values)


def require_kept(batch: Batch, offsets: Array, values: Array) -> None:
    """After a store to shared memory: a value that is not there has lost to another thread's."""
    shared = batch.shared
    if shared.races and (
        losers := batch.lanes.only(_differ(shared.gather(offsets, values.itemsize), values))
    ):
        shared.races.collision(losers.first(), at(offsets, losers.first()))


def update(
    batch: Batch, space: str, addresses: Array, width: int, apply: Callable[[Array, Array], Array]
) -> Array:
    """An atomic. `apply(cells, index)` makes the change, and gives each thread's old values."""
    result = None
    for part in _parts(batch, space, addresses, "atomic"):
        if part.space == "shared":
            offsets = batch.shared.offsets(part.addresses, width, "updates")
            if batch.shared.races:
                batch.shared.races.update(Touch.of(batch.lanes, offsets, width))
            batch.count("shared_atomic_requests", batch.lanes.warps)
            old = apply(*batch.shared.locate(offsets, width))
        else:
            old = apply(*_locate(batch, part, width, "updates"))
        result = old if result is None else np.where(batch.lanes.mask[..., None], old, result)
    _synchronize(batch)
    assert result is not None
    return result
