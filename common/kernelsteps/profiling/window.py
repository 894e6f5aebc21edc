"""Choose the stretch of an SM's replay that a timeline shows."""

import bisect
import itertools
import math
import numbers
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernelsteps.bench.estimating import LaunchEstimate
from kernelsteps.profiling.wording import number
from kernelsteps.sim.timing.sm import Span, Wait

_TURNS = 4  # of the main loop
_CHOICES = 16  # windows that are tried
_FEWEST_SPANS, _MOST_SPANS = 40, 500  # of one warp


class Window(NamedTuple):
    """In the replay's cycles, which lack the turns that were cut from long loops."""

    first: float
    last: float
    clock: float  # the launch's own cycle at `first`
    stands_for: float  # so many of the launch's cycles


def _clock_at(spans: Sequence[Span], time: float) -> float:
    place = bisect.bisect_left(spans, time, key=lambda span: span.issued)
    span = spans[min(place, len(spans) - 1)]
    return max(span.clock + time - span.issued, 0)


def _time_at(spans: Sequence[Span], clock: float) -> float:
    place = bisect.bisect_right(spans, clock, key=lambda span: span.clock)
    if not place:
        return clock
    before = spans[place - 1]
    time = before.issued + clock - before.clock
    return min(time, spans[place].issued) if place < len(spans) else time


def _turn_starts(own: Sequence[Span]) -> list[int]:
    """The places where a warp starts a turn of its main loop, or without one a new block."""
    places: dict[Hashable, list[int]] = defaultdict(list)
    for place, span in enumerate(own):
        one = span.operation
        places[one.line, one.cycles, one.uses, one.waits, one.kind].append(place)

    def period(at: list[int]) -> float:
        return statistics.median(after - before for before, after in itertools.pairwise(at))

    blocks = min(map(len, places.values()))
    steady = [at for at in places.values() if len(at) > 1 and period(at) * len(at) > len(own) / 2]
    loops = [at for at in steady if len(at) > _TURNS * blocks]
    return max(loops or steady, key=period, default=[])


def _mix(spans: Sequence[Span]) -> NDArray[np.float64]:
    """The share of these spans' time that goes to each wait."""
    cycles = [0.0] * len(Wait)
    for span in spans:
        cycles[span.wait] += span.weight * (span.issued - span.start)
        cycles[Wait.RUNNING] += span.weight * (span.end - span.issued)
    total = sum(cycles) or 1
    return np.array([own / total for own in cycles])


def _steady_state(spans: Sequence[Span]) -> tuple[float, float]:
    """A few turns in which the warps wait as they do overall, or all of a short launch."""
    [(warp, _)] = Counter(span.warp for span in spans).most_common(1)
    own = [span for span in spans if span.warp == warp]
    starts = _turn_starts(own)
    turns = max(_TURNS, math.ceil(_FEWEST_SPANS * len(starts) / len(own)))
    places = list(zip(starts, starts[turns:], strict=False))
    if not places and len(own) <= _MOST_SPANS:
        return 0, max(span.end for span in spans)
    places = places or [(first, len(own) - 1) for first in range(len(own) - _MOST_SPANS)]
    inner = places[len(places) // 8 : len(places) - len(places) // 4]
    choices = [
        (own[first].start, own[min(last, first + _MOST_SPANS)].start)
        for first, last in inner[:: len(inner) // _CHOICES + 1]
    ]
    overall, issued = _mix(spans), [span.issued for span in spans]

    def oddness(choice: tuple[float, float]) -> float:
        first, last = (bisect.bisect_left(issued, time) for time in choice)
        return float(np.abs(_mix(spans[first:last]) - overall).sum())

    return min(choices, key=oddness)


def choose(estimate: LaunchEstimate, start: float | None, length: float | None) -> Window:
    """`start` and `length` are in µs. Each that is missing is the steady state's."""
    if start is not None and not (isinstance(start, numbers.Real) and 0 <= float(start) < math.inf):
        raise ValueError(f"plot: start is {start!r}, but must be a number of µs, from 0")
    if length is not None and not (isinstance(length, numbers.Real) and float(length) > 0):
        raise ValueError(f"plot: length is {length!r}, but must be a number of µs, above 0")
    spans, microsecond = estimate.spans, estimate.clock / 1e6
    end = max(span.end for span in spans)
    first, last = _steady_state(spans)
    cycles = last - first if length is None else length * microsecond
    if start is not None and (first := _time_at(spans, start * microsecond)) >= end:
        raise ValueError(
            f"plot: start is {start:g} µs, but the replay of one SM ends at "
            f"{number(_clock_at(spans, end) / microsecond)} µs. Any later waves are taken to be "
            "like those before"
        )
    last = min(first + cycles, end)
    clock = _clock_at(spans, first) if start is None else start * microsecond
    return Window(first, last, clock, _clock_at(spans, last) - clock)
