"""Cut a long block's journal down to a few stretches, each of which stands for many like it."""

import numpy as np

from kernelsteps.sim.arrays import Array

_STRETCHES = 4  # in the middle, between the start and the end
_SETTLING = 0.25  # the share of a stretch that counts only once, since a cut disturbs what follows


def weights(costs: Array, places: Array, budget: float) -> Array:
    """For how many visits each one stands, or 0 if it is left out.

    `costs` is what each would take to replay, and `places` numbers the code that each visits. A cut
    ends at the code where it began, so that a warp goes on as if it had only skipped some turns of
    a loop.
    """
    ends = np.cumsum(costs)
    result = np.ones(len(costs))
    if not len(costs) or ends[-1] <= 1.25 * budget:
        return result
    kept = budget / (_STRETCHES + 1)
    left_out = (ends[-1] - budget) / _STRETCHES
    resumed = 0
    for number in range(_STRETCHES):
        cut = kept * (number + 1.25) + left_out * number
        first, last = np.searchsorted(ends, (cut, cut + left_out))
        again = first + np.flatnonzero(places[first : last + 1] == places[first])[-1]
        settled = ends[resumed] + kept * (_SETTLING + 0.25 * (number == 0))
        start = min(int(np.searchsorted(ends, settled)), first - 1)
        result[start:first] += costs[first:again].sum() / max(costs[start:first].sum(), 1)
        result[first:again], resumed = 0, again
    return result
