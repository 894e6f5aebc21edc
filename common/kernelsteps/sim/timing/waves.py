"""What it does to a launch's time that its blocks differ in their work."""

import heapq
import math

import numpy as np

from kernelsteps.sim.arrays import Array
from kernelsteps.sim.exec.lanes import coordinates
from kernelsteps.sim.timing.sampling import Sample

_MANY_WAVES = 64  # from which the last one's tail does not matter


def _every_work(sample: Sample) -> Array:
    """That of each cluster, from the axis along which the sampled ones' changes most smoothly."""
    sizes = sample.geometry.clusters
    every = np.arange(math.prod(sizes))

    def roughness(places: Array) -> float:
        order = np.lexsort((sample.clusters, places[sample.clusters]))
        return float(np.abs(np.diff(sample.work[order])).sum())

    places = min((every, *coordinates(every, sizes)), key=roughness)
    order = places[sample.clusters].argsort()
    work: Array = np.interp(places, places[sample.clusters][order], sample.work[order])
    return work


def unevenness(sample: Sample, wave: int) -> float:
    """The grid's time, as a multiple of what it would be if all were like the followed block."""
    if np.ptp(sample.work) < 0.02 * sample.work[0]:
        return 1
    work, slots = _every_work(sample) / sample.work[0], max(wave // sample.geometry.ranks, 1)
    waves = math.ceil(len(work) / slots)
    if waves > _MANY_WAVES:
        return float(work.mean())
    ends = [0.0] * slots
    for one in work.tolist():  # each block goes to the first place that is free
        heapq.heapreplace(ends, ends[0] + one)
    return max(ends) / waves
