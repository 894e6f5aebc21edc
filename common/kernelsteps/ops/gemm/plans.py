"""For gemm_any_shape: every way to lay a product out on the card, and the fastest by a formula.

The formula's constants were fitted to some 10,000 timings of 328 random shapes, on an H200.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from kernelsteps.ops.gemm.stream_k import LEAST_SHARE, MOST_STEPS, Sharing
from kernelsteps.ops.gemm.tilings import TilingProblem
from kernelsteps.runtime.cards import Card

Numbers = Any  # one for a schedule, or an array with one for each of many schedules

# The compiled variants: a tile's rows and columns, and how many blocks fit an SM.
TILES = (
    *((64, n, 2) for n in (32, 48, 64)),
    *((64, n, 1) for n in range(80, 257, 16)),
    *((128, n, 1) for n in range(64, 257, 16)),
    *((192, n, 1) for n in range(80, 193, 16)),
)
MOST_BLOCKS = 8  # of a cluster
WHOLE, EQUAL_PARTS, EVENLY = range(3)  # what becomes of the last wave's tiles

# The SMs that clusters of each size can fill, on the cards that have 132. A cluster's SMs must be
# in one group, and the groups' sizes leave some over.
_ROOM_OF_132 = (0, 132, 132, 117, 120, 110, 102, 105, 120)
_GROUPS = 8  # at most, on any Hopper card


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
    def cluster(self) -> Numbers:
        """Its blocks."""
        return self.cluster_m * self.cluster_n * self.parts


class Plan(NamedTuple):
    """A schedule, applied to one shape on one card."""

    schedule: Schedule
    tiles_m: Numbers  # how many workers' tiles cover a matrix
    tiles_n: Numbers
    sharing: Sharing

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
    transposable: bool = True  # whether C has 16 bits, and no matrix is to be added to it


def schedules(operands: Operands) -> Iterator[Schedule]:
    """All that the kernel can run."""
    for (m, n, blocks), swapped in itertools.product(TILES, (False, True)):
        tile = Schedule(m, n, blocks, swapped)
        if not _suits(tile, operands):
            continue
        if swapped:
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
        return bool(tile.swapped or tile.n >= 64)  # an outbox is that wide
    has_better = m_along_k and (tile.swapped or operands.transposable)  # it would only add variants
    return tile.n % 64 == 0 and not has_better


@functools.cache
def _all_schedules(operands: Operands) -> Schedule:
    """As one Schedule of arrays, so that all are priced at once."""
    return Schedule(*np.array(list(schedules(operands)), np.int64).T.copy())


def _ceil_div(a: Numbers, b: Numbers) -> Numbers:
    return -(-a // b)


def _clusters_at_once(size: Numbers, card: Card) -> Numbers:
    if card.multiprocessors == _ROOM_OF_132[1]:
        return np.take(_ROOM_OF_132, size) // size
    left_over = _GROUPS * (size - 2 + size % 2)  # at worst, since a group's SMs come in pairs
    return np.maximum((card.multiprocessors - left_over) // size, 1)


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


def microseconds(plan: Plan, work: TilingProblem, card: Card) -> Numbers:
    """An estimate: the slowest of five limits, and then what nothing hides."""
    schedule, (steps, whole, shared, sharers, workers) = plan.schedule, plan.sharing
    (rows, cols), area = _sides(schedule, work), schedule.m * schedule.n
    worker_blocks = schedule.cluster_m * schedule.cluster_n
    blocks = workers * worker_blocks
    busiest = _ceil_div(whole, workers) * steps + _ceil_div(shared * steps, sharers)
    # The kernel's kRoom, less its outputs, in rows of 128 bytes.
    outputs = np.where(plan.one_piece, 0, 2 * schedule.m)
    stages = ((228 // schedule.blocks_per_sm - 2) * 8 - outputs) // (schedule.m + schedule.n)
    streams = (shared > 0) & (schedule.parts == 1)
    out_of_step = streams & (sharers % np.maximum(shared, 1) > 0)  # then L2 serves fewer at once
    readers: Numbers = np.where(rows > cols, plan.tiles_n, plan.tiles_m)  # of the larger operand

    # The more clusters read a tile at the same time, the less each of them costs L2.
    from_l2 = work.batches * work.k_bytes * (rows * plan.tiles_n**0.75 + cols * plan.tiles_m**0.75)
    from_dram = work.batches * (work.k_bytes * (work.m + work.n) + 2 * work.m * work.n)
    flops = work.batches * work.m * work.n * work.k_bytes
    limits = (
        busiest * area / 56_500,  # the busiest block's tensor cores
        busiest * (0.055 + 0.815 / (stages - 1)),  # the latency of its loads
        from_dram / (0.955e-6 * card.bandwidth) * np.where(readers > 1, 1.3, 1),
        from_l2 / 57_000 / card.multiprocessors * (1 + 0.22 * out_of_step) * (2 - work.whole_lines),
        flops / 7.36e6 / card.multiprocessors,  # the card's power
    )
    main_loop = sum(limit**5 for limit in limits) ** 0.2  # limits that are close hinder each other

    # A kernel starts sooner if it can set up beside the one before it.
    half_empty = 2 * blocks <= card.multiprocessors
    start = np.where(schedule.blocks_per_sm > 1, 1.2, np.where(half_empty, 1.8, 2.6))
    epilogues = area * (25e-6 + 46e-6 * (_ceil_div(whole + shared, workers) - 1))
    in_cluster = 0.77 + 116e-6 * schedule.m * np.minimum(schedule.n, cols)
    pieces = _ceil_div(sharers, np.maximum(shared, 1))
    in_memory = 0.49 + 54e-6 * area + pieces * np.maximum(43e-6 * area, 0.4)
    adding = in_cluster * (schedule.parts > 1) + in_memory * streams
    return start + 0.47 * (worker_blocks > 1) + main_loop + epilogues + adding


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
