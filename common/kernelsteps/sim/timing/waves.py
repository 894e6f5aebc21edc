"""What it does to a launch's time that its blocks differ in their work."""

import heapq
import math
from dataclasses import replace

import numpy as np

from kernelsteps.sim.arrays import Array
from kernelsteps.sim.exec.lanes import coordinates
from kernelsteps.sim.timing.placement import Placement
from kernelsteps.sim.timing.sampling import FAR_LONGER, Sample

_MOST_CLUSTERS = 50_000  # that are dealt out one by one. Of more, the last wave's tail is lost


def work_by_cluster(sample: Sample) -> Array:
    """In the order of their start, as a multiple of the followed one's. A huge grid is thinned.

    It is filled in along the axis on which the sampled ones' work changes most smoothly.
    """
    sizes = sample.geometry.clusters
    total = math.prod(sizes)
    every = np.linspace(0, total - 1, min(total, _MOST_CLUSTERS)).round().astype(np.int64)

    def axes(clusters: Array) -> tuple[Array, ...]:
        return clusters, *coordinates(clusters, sizes)

    def roughness(pair: tuple[Array, Array]) -> float:
        return float(np.abs(np.diff(sample.work[np.lexsort((sample.clusters, pair[0]))])).sum())

    known, wanted = min(zip(axes(sample.clusters), axes(every), strict=True), key=roughness)
    order = known.argsort()
    work: Array = np.interp(wanted, known[order], sample.work[order]) / sample.work[0]
    return work


def evened_out(sample: Sample, placement: Placement) -> tuple[Placement, float]:
    """A grid of blocks that are all like the followed one, and by what to multiply its time."""
    if np.ptp(sample.work) < 0.02 * sample.work[0]:
        return placement, 1
    work, ranks = work_by_cluster(sample), sample.geometry.ranks
    mean, work = float(work.mean()), work.clip(max=FAR_LONGER)
    like_it = math.ceil(mean * placement.grid_blocks)
    if like_it < placement.wave / 2:  # a few long ones have their SMs to themselves
        return replace(placement, grid_blocks=like_it), float(work.max())
    if len(work) * ranks < placement.grid_blocks:
        return placement, mean
    ends = [0.0] * max(placement.wave // ranks, 1)
    for one in work.tolist():  # each goes to the first place that is free
        heapq.heapreplace(ends, ends[0] + one)
    return placement, max(mean, max(ends) / math.ceil(len(work) / len(ends)))
