"""What a launch's first block did: its requests, its fragments, and the order of its work."""

import functools
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import numpy as np

from kernelsteps.sim.arrays import Array
from kernelsteps.sim.exec.lanes import WARP, Lanes
from kernelsteps.sim.exec.memory import REGION_BITS, region_of
from kernelsteps.sim.exec.step import Step
from kernelsteps.sim.faults import Where

if TYPE_CHECKING:
    from kernelsteps.sim.exec.batch import Batch

MOST_EVENTS = 2000

Activity = Literal[
    "load",  # from global memory into registers
    "stash",  # from registers into shared memory
    "store",  # to global memory
    "copy",  # asynchronously, from global memory into shared memory
    "commit",
    "wait",  # for copies, or at an mbarrier
    "barrier",
    "release",  # an arrival at an mbarrier
    "fma",
    "exp",
    "mma",
    "wgmma",
    "commit wgmma",
    "wait wgmma",
]
# Those that an opcode gives away. The instructions that need an address report for themselves.
_BY_OPCODE: dict[str, Activity] = {
    r"cp\.async\.c[ag]": "copy",
    r"cp\.async\.commit": "commit",
    r"cp\.async\.wait": "wait",
    r"cp\.async\.bulk.*bulk_group": "store",
    r"(bar|barrier)(\.cta)?\.(sync|red)|barrier\.cluster\.wait": "barrier",
    r"fma|dp4a": "fma",
    r"ex2": "exp",
    r"mma|wmma\.mma": "mma",
    r"wgmma\.mma": "wgmma",
    r"wgmma\.commit": "commit wgmma",
    r"wgmma\.wait": "wait wgmma",
}


@dataclass(frozen=True, eq=False)
class MemoryRequest:
    """The first time that one instruction went to shared memory, or to one global array."""

    where: Where
    space: str  # "global" or "shared"
    writes: bool
    array: str
    width: int  # bytes for each lane
    offsets: Array  # in bytes from an aligned start of the array, as (warps, 32); -1 if idle
    pairs_merge: bool  # see `counting.wavefronts`


@dataclass(frozen=True, eq=False)
class Fragment:
    """One operand of a tensor-core instruction, as the first warp or warpgroup held it."""

    holders: Array  # each element's thread
    values: Array


@dataclass(frozen=True)
class TracedMma:
    """The first time that one tensor-core instruction ran. An operand in memory is left out."""

    where: Where
    opcode: str
    fragments: dict[str, Fragment]  # "A", "B" (as N x K) and "C"


@dataclass(frozen=True)
class Event:
    """Something that some warps did, once or several times running."""

    activity: Activity
    warps: tuple[int, ...]
    newest: int = 0  # see `Step`
    mbarrier: int | None = None  # the address of the one that a copy, wait or release uses


@dataclass(repr=False)
class Trace:
    """`events` are in an order in which a GPU could have run them, and end at MOST_EVENTS."""

    requests: list[MemoryRequest] = field(default_factory=list)
    products: list[TracedMma] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)


@functools.cache
def _activity(opcode: str) -> Activity | None:
    return next((name for start, name in _BY_OPCODE.items() if re.match(start, opcode)), None)


class Tracer:
    """Fills a trace while the first batch runs."""

    def __init__(self, batch: "Batch", trace: Trace) -> None:
        self._batch, self._trace = batch, trace
        self._seen: set[tuple[Step, str]] = set()
        self._last: object = None

    def _mask(self, lanes: Lanes) -> Array:
        return lanes.mask[0, : self._batch.geometry.padded].reshape(-1, WARP)

    def is_new(self, what: str) -> bool:
        """Whether the first block is in the current step for the first time."""
        key = self._batch.step, what
        if key in self._seen or not self._mask(self._batch.lanes).any():
            return False
        self._seen.add(key)
        return True

    def note(self, activity: Activity, lanes: Lanes, mbarrier: int | None = None) -> None:
        """These threads have done this, in the current step."""
        events, newest = self._trace.events, self._batch.step.newest
        last, self._last = self._last, (activity, lanes, newest, mbarrier)
        if len(events) < MOST_EVENTS and (last != self._last or activity.startswith("commit")):
            warps = tuple(np.flatnonzero(self._mask(lanes).any(1)).tolist())
            if warps:
                events.append(Event(activity, warps, newest, mbarrier))

    def ran(self) -> None:
        """The active threads have run the current step."""
        step = self._batch.step
        activity = _activity(step.instruction.opcode)
        if activity and (activity != "barrier" or step.gate):
            self.note(activity, self._batch.lanes)

    def request(
        self, space: str, addresses: Array, width: int, writes: bool, pairs_merge: bool = False
    ) -> None:
        """The active threads use these addresses, which are checked, and all in one region."""
        batch = self._batch
        if not _activity(batch.step.instruction.opcode) and (writes or space == "global"):
            self.note("stash" if space == "shared" else "store" if writes else "load", batch.lanes)
        region = region_of(addresses.item(0))
        name = batch.memory.regions[region].name if space == "global" else ""
        if not self.is_new(name):
            return
        mask = self._mask(batch.lanes)
        own = np.broadcast_to(addresses[0, : mask.size], mask.size).reshape(mask.shape)
        start = region << REGION_BITS
        if space == "shared":  # lanes may be in several arrays, and no offset may be negative
            layout, lowest = batch.shared.layout, int(own[mask].min())
            span = layout.nearest(lowest % layout.size)
            name, start = span.name, lowest - lowest % layout.size + span.start
        offsets = np.where(mask, own - start, -1)
        request = MemoryRequest(batch.step.where, space, writes, name, width, offsets, pairs_merge)
        self._trace.requests.append(request)

    def product(self, fragments: dict[str, Fragment]) -> None:
        """The current step has multiplied."""
        step = self._batch.step
        self._trace.products.append(TracedMma(step.where, step.instruction.opcode, fragments))
