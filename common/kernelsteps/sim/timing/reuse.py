"""Which uses of a cache's entries find them still there."""

import math

import numpy as np

from kernelsteps.sim.arrays import Array


def previous(keys: Array) -> Array:
    """For each element, the place of the last one before it that is the same, or -1."""
    order = keys.argsort(kind="stable")
    result = np.full(len(keys), -1)
    again = keys[order[1:]] == keys[order[:-1]]
    result[order[1:][again]] = order[:-1][again]
    return result


def _lifetime(keys: Array, room: float) -> float:
    """For how many uses an idle entry stays in a cache with room for so many of these keys.

    Each use keeps an entry until its next use, or for that lifetime. The lifetime is that at which
    the cache is just full on average (Che's approximation for least-recently-used caches).
    """
    before = previous(keys)
    if np.count_nonzero(before < 0) <= room:
        return math.inf
    gaps = np.where(before < 0, np.inf, np.arange(len(keys)) - before)
    low, high = 0.0, float(len(keys))
    while high - low > 1:
        middle = (low + high) / 2
        low, high = (middle, high) if np.minimum(gaps, middle).mean() < room else (low, middle)
    return high


def misses(keys: Array, entries: Array, room: float) -> tuple[Array, Array]:
    """Which uses of `keys` miss in a cache of `entries`, and each one's previous use."""
    before = previous(keys)
    return (before < 0) | (np.arange(len(keys)) - before > _lifetime(entries, room)), before
