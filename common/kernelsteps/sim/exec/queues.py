"""Asynchronous work that each thread commits in groups, and waits for by counting groups."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from kernelsteps.sim.arrays import Array
from kernelsteps.sim.exec.lanes import Lanes, compact
from kernelsteps.sim.exec.step import Step
from kernelsteps.sim.faults import quoted

if TYPE_CHECKING:
    from kernelsteps.sim.exec.batch import Batch


@dataclass(eq=False)
class AsyncOperation:
    """What one instruction began."""

    step: Step
    lanes: Lanes | None  # those that have not yet waited for it
    group: Array
    finish: Callable[[Lanes], None]

    def finish_for(self, threads: Array) -> None:
        """Finish the part of those threads."""
        if self.lanes and (done := self.lanes.only(threads)):
            self.lanes = self.lanes.only(~threads)
            self.finish(done)


class Queue:
    """Nothing finishes sooner than it must."""

    def __init__(self) -> None:
        self._committed = np.zeros((1, 1), np.int64)
        self.unfinished: tuple[AsyncOperation, ...] = ()

    def begin(self, batch: "Batch", finish: Callable[[Lanes], None]) -> AsyncOperation:
        """Add to the active threads' open group."""
        new = AsyncOperation(batch.step, batch.lanes, self._committed, finish)
        self.unfinished = (*(work for work in self.unfinished if work.lanes), new)
        return self.unfinished[-1]

    def commit(self, lanes: Lanes) -> None:
        """Close these threads' group."""
        self._committed = compact(self._committed + (1 if lanes.full else lanes.mask))

    def wait(self, lanes: Lanes, newest: int) -> None:
        """Finish all but these threads' newest groups. With -1, the open one too."""
        for work in self.unfinished:
            work.finish_for(lanes.mask & (work.group < self._committed - newest))
        self.unfinished = tuple(work for work in self.unfinished if work.lanes)


@dataclass(slots=True)
class InFlight:
    """Stands in a register for a sum of wgmma's. A copy or another wgmma may take it at once."""

    batch: "Batch"
    value: Array
    work: tuple[AsyncOperation, ...]
    dtype: None = None  # so that any other instruction has to call `view`

    @staticmethod
    def opened(content: Any) -> tuple[Any, tuple[AsyncOperation, ...]]:
        """Any register's value, and the unfinished work that writes it."""
        if isinstance(content, InFlight):
            return content.value, tuple(work for work in content.work if work.lanes)
        return content, ()

    def view(self, dtype: np.dtype[Any]) -> Array:
        """The value, if the active threads have waited for it."""
        for work in self.work:
            if work.lanes and (early := self.batch.lanes.only(work.lanes.mask)):
                raise self.batch.fault(
                    "asynchronous data used before its wait",
                    early.first(),
                    "uses a sum",
                    "Commit the wgmma's group, and wait for that group, before reading its sums.",
                    f"while the wgmma that writes it may still be running, from"
                    f"{quoted(work.step.where)}",
                )
        return self.value.view(dtype)
