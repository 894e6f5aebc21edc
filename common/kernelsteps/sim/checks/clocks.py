"""Who is certain to have seen what: vector clocks, one for each warp.

Time advances with each access to memory. `seen[row, warp, agent]` is the time up to which that
agent's accesses are ordered before whatever the warp does next. The first agents are the warps
themselves. The rest are asynchronous, as an mbarrier's copies and a warpgroup's products are, or
they are lanes that have arrived at an mbarrier, or executed a fence, without their warp.
"""

from collections.abc import Hashable

import numpy as np

from kernelsteps.sim.arrays import Array
from kernelsteps.sim.exec.lanes import WARP, Lanes

RELAXED = "a relaxed barrier"  # an agent, of which a warp has seen 1 once it has passed one
_FEW_LANES = 8
_MOST_MEETINGS = 32  # that are only noted


class Clocks:
    """A clock that is handed on, as through a barrier, is an array of (rows, agents)."""

    def __init__(self, rows: int, width: int) -> None:
        self.now = 0
        self.warps = width // WARP
        self.seen = np.zeros((rows, self.warps, self.warps), np.int32)
        self.warp_synced = np.zeros((rows, width), np.int32)  # each thread's last __syncwarp
        self.floor = 0  # everybody has seen all that threads did until then
        self.proxy_fenced = self.nothing()  # what fences have shown to the asynchronous units
        self.published = self.nothing()  # by fences, for whoever reads a flag later
        self.published_widely = self.nothing()  # by those whose scope is the whole GPU
        self.lane_agents = np.arange(width) // WARP  # each thread's own agent, or else its warp's
        self.relaxed_at = np.zeros((rows, self.warps), np.int32)  # each warp's last such arrival
        self._agents: dict[Hashable, int] = {}
        self._met = np.zeros((rows, self.warps), np.int32)
        self._meetings: dict[Lanes, int] = {}

    def nothing(self) -> Array:
        """A clock that has seen nothing."""
        return np.zeros((len(self.seen), self.seen.shape[2]), np.int32)

    def agent(self, key: Hashable) -> int:
        """An asynchronous agent's number."""
        if key not in self._agents:
            self._agents[key] = self.seen.shape[2]
            self.seen = np.pad(self.seen, ((0, 0), (0, 0), (0, 1)))
        return self._agents[key]

    def known_of(self, key: Hashable) -> Array:
        """What each warp has seen of this agent, as (rows, warps)."""
        agent = self.agent(key)
        return self.seen[:, :, agent]

    def widened(self, clock: Array) -> Array:
        """With a place for the agents that have appeared since it was made."""
        missing = self.seen.shape[2] - clock.shape[1]
        return np.pad(clock, ((0, 0), (0, missing))) if missing else clock

    def by_thread(self, clock: Array) -> Array:
        """The time that this clock has of each thread, as (rows, threads)."""
        clock = self.widened(clock)
        return np.maximum(clock[:, self.lane_agents], clock[:, : self.warps].repeat(WARP, 1))

    def by_any_lane(self, clock: Array) -> Array:
        """For each warp, the latest time that this clock has of it or of one of its lanes."""
        lanes = clock[..., self.lane_agents].reshape(*clock.shape[:-1], -1, WARP).max(-1)
        return np.maximum(lanes, clock[..., : self.warps])

    def meet(self, lanes: Lanes) -> None:
        """These threads' warps do something together, as in a shuffle or at a barrier."""
        self._meetings[lanes] = self.now
        if len(self._meetings) > _MOST_MEETINGS:
            self.last_meetings()

    def last_meetings(self) -> Array:
        """Each warp's, as (rows, warps)."""
        for lanes, time in self._meetings.items():
            warps = lanes.mask.reshape(len(lanes.mask), -1, WARP).any(2)
            np.maximum(self._met, time, out=self._met, where=warps)
        self._meetings.clear()
        return self._met

    def release(self, warps: Array, into: Array) -> Array:
        """`into`, and with it all that these warps have done or seen."""
        clock = np.where(warps[..., None], self.seen, 0).max(1)
        np.putmask(clock[:, : self.warps], warps, self.now)
        return np.maximum(clock, self.widened(into))

    def release_lanes(self, lanes: Lanes, into: Array) -> Array:
        """The same, but a few lanes speak for the rest of their warp only up to their meeting."""
        mask = np.broadcast_to(lanes.mask, self.warp_synced.shape)
        counts = mask.reshape(len(mask), -1, WARP).sum(2)
        alone = (counts > 0) & (counts <= _FEW_LANES) & (self.last_meetings() < self.now)
        if not alone.any():
            return self.release(counts > 0, into)
        rows, threads = (mask & alone.repeat(WARP, 1)).nonzero()
        for thread in set(threads.tolist()):
            self.lane_agents[thread] = self.agent(("lane", thread))
        clock = np.where((counts > 0)[..., None], self.seen, 0).max(1)
        own = clock[:, : self.warps]
        np.maximum(own, np.where(alone, self._met, self.now), out=own, where=counts > 0)
        clock[rows, self.lane_agents[threads]] = self.now
        return np.maximum(clock, self.widened(into))

    def acquire(self, warps: Array, clock: Array) -> None:
        """These warps have now seen all that the clock has."""
        np.maximum(self.seen, self.widened(clock)[:, None], out=self.seen, where=warps[..., None])
        self.floor = int(self.seen[:, :, : self.warps].min())

    def learn(self, warps: Array, agent: int, time: int) -> None:
        """These warps have waited for what the agent began at that time."""
        column = self.seen[:, :, agent]
        np.maximum(column, time, out=column, where=warps)

    def known_to_have_run(self) -> Array:
        """As (rows, warps, warps). A relaxed cluster barrier tells that much, but shows no data."""
        if not self.relaxed_at.any():
            return self.by_any_lane(self.seen)
        passed = self.known_of(RELAXED)[..., None] * self.relaxed_at[:, None]
        return np.maximum(self.by_any_lane(self.seen), passed)

    def have_seen(self, rows: Array, warps: Array, who: Array, time: Array) -> Array:
        """Whether each of these warps has seen what the thread `who` did at that time."""
        of_warp = self.seen[rows, warps, who // WARP]
        seen: Array = np.maximum(of_warp, self.seen[rows, warps, self.lane_agents[who]]) >= time
        return seen
