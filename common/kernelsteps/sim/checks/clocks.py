"""Who is certain to have seen what: vector clocks, one for each warp.

Time advances with each access to shared memory. `seen[row, warp, agent]` is the time up to which
that agent's accesses are ordered before whatever the warp does next. The first agents are the warps
themselves. The rest are asynchronous: an mbarrier's copies, a warpgroup's products.
"""

from collections.abc import Hashable

import numpy as np

from kernelsteps.sim.arrays import Array
from kernelsteps.sim.exec.lanes import WARP


class Clocks:
    """A clock that is handed on, as through a barrier, is an array of (rows, agents)."""

    def __init__(self, rows: int, width: int) -> None:
        self.now = 0
        self.warps = width // WARP
        self.seen = np.zeros((rows, self.warps, self.warps), np.int32)
        self.warp_synced = np.zeros((rows, width), np.int32)  # each thread's last __syncwarp
        self.floor = 0  # everybody has seen all that threads did until then
        self.proxy_fenced = 0  # the last fence between threads and the asynchronous units
        self.published = self.nothing()  # by fences, for whoever reads a flag later
        self._agents: dict[Hashable, int] = {}

    def nothing(self) -> Array:
        """A clock that has seen nothing."""
        return np.zeros((len(self.seen), self.seen.shape[2]), np.int32)

    def agent(self, key: Hashable) -> int:
        """An asynchronous agent's number."""
        if key not in self._agents:
            self._agents[key] = self.seen.shape[2]
            self.seen = np.pad(self.seen, ((0, 0), (0, 0), (0, 1)))
        return self._agents[key]

    def widened(self, clock: Array) -> Array:
        """With a place for the agents that have appeared since it was made."""
        missing = self.seen.shape[2] - clock.shape[1]
        return np.pad(clock, ((0, 0), (0, missing))) if missing else clock

    def release(self, warps: Array, into: Array) -> Array:
        """`into`, and with it all that these warps have done or seen."""
        clock = np.where(warps[..., None], self.seen, 0).max(1)
        np.putmask(clock[:, : self.warps], warps, self.now)
        return np.maximum(clock, self.widened(into))

    def acquire(self, warps: Array, clock: Array) -> None:
        """These warps have now seen all that the clock has."""
        np.maximum(self.seen, self.widened(clock)[:, None], out=self.seen, where=warps[..., None])
        self.floor = int(self.seen[:, :, : self.warps].min())

    def learn(self, warps: Array, agent: int, time: int) -> None:
        """These warps have waited for what the agent began at that time."""
        column = self.seen[:, :, agent]
        np.maximum(column, time, out=column, where=warps)
