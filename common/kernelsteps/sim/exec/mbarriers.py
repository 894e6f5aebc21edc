"""mbarriers, and the bulk copies that report to them. Their state is kept beside shared memory."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from kernelsteps.sim.arrays import Array
from kernelsteps.sim.exec.lanes import WARP
from kernelsteps.sim.exec.step import Step
from kernelsteps.sim.faults import quoted
from kernelsteps.sim.timing.journal import Meeting

if TYPE_CHECKING:
    from kernelsteps.sim.exec.batch import Batch

_INIT_CURE = (
    "One thread initializes an mbarrier, and a barrier for all follows before its first use."
)


class Mbarrier:
    """The barrier at one offset, in every row. Each count is a column."""

    def __init__(self, batch: "Batch", offset: int) -> None:
        self._batch, self.offset = batch, offset
        self.expected, self.arrivals, self.bytes, self.phase, self.made_at, self.made_by = np.zeros(
            (6, batch.rows, 1), np.int64
        )  # `arrivals` and `bytes` are those that are still missing
        self.made_in = batch.step
        # When each warp first executed a fence that shows the barrier to TMA, or 0.
        self.fenced = np.zeros((batch.rows, batch.clocks.warps), np.int32)
        self.clock = batch.clocks.nothing()
        self.ended = batch.clocks.nothing()  # the clock of the last phase that ended

    def _sum(self, amounts: Array | int) -> Array:
        return (self._batch.lanes.mask * amounts).sum(1, keepdims=True, dtype=np.int64)

    def initialize(self, count: Array) -> None:
        """By the active threads, for that many arrivals."""
        batch, mask = self._batch, self._batch.lanes.mask
        batch.clocks.now += 1
        count, maker = (mask * count).max(1, keepdims=True), mask.argmax(1)[:, None]
        columns = self.expected, self.arrivals, self.bytes, self.phase, self.made_at, self.made_by
        for column, value in zip(
            columns, (count, count, 0, 0, batch.clocks.now, maker), strict=True
        ):
            np.copyto(column, value, where=mask.any(1, keepdims=True))
        self.fenced *= ~mask.any(1, keepdims=True)

    def _known(self) -> Array:
        """Which warps are certain to have seen it initialized, as (rows, warps)."""
        clocks = self._batch.clocks
        rows, warps = np.ogrid[: self._batch.rows, : clocks.warps]
        seen = clocks.have_seen(rows, warps, self.made_by, self.made_at)
        if clocks.relaxed_at.any():  # it is enough to know that a fence has followed
            seen |= self._shown().max(2)
        known: Array = seen | (warps == self.made_by // WARP)
        return known

    def _shown(self) -> Array:
        """Whether each warp knows that each other has executed its fence."""
        fenced = self.fenced[:, None]
        shown: Array = (fenced > 0) & (self._batch.clocks.known_to_have_run() >= fenced)
        return shown

    def fence(self) -> None:
        """The active threads execute a fence for the proxy, or a release to their cluster."""
        batch = self._batch
        if (first := batch.warps_of(batch.lanes) & (self.fenced == 0)).any():
            self.fenced[first & self._known() & (self.expected > 0)] = batch.clocks.now

    def require_fenced(self) -> None:
        """One thread, in one or more rows, is about to have TMA report to it."""
        batch, warp = self._batch, self._batch.lanes.first()[1] // WARP
        if self.fenced.max(1).all() and self.fenced.max() <= batch.clocks.floor:
            return
        shown = self._shown()[:, warp].max(1) | (self.fenced[:, warp] > 0)
        if early := batch.lanes.only(~shown[:, None]):
            raise batch.fault(
                "missing fence",
                early.first(),
                "has TMA report to an mbarrier",
                "With the course's mbarrier.cuh, the thread that initializes the barriers must "
                "then call publish_mbarriers(), which is fence.mbarrier_init, ahead of the barrier "
                "for all. A cluster barrier that is not .relaxed serves as both.",
                f"but no fence has published its initialization, at{quoted(self.made_in.where)}",
            )

    def require_initialized(self) -> None:
        """The active threads are about to use it."""
        batch = self._batch
        if not self.expected.all():
            deed = "uses an mbarrier that has not been initialized"
            batch.forbid(self.expected == 0, "read of unwritten shared memory", deed, _INIT_CURE)
        if batch.launch.check and self.made_at.max() > batch.clocks.floor:
            known = self._known()
            if not known.all() and (early := batch.lanes.only(~known.repeat(WARP, 1))):
                sequel = f"and nothing orders that after its start, at{quoted(self.made_in.where)}"
                raise batch.fault(
                    "data race", early.first(), "uses an mbarrier", _INIT_CURE, sequel
                )

    def expect(self, size: Array) -> None:
        """Each active thread announces that many bytes."""
        self.bytes += self._sum(size)
        self._advance()

    def arrive(self, count: Array | int) -> None:
        """Each active thread arrives that many times."""
        batch = self._batch
        self.clock = batch.clocks.release_lanes(batch.lanes, self.clock)
        self.arrivals -= self._sum(count)
        self._advance()
        batch.forbid(
            self.arrivals < 0,
            "invalid operation",
            "arrives at an mbarrier whose phase has had all of its arrivals",
            "Check the count that it was initialized with, and that nobody arrives for the next "
            "phase before this one has ended.",
        )

    def await_more(self) -> None:
        """This phase needs one more arrival for each active thread."""
        self.arrivals += self._sum(1)

    def drop(self, count: Array | int) -> None:
        """Later phases expect that many fewer."""
        self.expected -= self._sum(count)

    def land(self, rows: slice, size: int, time: int) -> None:
        """A copy that began at that time has delivered its bytes."""
        clocks = self._batch.clocks
        agent = clocks.agent(self)
        self.clock = clocks.widened(self.clock)
        self.clock[rows, agent] = np.maximum(self.clock[rows, agent], time)
        self.bytes[rows] -= size
        self._advance()

    def _advance(self) -> None:
        widened = self._batch.clocks.widened
        self._batch.events += 1
        while (done := (self.arrivals <= 0) & (self.bytes == 0) & (self.expected > 0)).any():
            self.phase += done
            self.arrivals += done * self.expected
            self.ended = np.where(done, widened(self.clock), widened(self.ended))

    def current(self, back: int = 0) -> Meeting:
        """The first row's phase, or an earlier one. All blocks of a cluster share its name."""
        offset = self.offset % self._batch.shared.layout.size
        return Meeting("mbarrier", offset, int(self.phase[0, 0]) - back)

    def state(self, row: int) -> str:
        """What the barrier still waits for, in words."""
        arrivals, size = int(self.arrivals[row, 0]), int(self.bytes[row, 0])
        return (
            f"{self._batch.shared.layout.describe(self.offset)}, which is in phase "
            f"{self.phase[row, 0]} and lacks {arrivals} arrival{'s' * (arrivals != 1)}"
            + (f" and {size} bytes" if size >= 0 else f", with {-size} bytes too many")
        )


class Mbarriers:
    """All of a batch's. Copies land only when no thread can go on without them."""

    def __init__(self, batch: "Batch") -> None:
        self._batch = batch
        self._barriers: dict[int, Mbarrier] = {}
        self.transfers: list[Callable[[], None]] = []  # each finishes a copy that is under way
        self.awaited: dict[Step, Mbarrier] = {}  # what each wait last waited for in vain

    def at(self, offset: int) -> Mbarrier:
        """The one at this offset in a row."""
        if offset not in self._barriers:
            self._barriers[offset] = Mbarrier(self._batch, offset)
        return self._barriers[offset]

    def each(self, addresses: Array, initialized: bool = True) -> Iterator[Mbarrier]:
        """Each that an active thread names, with the threads that name it made active."""
        offsets = self._batch.shared.offsets(addresses, 8, "uses an mbarrier in")
        for offset in self._batch.each_value(offsets):
            if initialized:
                self.at(offset).require_initialized()
            yield self.at(offset)

    def fence(self) -> None:
        """The active threads execute a fence that shows TMA the barriers that they know of."""
        self._batch.clocks.now += 1
        for barrier in self._barriers.values():
            barrier.fence()

    def land(self) -> bool:
        """Finish the copies, all together so that the rows keep in step. False if there is none."""
        transfers, self.transfers = self.transfers, []
        for transfer in transfers:
            transfer()
        return bool(transfers)
