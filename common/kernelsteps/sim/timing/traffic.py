"""Work out how far each request to global memory goes: to L1, to L2 or to DRAM."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kernelsteps.sim.arrays import Array
from kernelsteps.sim.exec.memory import REGION_BITS
from kernelsteps.sim.timing.counting import SECTOR_BYTES
from kernelsteps.sim.timing.journal import Access, BulkCopy
from kernelsteps.sim.timing.sampling import Sample
from kernelsteps.sim.timing.speeds import Speeds

LINE_BYTES, BURST_BYTES = 128, 64  # the least that L1 finds room for, and that DRAM reads
_LINE, _BURST = LINE_BYTES // SECTOR_BYTES, BURST_BYTES // SECTOR_BYTES
_VERBS = ("reads", "writes", "updates")


class Crowd(NamedTuple):
    """Whom a block shares the card with."""

    blocks: int  # in the grid
    resident: int  # on one SM at a time
    wave: int  # on the card at a time
    l1_bytes: float  # what shared memory leaves of one SM's


class Request(NamedTuple):
    """One warp's, or one of TMA's."""

    source: Access | BulkCopy
    warp: int


@dataclass(frozen=True)
class Traffic:
    """Each array has an element for each request. Cycles are those of a unit of the whole card."""

    requests: list[Request]
    lines: Array  # that it touches
    far_sectors: Array  # that go to L2, or come from there
    far_lines: Array
    follows: Array  # the request that fetches what this one finds in L1, or -1
    l2_cycles: Array
    dram_cycles: Array
    dram_share: Array  # how likely a sector that it reads is to be in DRAM
    atomic_cycles: float  # that the busiest address needs in the whole launch


def _distinct(sectors: Array) -> tuple[Array, Array]:
    """The rows and the values of each row's different sectors, in rising order."""
    ordered = np.sort(sectors, axis=1)
    new = (np.diff(ordered, axis=1, prepend=-1) != 0) & (ordered >= 0)
    return np.nonzero(new)[0], ordered[new]


def _requests(sample: Sample, weights: Array) -> tuple[list[Request], Array, Array]:
    """Those that are kept, in their order, with a list of sectors and the request of each."""
    journal = sample.journal
    sources: list[Access | BulkCopy] = [*journal.accesses, *journal.copies]
    requests: list[Request] = []
    owners, sectors = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    for source in sorted((one for one in sources if weights[one.visit]), key=lambda one: one.visit):
        if isinstance(source, BulkCopy):
            warps, own = [source.warp], source.sectors
            rows = np.zeros(len(own), np.int64)
        else:
            active = np.flatnonzero(source.addresses.max(1) >= 0)
            rows, own = _distinct(source.addresses[active] // SECTOR_BYTES)
            warps = active.tolist()
        owners.append(rows + len(requests))
        sectors.append(own)
        requests += [Request(source, warp) for warp in warps]
    return requests, np.concatenate(owners), np.concatenate(sectors)


def _previous(keys: Array) -> Array:
    """For each element, the place of the last one before it that is the same, or -1."""
    order = keys.argsort(kind="stable")
    result = np.full(len(keys), -1)
    again = keys[order[1:]] == keys[order[:-1]]
    result[order[1:][again]] = order[:-1][again]
    return result


def _lifetime(keys: Array, times: Array, room: float) -> float:
    """For how long an unused entry stays in a cache with room for so many of these keys.

    Each use keeps an entry until its next use, or for that lifetime. The lifetime is that at which
    the cache is just full on average (Che's approximation for least-recently-used caches).
    """
    before = _previous(keys)
    if np.count_nonzero(before < 0) <= room:
        return math.inf
    gaps = np.where(before < 0, np.inf, times - times[before])
    weights = np.gradient(times)
    low, high = 0.0, float(times[-1])
    for _ in range(24):
        middle = (low + high) / 2
        held = np.average(np.minimum(gaps, middle), weights=weights)
        low, high = (middle, high) if held < room else (low, middle)
    return low


def _misses(keys: Array, entries: Array, weights: Array, room: float) -> tuple[Array, Array]:
    """Which uses of `keys` miss in a cache of `entries`, and each one's previous use."""
    times, before = np.cumsum(weights), _previous(keys)
    lifetime = _lifetime(entries, times, room) if len(keys) > 1 else math.inf
    return (before < 0) | (times - times[before] > lifetime), before


class _Sharing:
    """How much of what a block touches in one array its neighbours touch too."""

    def __init__(self, sample: Sample, touched: list[Array], region: int, unit: int) -> None:
        own, *others = (np.unique(one[_regions(one) == region] // unit) for one in touched)
        self._geometry = sample.geometry
        self._own = [1.0, 1.0, 1.0]  # along each axis, the share of a further block's that is new
        for axis, other in zip(sample.axes, others, strict=False):
            if len(own) and len(other):
                self._own[axis] = 1 - float(np.isin(own, other).mean())

    def times_one_block(self, blocks: int) -> float:
        """What so many blocks in a row touch, as a multiple of what one does."""
        left, result = blocks / self._geometry.ranks, float(self._geometry.ranks)
        for size, own in zip(self._geometry.clusters, self._own, strict=True):
            count = max(min(size, left), 1)
            result, left = result * (1 + (count - 1) * own), left / count
        return result


def _regions(sectors: Array) -> Array:
    return sectors * SECTOR_BYTES >> REGION_BITS


class _Stream(NamedTuple):
    """One array, read or written, in the whole launch."""

    uses: Array  # the places of its sectors among those that reach L2
    once: float  # the bytes that must move, in DRAM's bursts
    in_waves: float  # those that move if L2 keeps nothing from one wave to the next
    density: float  # the bytes that move for each line


def _streams(
    sample: Sample, crowd: Crowd, speeds: Speeds, sectors: Array, weights: Array, verbs: Array
) -> list[_Stream]:
    touched = [np.concatenate([np.empty(0, np.int64), *row]) for row in sample.journal.touched]
    regions, streams = _regions(sectors), []
    for region, verb in np.unique(np.stack([regions, verbs]), axis=1).T.tolist():
        uses = np.flatnonzero((regions == region) & (verbs == verb))
        size, own = max(sample.array_bytes.get(region, 0), BURST_BYTES), weights[uses]
        sharing = _Sharing(sample, touched, region, _BURST)
        bursts = sectors[uses] // _BURST
        distinct = own[_previous(bursts) < 0].sum() * BURST_BYTES
        lines = own[_previous(sectors[uses] // _LINE) < 0].sum()
        once = min(size, distinct * sharing.times_one_block(crowd.blocks))

        wave = distinct * sharing.times_one_block(crowd.wave)
        scattered = distinct < 1.25 * BURST_BYTES * lines
        wave = wave if scattered else min(wave, size)  # blocks that read whole lines keep in step
        room = speeds.l2_usable_bytes * distinct / min(wave, size) / BURST_BYTES
        again = own[_misses(bursts, bursts, own, room)[0]].sum() * BURST_BYTES / distinct
        in_waves = max(once, wave * again * crowd.blocks / crowd.wave)
        by_lines = _Sharing(sample, touched, region, _LINE).times_one_block(crowd.wave)
        density = distinct * sharing.times_one_block(crowd.wave) / (lines * by_lines)
        streams.append(_Stream(uses, once, in_waves, density))
    return streams


def _dram(
    sample: Sample, crowd: Crowd, speeds: Speeds, sectors: Array, weights: Array, verbs: Array
) -> tuple[Array, Array]:
    """For each sector that reaches L2: DRAM's cycles, and the share of it that DRAM moves."""
    cycles, shares = np.zeros((2, len(sectors)))
    streams = _streams(sample, crowd, speeds, sectors, weights, verbs)
    reused = sum(one.once for one in streams if one.in_waves > 1.5 * one.once)
    lost = max(0, 1 - speeds.l2_usable_bytes / max(reused, 1))
    totals = dict.fromkeys(_VERBS, 0.0)
    for one in streams:
        moved, verb = one.once + lost * (one.in_waves - one.once), _VERBS[verbs[one.uses[0]]]
        rate = speeds.dram_write_bytes if verb == "writes" else speeds.dram_read_bytes
        byte = max(1 / rate, SECTOR_BYTES / speeds.dram_scattered_bytes / one.density)
        asked = weights[one.uses].sum() * crowd.blocks
        cycles[one.uses] = moved * byte * (2 if verb == "updates" else 1) / asked
        shares[one.uses] = min(1, moved / (asked * SECTOR_BYTES))
        totals[verb] += moved
    # DRAM loses time whenever it turns from reading to writing, and most of all in a copy.
    apart = 1 / speeds.dram_read_bytes + 1 / speeds.dram_write_bytes
    turning = max(2 / speeds.dram_copy_bytes / apart - 1, 0)
    mixed = 2 * (min(totals["reads"], totals["writes"]) + totals["updates"])
    return cycles * (1 + turning * mixed / max(sum(totals.values()) + totals["updates"], 1)), shares


def _hottest(sample: Sample, crowd: Crowd, speeds: Speeds, weights: Array) -> float:
    """Atomics on one line of L2 take turns, whichever SM they come from."""
    updates = [
        one for one in sample.journal.accesses if one.verb == "updates" and weights[one.visit]
    ]
    if not updates:
        return 0
    lines, cycles = [], []
    for one in updates:
        active = one.addresses >= 0
        warps = np.nonzero(active)[0]
        places, counts = np.unique(one.addresses[active] * 32 + warps, return_counts=True)
        if (
            not one.step.instruction.opcode.endswith(("f32", "f64"))
            and len(places) == active.any(1).sum()
        ):
            counts[:] = 1  # the assembler has one lane add up for its warp
        groups, group = np.unique(
            places // 32 // SECTOR_BYTES * 32 + places % 32, return_inverse=True
        )
        most = np.zeros(len(groups))
        np.maximum.at(most, group, counts)
        lines.append(groups // 32 // _LINE)
        cycles.append(
            np.maximum(most * speeds.atomic_lane_cycles, speeds.atomic_cycles) * weights[one.visit]
        )
    names, which = np.unique(np.concatenate(lines), return_inverse=True)
    totals = np.bincount(which, np.concatenate(cycles))
    region = int(_regions(names[totals.argmax()] * _LINE))
    own = _regions(names * _LINE) == region
    touched = [np.concatenate([np.empty(0, np.int64), *row]) for row in sample.journal.touched]
    spread = _Sharing(sample, touched, region, _LINE).times_one_block(crowd.blocks)
    spread = min(spread, max(1, sample.array_bytes.get(region, 0) / LINE_BYTES / own.sum()))
    return float(totals.max() * crowd.blocks / spread)


def analysed(sample: Sample, weights: Array, crowd: Crowd, speeds: Speeds) -> Traffic:
    """`weights` has, for each visit, how many it stands for."""
    requests, owners, sectors = _requests(sample, weights)
    sources = [request.source for request in requests]
    verbs = np.array([_VERBS.index(one.verb) for one in sources], np.int64)[owners]
    each = np.array([weights[one.visit] for one in sources])[owners]
    cached = np.array([_may_hit_l1(one) for one in sources], bool)[owners]

    far, follows = ~cached, np.full(len(requests), -1)
    loads = np.flatnonzero(cached)
    room = crowd.l1_bytes / LINE_BYTES / crowd.resident
    missed, before = _misses(sectors[loads], sectors[loads] // _LINE, each[loads], room)
    fetcher = np.where(missed, np.arange(len(loads)), before)
    while (fetcher[fetcher] != fetcher).any():
        fetcher = fetcher[fetcher]
    np.maximum.at(follows, owners[loads][~missed], owners[loads][fetcher][~missed])
    if crowd.blocks > 2 * crowd.wave:  # an earlier block has left a small table in L1
        small = [number for number, size in sample.array_bytes.items() if size < crowd.l1_bytes / 4]
        missed &= ~np.isin(_regions(sectors[loads]), small)
    far[loads] = missed

    def summed(values: Array, chosen: Array | slice = slice(None)) -> Array:
        return np.bincount(owners[chosen], values, len(requests))

    def lines(chosen: Array | slice) -> Array:
        starts = (np.diff(sectors[chosen] // _LINE, prepend=-1) != 0) | (
            np.diff(owners[chosen], prepend=-1) != 0
        )
        return summed(starts, chosen)

    far_sectors, far_lines = summed(far), lines(far)
    dram, shares = _dram(sample, crowd, speeds, sectors[far], each[far], verbs[far])
    costs = {  # the cycles for a sector, and for a line
        "reads": (SECTOR_BYTES / speeds.l2_read_bytes, SECTOR_BYTES / speeds.l2_scattered_bytes),
        "writes": (
            SECTOR_BYTES / speeds.l2_write_bytes,
            SECTOR_BYTES / speeds.l2_scattered_write_bytes,
        ),
        "updates": (speeds.atomic_sector_cycles, SECTOR_BYTES / speeds.l2_scattered_write_bytes),
    }
    per_sector, per_line = np.array([costs[one.verb] for one in sources]).reshape(-1, 2).T
    return Traffic(
        requests,
        lines(slice(None)),
        far_sectors,
        far_lines,
        follows,
        np.maximum(far_sectors * per_sector, far_lines * per_line),
        summed(dram, far),
        summed(shares, far) / np.maximum(far_sectors, 1),
        _hottest(sample, crowd, speeds, weights),
    )


def _may_hit_l1(source: Access | BulkCopy) -> bool:
    if isinstance(source, BulkCopy) or source.verb != "reads":
        return False
    modifiers = source.step.instruction.opcode.split(".")
    return {"cg", "cv", "volatile", "relaxed", "acquire"}.isdisjoint(modifiers)
