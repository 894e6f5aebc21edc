"""A launch's time: replay its busiest SM, extend that over the waves, and add the launch."""

import heapq
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kernelsteps.sim.arrays import Array
from kernelsteps.sim.exec.lanes import WARP, coordinates
from kernelsteps.sim.timing import excerpt, traffic
from kernelsteps.sim.timing.machine_code import MachineBlock
from kernelsteps.sim.timing.memory_costs import MemoryCosts
from kernelsteps.sim.timing.sampling import Sample
from kernelsteps.sim.timing.sm import SCHEDULERS, Replay, Span, Stream, Unit
from kernelsteps.sim.timing.speeds import Speeds
from kernelsteps.sim.timing.streams import Builder

_BUDGET = 200_000  # operations in a replay, which take Python about a second
_LEAST_WAVES, _MOST_WAVES = 2, 6  # that are replayed of a grid that has more


@dataclass(frozen=True)
class Placement:
    """How a launch's blocks lie on the card."""

    multiprocessors: int
    resident: int  # the blocks that one of them has room for
    shared_bytes: int  # of a block
    local_bytes: int  # of a thread


@dataclass(frozen=True, eq=False)
class Prediction:
    """All in cycles."""

    cycles: float
    launch: float  # of those, what an empty kernel takes too
    busy: dict[Unit, float]  # each unit of the busiest SM
    atomics: float  # that the busiest address needs
    spans: list[Span]
    warps: int  # of a block


def _costs(sample: Sample) -> tuple[Array, Array]:
    """About how many operations each visit makes in the block that is followed, and its code."""
    sizes = {
        block: sum(1 if step.kind in ("memory", "barrier", "warp") else 0.1 for step in steps)
        for block, steps in sample.steps.items()
    }
    threads, visits = sample.geometry.padded, sample.journal.visits
    warps = {
        lanes: lanes.mask[0, :threads].reshape(-1, WARP).any(1).sum()
        for lanes in {lanes for _, lanes in visits}
    }
    costs = np.array([(sizes[block] + 0.5) * warps[lanes] for block, lanes in visits])
    return costs, np.array([block.number for block, _ in visits])


def _busy(streams: Sequence[Stream]) -> dict[Unit, float]:
    """For one block."""
    cycles = [0.0] * len(Unit)
    for operations, weights in streams:
        for operation, weight in zip(operations, weights, strict=True):
            for unit, own in (*operation.uses, *operation.queued):
                cycles[unit] += own * weight
    return {unit: cycles[unit] / (SCHEDULERS if unit < Unit.L1 else 1) for unit in Unit}


def _every_work(sample: Sample) -> Array:
    """That of each cluster, from the axis along which the sampled ones' changes most smoothly."""
    sizes = sample.geometry.clusters
    every = np.arange(math.prod(sizes))

    def roughness(places: Array) -> float:
        order = np.lexsort((sample.clusters, places[sample.clusters]))
        return float(np.abs(np.diff(sample.work[order])).sum())

    places = min((every, *coordinates(every, sizes)), key=roughness)
    order = places[sample.clusters].argsort()
    return np.interp(places, places[sample.clusters][order], sample.work[order])


def _unevenness(sample: Sample, wave: int) -> float:
    """The grid's time, as a multiple of what it would be if all were like the followed block."""
    if np.ptp(sample.work) < 0.02 * sample.work[0]:
        return 1
    work, slots = _every_work(sample) / sample.work[0], max(wave // sample.geometry.ranks, 1)
    waves = math.ceil(len(work) / slots)
    if waves > 64:
        return float(work.mean())
    ends = [0.0] * slots
    for one in work.tolist():  # each block goes to the first place that is free
        heapq.heapreplace(ends, ends[0] + one)
    return max(ends) / waves


def predict(
    sample: Sample, code: Sequence[MachineBlock], placement: Placement, speeds: Speeds
) -> Prediction:
    """With nothing in the caches, and right behind another launch."""
    geometry = sample.geometry
    total, warps = math.prod(geometry.grid), geometry.padded // WARP
    blocks = math.ceil(total / placement.multiprocessors)  # of the busiest SM
    resident = min(placement.resident, blocks)
    wave = min(total, resident * placement.multiprocessors)

    costs, places = _costs(sample)
    waves = int(np.clip(_BUDGET // (costs.sum() * resident), _LEAST_WAVES, _MOST_WAVES))
    replayed = min(blocks, waves * resident + blocks % resident)
    weights = excerpt.weights(costs, places, _BUDGET / replayed)

    l1_bytes = max(speeds.l1_bytes - resident * placement.shared_bytes, speeds.l1_bytes / 16)
    crowd = traffic.Crowd(total, resident, wave, l1_bytes)
    requests = traffic.analysed(sample, weights, crowd, speeds)
    local_misses = max(0, 1 - l1_bytes / max(placement.local_bytes * geometry.padded * resident, 1))
    memory = MemoryCosts(sample.journal, requests, speeds, total / blocks, local_misses)
    streams = Builder(sample, code, weights, speeds, memory).streams()

    start = speeds.block_start + warps * speeds.warp_start
    replay = Replay(streams, replayed, resident, start, speeds.block_turnaround)
    cycles = replay.cycles
    if replayed < blocks:  # the others take as long as those in the middle of the replay did
        each = len(replay.spans) * resident // replayed
        first, last = replay.spans[each // 2], replay.spans[each * waves - each // 2 - 1]
        cycles += (last.clock - first.clock) / (waves - 1) * (blocks - replayed) / resident

    busy = {unit: own * blocks for unit, own in _busy(streams).items()}
    uneven = _unevenness(sample, wave)
    cycles = max(max(cycles, *busy.values()) * uneven, requests.atomic_cycles)
    dependent = sample.dependent and speeds.dependent_launch
    launch = dependent or speeds.launch
    return Prediction(cycles + launch, launch, busy, requests.atomic_cycles, replay.spans, warps)
