"""Turn a trace's events into rows of steps, and the spans for which asynchronous work travels.

The simulator has no clock. Every step here takes one unit of time, and starts as soon as the steps
that it must follow have ended.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from kernelsteps.sim.trace import Event

Warps = tuple[int, ...]
# A loop that alternates between two of these becomes one step.
_ALTERNATING = ({"load", "stash"}, {"load", "fma"}, {"load", "store"}, {"fma", "exp"})


@dataclass
class TimelineStep:
    """Something that a row of warps does, once or many times running."""

    activities: list[str]
    time: int
    newest: int | None = None  # of a wait that counts groups


@dataclass
class Flight:
    """A group of copies or of wgmmas, from its first instruction to the wait that covers it."""

    kind: str  # "copy" or "wgmma"
    number: int
    start: int
    end: int | None = None


@dataclass
class _Groups:
    """One row's unfinished groups of one kind."""

    open: Flight | None = None
    committed: list[Flight | None] = field(default_factory=list)  # a group may be empty

    def commit(self) -> None:
        self.committed.append(self.open)
        self.open = None

    def wait(self, newest: int, time: int) -> None:
        if newest < 0:
            self.commit()
        while len(self.committed) > max(newest, 0):
            if flight := self.committed.pop(0):
                flight.end = time


def _rows(events: Sequence[Event]) -> list[Warps]:
    """Warps that took part in the same events share a row."""
    sets = {event.warps for event in events}
    alike: dict[frozenset[Warps], list[int]] = {}
    for warp in sorted({warp for warps in sets for warp in warps}):
        alike.setdefault(frozenset(one for one in sets if warp in one), []).append(warp)
    return [tuple(warps) for warps in alike.values()]


class Schedule:
    """`rows` has each row's steps. `flights` has those of the first row to start each."""

    def __init__(self, events: Sequence[Event]) -> None:
        if any(event.activity in ("mma", "wgmma") for event in events):  # a few scalings are noise
            events = [event for event in events if event.activity != "fma"]
        self.rows: dict[Warps, list[TimelineStep]] = {warps: [] for warps in _rows(events)}
        self.flights: list[Flight] = []
        self._groups = {"copy": _Groups(), "wgmma": _Groups()}
        self._owners: dict[str, Warps] = {}  # the row whose groups are followed
        self._signalled: dict[int, int] = {}  # when each mbarrier last heard from anybody
        self._awaited: dict[int, Flight] = {}  # what each is waiting for
        for event in events:
            self._take(event, [warps for warps in self.rows if warps[0] in event.warps])

    def _now(self, row: Warps) -> int:
        return self.rows[row][-1].time + 1 if self.rows[row] else 0

    def _step(self, row: Warps, event: Event, earliest: int, fresh: bool) -> int:
        """The time of the step that the event begins, or joins."""
        steps, name = self.rows[row], event.activity
        if steps and not fresh and name in steps[-1].activities and steps[-1].time >= earliest:
            return steps[-1].time
        if len(steps) > 1 and steps[-2].activities == [name]:
            pair = [name, *steps[-1].activities]
            if len(pair) == 2 and set(pair) in _ALTERNATING:
                steps.pop()
                steps[-1].activities = pair
                return steps[-1].time
        counts = name.startswith("wait") and event.mbarrier is None
        newest = max(event.newest, 0) if counts else None
        steps.append(TimelineStep([name], max(self._now(row), earliest), newest))
        return steps[-1].time

    def _begin(self, kind: str, time: int) -> Flight:
        self.flights.append(Flight(kind, sum(one.kind == kind for one in self.flights), time))
        return self.flights[-1]

    def _take(self, event: Event, rows: list[Warps]) -> None:
        name, barrier = event.activity, event.mbarrier
        kind = "wgmma" if name.endswith("wgmma") else "copy"
        groups, followed = self._groups[kind], False
        if barrier is None and name.split()[0] in (kind, "commit", "wait"):
            followed = self._owners.setdefault(kind, rows[0]) in rows
        if name.startswith("commit"):
            if followed:
                groups.commit()
            return

        begins = name == kind and (
            followed and not groups.open if barrier is None else barrier not in self._awaited
        )
        earliest = max(map(self._now, rows)) if name in ("barrier", "wgmma") else 0
        if name == "wait" and barrier is not None:
            earliest = self._signalled.get(barrier, 0)
        time = min([self._step(row, event, earliest, begins) for row in rows])

        if barrier is None:
            if begins:
                groups.open = self._begin(kind, time)
            elif followed and name.startswith("wait"):
                groups.wait(event.newest, time)
        elif name == "wait":
            if flight := self._awaited.pop(barrier, None):
                flight.end = time
        else:
            latest = max(map(self._now, rows))
            self._signalled[barrier] = max(self._signalled.get(barrier, 0), latest)
            if begins:
                self._awaited[barrier] = self._begin(kind, time)

    def exposed(self, activity: str, kind: str, groups: int = 1) -> float:
        """The share of this activity's steps with fewer such groups in flight. 1 if it has none."""
        steps = (step for row in self.rows.values() for step in row)
        times = [step.time for step in steps if activity in step.activities]
        spans = [
            (one.start, math.inf if one.end is None else one.end)
            for one in self.flights
            if one.kind == kind
        ]
        short = sum(sum(start <= time < end for start, end in spans) < groups for time in times)
        return short / len(times) if times else 1
