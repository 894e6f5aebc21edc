"""A block's sixteen barriers, and the cluster's. A thread that has exited counts as arrived."""

from typing import TYPE_CHECKING

import numpy as np

from kernelsteps.sim.arrays import Array
from kernelsteps.sim.checks.clocks import RELAXED
from kernelsteps.sim.exec.lanes import WARP, by_warp, to_lanes
from kernelsteps.sim.timing.journal import Meeting, SignalKind

if TYPE_CHECKING:
    from kernelsteps.sim.exec.batch import Batch

CLUSTER = -1  # in place of a barrier's number


class _Barrier:
    """One barrier, of one block or of the whole cluster, in every row. Warps arrive as wholes."""

    def __init__(self, batch: "Batch", scope: Array) -> None:
        shape = batch.rows, batch.width
        self.batch, self.scope = batch, scope  # which warps belong to it
        self.here = np.zeros(shape, bool)  # threads that wait for the rest of their warp
        self.arrivals = np.zeros((batch.rows, len(scope)), np.int32)
        self.relaxed = np.zeros_like(self.arrivals, bool)  # warps that come and release nothing
        self.expected = np.zeros((batch.rows, 1), np.int32)  # warps, or 0 for all
        self.rounds = 0  # that have ended in the first row
        self.clock = batch.clocks.nothing()
        self.ended = batch.clocks.nothing()  # the clock of the last round that ended
        self.cast, self.votes = np.zeros((2, 2, batch.rows, 1), np.int64)  # this round's, the last

    def settle(self) -> None:
        batch = self.batch
        here, alive = by_warp(self.here, batch.width), by_warp(batch.alive, batch.width)
        whole = np.asarray(here.any(2) & (here | ~alive).all(2))
        gone = self.scope & ~alive.any(2)
        if whole.any():
            self.arrivals += whole
            self.here &= ~to_lanes(whole)
            self.clock = batch.clocks.release(whole & ~self.relaxed | gone, self.clock)
            self.relaxed &= ~whole
        while self.arrivals.any():
            everybody = ((self.arrivals > 0) | gone | ~self.scope).all(1, keepdims=True)
            total = self.arrivals.cumsum(1)
            done = np.where(self.expected > 0, total[:, -1:] >= self.expected, everybody)
            done &= total[:, -1:] > 0
            if not done.any():
                return
            self.rounds += int(done[0, 0])
            room = np.where(self.expected > 0, self.expected - total + self.arrivals, 1)
            self.arrivals -= done * np.clip(room, 0, self.arrivals)
            clock = batch.clocks.release(done & gone, self.clock)
            self.ended = np.where(done, clock, batch.clocks.widened(self.ended))
            self.clock = np.where(self.arrivals.any(1, keepdims=True), clock, 0)
            self.votes, self.cast = np.where(done, self.cast, self.votes), self.cast * ~done
            batch.events, batch.meetings = batch.events + 1, batch.meetings + 1


class Barriers:
    """Arriving and waiting are separate steps."""

    def __init__(self, batch: "Batch") -> None:
        self._batch = batch
        self._barriers: dict[tuple[int, int], _Barrier] = {}  # by number and block

    def _of(self, number: int) -> list[_Barrier]:
        geometry = self._batch.geometry
        block = np.arange(geometry.width // WARP) // (geometry.padded // WARP)
        ranks = range(1 if number == CLUSTER else geometry.ranks)
        for rank in ranks:
            if (number, rank) not in self._barriers:
                scope = (block == rank) | (number == CLUSTER)
                self._barriers[number, rank] = _Barrier(self._batch, scope)
        return [self._barriers[number, rank] for rank in ranks]

    def arrive(self, number: int, threads: int, opinions: Array | None = None) -> None:
        """The active threads arrive at a barrier for that many, or with 0 for all."""
        if journal := self._batch.journal:
            kind: SignalKind = "cluster" if number == CLUSTER else "barrier"
            journal.signal(self._batch, kind, Meeting(kind, number, self._of(number)[0].rounds))
        for barrier in self._of(number):
            mine = self._batch.lanes.mask & barrier.scope.repeat(WARP)
            barrier.here |= mine
            if opinions is not None:
                sides = np.stack([mine & opinions, mine & ~opinions])
                barrier.cast += sides.sum(2, keepdims=True)
            np.copyto(barrier.expected, threads // WARP, where=mine.any(1, keepdims=True))
            barrier.settle()

    def arrive_relaxed(self) -> None:
        """At the cluster's barrier. The others will see only what fences have published."""
        clocks, warps = self._batch.clocks, self._batch.warps_of(self._batch.lanes)
        clocks.now += 1
        clocks.relaxed_at[warps] = clocks.now
        self._of(CLUSTER)[0].relaxed |= warps
        self.arrive(CLUSTER, 0)

    def passed(self, number: int) -> Array:
        """The threads whose last arrival has been answered."""
        held = [one.here | to_lanes(one.arrivals > 0) for one in self._of(number)]
        return ~np.logical_or.reduce(held)

    def votes(self, number: int) -> Array:
        """For each thread, how many of its block were for and against in the last round."""
        by_block = np.concatenate([one.votes for one in self._of(number)], axis=2)
        return by_block[:, :, self._batch.geometry.rank[0]]

    def leave(self, number: int) -> None:
        """The active threads now see what the others did before arriving."""
        clocks, warps = self._batch.clocks, self._batch.warps_of(self._batch.lanes)
        for barrier in self._of(number):
            clocks.acquire(warps & barrier.scope, barrier.ended)
        if number == CLUSTER and clocks.relaxed_at.any():
            clocks.acquire(warps, clocks.published)
            clocks.learn(warps, clocks.agent(RELAXED), 1)

    def recount(self) -> None:
        """Some threads have exited."""
        for barrier in self._barriers.values():
            barrier.settle()
