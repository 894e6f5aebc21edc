"""For gemm_any_shape: every way to lay a product out on the card, and the fastest by a formula.

The formula's constants were fitted to some 25,000 timings of 1,500 random shapes, on an H200.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from kernelsteps.ops.gemm.stream_k import LEAST_SHARE, MOST_STEPS, Sharing
from kernelsteps.ops.gemm.tilings import TilingProblem
from kernelsteps.runtime.cards import Card
from kernelsteps.runtime.clusters import clusters_at_once

Numbers = Any  # one for a schedule, or an array with one for each of many schedules

# The compiled variants: a tile's rows and columns, and how many blocks fit an SM.
TILES = (
    *((64, n, 2) for n in range(32, 97, 16)),
    *((64, n, 1) for n in (*range(80, 209, 16), 256)),
    *((128, n, 1) for n in range(64, 257, 16)),
    *((192, n, 1) for n in range(80, 193, 16)),
    *((256, n, 1) for n in range(128, 177, 16)),
)
MOST_BLOCKS = 8  # of a cluster
TWO_STRIPS = 256  # rows of a tile in which each warp has two
WHOLE, EQUAL_PARTS, EVENLY = range(3)  # what becomes of the last wave's tiles


class Schedule(NamedTuple):
    """One way to run the kernel, whatever the shape."""

    m: Numbers
    n: Numbers
    blocks_per_sm: Numbers = 1
    swapped: Numbers = False  # whether B's rows are the tile's M
    cluster_m: Numbers = 1  # blocks above each other in a cluster, which share a tile of N
    cluster_n: Numbers = 1  # blocks side by side, which share a tile of M
    parts: Numbers = 1  # blocks of a cluster that divide K, if none share a tile
    last_wave: Numbers = WHOLE

    @property
    def macros(self) -> dict[str, int]:
        """What the kernel is compiled with."""
        return {"TILE_M": self.m, "TILE_N": self.n, "BLOCKS": self.blocks_per_sm}

    @property
    def worker_blocks(self) -> Numbers:
        """The blocks that load for each other, and so work as one."""
        return self.cluster_m * self.cluster_n

    @property
    def cluster(self) -> Numbers:
        """Its blocks."""
        return self.worker_blocks * self.parts


class Plan(NamedTuple):
    """A schedule, applied to one shape on one card."""

    schedule: Schedule
    tiles_m: Numbers  # how many workers' tiles cover a matrix
    tiles_n: Numbers
    sharing: Sharing

    @property
    def streams(self) -> Numbers:
        """Whether workers share tiles through global memory."""
        return (self.sharing.shared_tiles > 0) & (self.schedule.parts == 1)

    @property
    def pieces(self) -> Numbers:
        """How many workers there are for each shared tile."""
        return _ceil_div(self.sharing.sharers, np.maximum(self.sharing.shared_tiles, 1))

    @property
    def one_piece(self) -> Numbers:
        """Whether every block has at most one piece."""
        _, whole, shared, sharers, workers = self.sharing
        in_equal_parts = (whole == 0) & (sharers % np.maximum(shared, 1) == 0)
        return np.where(shared, in_equal_parts, whole <= workers)


class Operands(NamedTuple):
    """What limits the schedules that a product can have."""

    a_along_k: bool = True
    b_along_k: bool = True
    transposable: bool = True  # whether all have 16 bits, and no matrix is to be added to C
    scaled: bool = False  # whether the epilogue has scales, which rules out swapping altogether


def schedules(operands: Operands) -> Iterator[Schedule]:
    """All that the kernel can run."""
    for (m, n, blocks), swapped in itertools.product(TILES, (False, True)):
        tile = Schedule(m, n, blocks, swapped)
        if not _suits(tile, operands) or (swapped and operands.scaled):
            continue
        if swapped and m < TWO_STRIPS:
            yield from (tile._replace(parts=parts) for parts in range(2, MOST_BLOCKS + 1))
        if swapped and not operands.transposable:
            continue
        for down, across in itertools.product((1, 2, 4), repeat=2):
            if down * across > MOST_BLOCKS or n % (8 * down):  # a block's part is in eights of rows
                continue
            may_stream = blocks == 1 and down * across < MOST_BLOCKS
            for last_wave in (WHOLE, EQUAL_PARTS, EVENLY) if may_stream else (WHOLE,):
                yield tile._replace(cluster_m=down, cluster_n=across, last_wave=last_wave)


def _suits(tile: Schedule, operands: Operands) -> bool:
    """An operand without K contiguous comes in boxes 64 wide, as the tile's M always is."""
    m_along_k, n_along_k = operands.a_along_k, operands.b_along_k
    if tile.swapped:
        m_along_k, n_along_k = n_along_k, m_along_k
    if n_along_k:
        # Without a swap, an outbox needs 64 columns, and more leave two blocks too short a ring.
        return bool(tile.swapped or tile.n == 64 or (tile.n > 64 and tile.blocks_per_sm == 1))
    has_better = m_along_k and (tile.swapped or operands.transposable)  # it would only add variants
    return tile.n % 64 == 0 and not has_better


@functools.cache
def _all_schedules(operands: Operands) -> Schedule:
    """As one Schedule of arrays, so that all are priced at once."""
    return Schedule(*np.array(list(schedules(operands)), np.int64).T.copy())


def _ceil_div(a: Numbers, b: Numbers) -> Numbers:
    return -(-a // b)


def _clusters_at_once(size: Numbers, card: Card) -> Numbers:
    return np.take([clusters_at_once(one + 1, card) for one in range(MOST_BLOCKS)], size - 1)


def _sides(schedule: Schedule, work: TilingProblem) -> tuple[Numbers, Numbers]:
    """The matrix's sizes along the tile's M and N."""
    return np.where(schedule.swapped, work.n, work.m), np.where(schedule.swapped, work.m, work.n)


def _planned(schedule: Schedule, work: TilingProblem, card: Card) -> Plan:
    rows, cols = _sides(schedule, work)
    down = _ceil_div(rows, schedule.m * schedule.cluster_m)
    across = _ceil_div(cols, schedule.n * schedule.cluster_n)
    tiles, steps = work.batches * down * across, work.steps
    room = _clusters_at_once(schedule.cluster, card)

    # A ragged last wave goes to as many workers as there are steps for.
    last = np.maximum(tiles % room, 1)
    sharers = np.minimum(room, tiles % room * steps // LEAST_SHARE)
    sharers -= np.where(schedule.last_wave == EQUAL_PARTS, sharers % last, 0)
    streams = (schedule.last_wave != WHOLE) & (sharers > last) & (steps <= MOST_STEPS)
    divided = schedule.parts > 1
    shared = np.where(divided, tiles, last * streams)
    sharers = np.where(divided, tiles * schedule.parts, np.where(streams, sharers, 1))
    workers = np.where(divided, sharers, np.minimum(np.maximum(tiles, sharers), room))
    counts: tuple[Numbers, ...] = steps, tiles - shared, shared, sharers, workers
    return Plan(schedule, down, across, Sharing(*counts))


def _limits(plan: Plan, work: TilingProblem, card: Card) -> tuple[Numbers, ...]:
    """The microseconds that the main loop needs for each of five things."""
    schedule, (steps, whole, shared, sharers, workers) = plan.schedule, plan.sharing
    (rows, cols), area = _sides(schedule, work), schedule.m * schedule.n
    k_bytes, sms = float(work.batches * work.k_bytes), card.multiprocessors
    multicast = schedule.worker_blocks > 1

    busiest = _ceil_div(whole, workers) * steps + _ceil_div(shared * steps, sharers)  # in steps
    tensor_cores = busiest * area / 55_500

    # The kernel's kRoom, less its outputs, in rows of 128 bytes.
    warps = np.where(schedule.m == TWO_STRIPS, 8, schedule.m // 16)
    outputs = np.where(plan.one_piece, 0, 32 * warps)
    stages = ((228 // schedule.blocks_per_sm - 2) * 8 - outputs) // (schedule.m + schedule.n)
    latency = busiest * (0.069 + np.where(multicast, 0.757, 0.66) / (stages - 1))

    # DRAM is at its fastest if every SM asks for data, with a long ring, and each byte only once.
    from_dram = k_bytes * (work.m + work.n) + work.batches * 2 * work.m * work.n
    readers: Numbers = np.where(rows > cols, plan.tiles_n, plan.tiles_m)  # of the larger operand
    idle = np.maximum(1 - workers * schedule.worker_blocks / sms, 0)
    slowness = 1 + 0.2 * idle + 0.062 * (schedule.blocks_per_sm > 1) + np.where(multicast, 0, 0.015)
    dram = from_dram * slowness * np.where(readers > 1, 1.25, 1) / (0.963e-6 * card.bandwidth)

    # The more clusters read a tile at the same time, the less each of them costs L2. A multicast
    # gains less from that, and so does a product whose every tile is in pieces.
    growth = 0.73 + 0.035 * np.log2(np.where(whole, 1, np.minimum(plan.pieces, 8)))
    for_m = rows * plan.tiles_n ** (growth + 0.13 * (schedule.cluster_n > 1))
    for_n = cols * plan.tiles_m ** (growth + 0.13 * (schedule.cluster_m > 1))
    out_of_step = plan.streams & (sharers % np.maximum(shared, 1) > 0)
    l2 = k_bytes * (for_m + for_n) * (1 + 0.16 * out_of_step) * (2 - work.whole_lines) / 53_700

    # Energy. Each wgmma also reads its A again and works beyond the edges, and TMA fills the rings.
    down, across = plan.tiles_m * schedule.cluster_m, plan.tiles_n * schedule.cluster_n
    products = work.m * work.n * (0.54 + 12.6 / schedule.n) + 0.46 * down * across * area
    power = k_bytes * (products + 9.8 * (rows * across + cols * down)) / 8.15e6
    return tensor_cores, latency, dram, l2 / sms, power / sms


def microseconds(plan: Plan, work: TilingProblem, card: Card) -> Numbers:
    """An estimate: the slowest of the limits, and then what nothing hides."""
    schedule, (_, whole, shared, _, workers) = plan.schedule, plan.sharing
    (_, cols), area = _sides(schedule, work), schedule.m * schedule.n
    # Limits that are close hinder each other.
    main_loop = sum(limit**6 for limit in _limits(plan, work, card)) ** (1 / 6)

    # A kernel starts sooner if it can set up beside the one before it.
    half_empty = 2 * workers * schedule.worker_blocks <= card.multiprocessors
    start = np.where(schedule.blocks_per_sm > 1, 1.02, np.where(half_empty, 1.35, 2.2))
    start += 0.3 * (schedule.worker_blocks > 1)
    epilogues = area * (36e-6 + 45e-6 * (_ceil_div(whole + shared, workers) - 1))
    in_cluster = 0.38 + 0.06 * schedule.parts + 128e-6 * schedule.m * np.minimum(schedule.n, cols)
    in_memory = 86e-6 * area + plan.pieces * np.maximum(45e-6 * area, 0.4)
    adding = in_cluster * (schedule.parts > 1) + in_memory * plan.streams
    return start + main_loop + epilogues + adding


def _is_sensible(plan: Plan, work: TilingProblem, card: Card) -> Numbers:
    """Whether it is within the range that the formula was fitted on, and that the kernel allows."""
    schedule, (steps, whole, shared, _, _) = plan.schedule, plan.sharing
    rows, cols = _sides(schedule, work)
    one_wave = whole + shared <= _clusters_at_once(schedule.cluster, card)
    can_divide = one_wave & (steps >= 3 * schedule.parts) & (steps <= MOST_STEPS)
    allowed = ((schedule.parts == 1) | can_divide) & ((schedule.blocks_per_sm == 1) | one_wave)
    # No block of a cluster is to be wholly outside the matrix in every tile.
    last_row = schedule.m * (schedule.cluster_m - 1)
    last_col = schedule.n * (schedule.cluster_n - 1)
    return allowed & (last_row < rows) & (last_col < cols)


def costs(work: TilingProblem, operands: Operands, card: Card) -> Numbers:
    """The microseconds of each of `schedules`, which are infinite for those that are no choice."""
    every = _planned(_all_schedules(operands), work, card)
    return np.where(_is_sensible(every, work, card), microseconds(every, work, card), np.inf)


def planned(schedule: Schedule, work: TilingProblem, card: Card) -> Plan:
    """For one schedule, in Python's own integers."""
    _, down, across, sharing = _planned(schedule, work, card)
    return Plan(schedule, int(down), int(across), Sharing(*map(int, sharing)))


@functools.lru_cache(maxsize=1024)
def best(work: TilingProblem, operands: Operands, card: Card) -> Plan:
    """The one expected to be fastest."""
    index = costs(work, operands, card).argmin()
    return planned(
        Schedule(*(int(column[index]) for column in _all_schedules(operands))), work, card
    )
