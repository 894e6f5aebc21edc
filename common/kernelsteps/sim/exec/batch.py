"""The state of some clusters that run together: threads, registers, memories and barriers."""

import contextlib
import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from kernelsteps.sim.arrays import Array
from kernelsteps.sim.checks.clocks import Clocks
from kernelsteps.sim.checks.dependent import Overlap
from kernelsteps.sim.checks.fences import WgmmaFences
from kernelsteps.sim.checks.global_races import DeferredRead, GlobalRaces
from kernelsteps.sim.checks.unset import Origin, Twins, at_start
from kernelsteps.sim.exec.barriers import Barriers
from kernelsteps.sim.exec.lanes import WARP, Lanes, LaunchShape, at, compact
from kernelsteps.sim.exec.mbarriers import Mbarriers
from kernelsteps.sim.exec.memory import LocalMemory, Memory
from kernelsteps.sim.exec.printout import Printout
from kernelsteps.sim.exec.queues import Queue
from kernelsteps.sim.exec.registers import BLANK
from kernelsteps.sim.exec.shared import SharedLayout, SharedMemory
from kernelsteps.sim.exec.step import DecodedFunction, Step
from kernelsteps.sim.faults import Diagnosis, Fault, quoted
from kernelsteps.sim.report import Tally
from kernelsteps.sim.timing.caches import Fetched
from kernelsteps.sim.timing.journal import Journal
from kernelsteps.sim.trace import Tracer

if TYPE_CHECKING:
    from kernelsteps.sim.exec.program import Program


@dataclass(eq=False)
class Frame:
    """A function's registers and local memory, for all threads that are this many calls deep."""

    code: DecodedFunction
    depth: int
    base: int  # of its part of a thread's local memory
    registers: list[Any]
    unset: dict[int, Twins]


@dataclass(frozen=True)
class SimulatedLaunch:
    """What all of a launch's batches have in common."""

    program: "Program"
    geometry: LaunchShape
    memory: Memory
    layout: SharedLayout
    check: bool
    dry_run: bool
    max_steps: float
    tally: Tally
    printout: Printout
    races: GlobalRaces | None  # None without checks
    overlap: Overlap


class Batch:
    """Steps work on `lanes`, the threads that are active, in the registers of `frame`."""

    step: Step
    last_look: Step
    frame: Frame
    registers: list[Any]
    unset: dict[int, Twins]

    def __init__(
        self, launch: SimulatedLaunch, clusters: Sequence[int], journal: Journal | None = None
    ) -> None:
        self.launch, self.geometry, self.memory = launch, launch.geometry, launch.memory
        self.rows = rows = len(clusters)
        self.width, self.cluster = launch.geometry.width, np.array(clusters)[:, None]
        self.present = self.geometry.thread < math.prod(self.geometry.block)
        self.alive, self.exits = self.present, False

        self._frames: dict[tuple[DecodedFunction, int], Frame] = {}
        self.lanes = Lanes(self.alive, rows)
        self.keep: Container[int] = ()  # the registers that idle threads still need

        self.clocks = Clocks(rows, self.width)
        self.shared = SharedMemory(self, launch.layout)
        self.local = LocalMemory(rows, self.width)
        self.fetched = Fetched(self.geometry, rows) if launch.dry_run and not journal else None
        self.barriers, self.mbarriers = Barriers(self), Mbarriers(self)
        self.copies, self.stores, self.products = Queue(), Queue(), Queue()
        self.wgmma_fences = WgmmaFences(self)

        self.origins: list[Origin] = []  # of the unset values in memory

        self.steps = 0
        self.events = 0  # anything that could end another thread's wait
        self.meetings = 0  # those events that were the end of a barrier
        self.looks = 0  # how often a thread has looked for one
        self.timed_out = False  # whether a wait that is allowed to give up does so
        self.tracer = None if clusters[0] or journal else Tracer(self, launch.tally.trace)
        self.journal = journal
        self.postponed: dict[Step, tuple[Lanes, Array, int]] = {}  # see `suppressions`
        self.deferred: dict[Step, DeferredRead] = {}  # likewise

    def frame_base(self, depth: int) -> int:
        """Where a frame starts in local memory. Every device function gets the same room."""
        program = self.launch.program
        room = max((code.local_bytes for code in program.functions.values()), default=0)
        first, later = (-(-size // 64) * 64 for size in (program.entry.local_bytes, room))
        return first + (depth - 1) * later if depth else 0

    def use_frame(self, code: DecodedFunction, depth: int) -> None:
        """Work in this function's registers."""
        if (code, depth) not in self._frames:
            twins = at_start(code.unset if self.launch.check else {})
            frame = Frame(code, depth, self.frame_base(depth), [BLANK] * code.registers, twins)
            self._frames[code, depth] = frame
        self.frame = self._frames[code, depth]
        self.registers, self.unset = self.frame.registers, self.frame.unset

    def look(self) -> None:
        """The current step may be part of a loop that waits for another thread."""
        self.looks, self.last_look = self.looks + 1, self.step

    def exit(self) -> None:
        """The active threads end."""
        self.alive, self.exits = compact(self.alive & ~self.lanes.mask), True
        self.events += 1
        if self.alive.any():
            self.barriers.recount()

    def finish(self) -> None:
        """Every thread has ended."""
        for store in self.stores.unfinished if self.launch.check else ():
            if store.lanes:
                self.step = store.step
                raise self.fault(
                    "data race",
                    store.lanes.first(),
                    "starts a TMA store",
                    "That thread must commit the store's group, and wait for it before it ends.",
                    "and its block may end, and give up its shared memory, while that is read.",
                )
        self.stores.wait(Lanes(self.present, self.rows), -1)
        self.shared.require_visits_awaited()

    def discard(self) -> None:
        """Free the arrays now. They point back here, so they would wait for the collector."""
        vars(self).clear()

    @contextlib.contextmanager
    def narrowed(self, lanes: Lanes) -> Iterator[None]:
        """Work on some of the active threads, and leave the others' registers as they are."""
        before = self.lanes, self.keep
        if lanes is not self.lanes:
            self.lanes, self.keep = lanes, range(len(self.registers))
        try:
            yield
        finally:
            self.lanes, self.keep = before

    def each_value(self, values: Array) -> Iterator[int]:
        """Each value that an active thread has, with the threads that have it made active."""
        if values.size == 1:
            yield values.item()
            return
        values = compact(values)
        left: Lanes | None = self.lanes
        while left:
            value = at(values, left.first())
            with self.narrowed(self.lanes.only(values == value) or left):
                yield value
            left = left.only(values != value)

    def count(self, counter: str, amount: int) -> None:
        """Add to one of the current step's counters."""
        self.launch.tally.counts[self.step, counter] += amount

    def thread_name(self, lane: tuple[int, int], block: bool = True) -> str:
        """Such as "thread (3, 0, 0) of block (1, 2, 0)"."""
        return self.geometry.thread_name(int(self.cluster[lane[0], 0]), lane[1], block)

    def fault(
        self, diagnosis: Diagnosis, lane: tuple[int, int], deed: str, cure: str, sequel: str = ""
    ) -> Fault:
        """The error for what this thread does in the current step."""
        who = self.thread_name(lane).capitalize()
        return Fault(diagnosis, f"{who} {deed}, at{quoted(self.step.where)}{sequel}", cure)

    def forbid(self, condition: Array, diagnosis: Diagnosis, deed: str, cure: str) -> None:
        """Raise a fault if the condition holds for an active thread."""
        if (self.lanes.mask & condition).any():
            raise self.fault(diagnosis, self.lanes.first(condition), deed, cure)

    def warps_of(self, lanes: Lanes) -> Array:
        """Which warps have one of these threads, as (rows, warps)."""
        present = lanes.mask.reshape(len(lanes.mask), -1, WARP).any(2)
        return np.broadcast_to(present, (self.rows, present.shape[1]))
