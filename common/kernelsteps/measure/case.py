"""A benchmark case: the calls to compare on one problem, how each is checked, and how timed."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from kernelsteps.measure import timer
from kernelsteps.measure.checker import Expectation, Verdict
from kernelsteps.measure.results import Parameters
from kernelsteps.measure.timer import Run

LIBRARY = "kernelsteps"  # the name of the candidate that is the library's own choice
UNRECORDED = Parameters(dtype="", shape=())  # for a case that does not become a race

Check = Callable[[], Verdict]


@dataclass(frozen=True)
class Comparison:
    """The usual check: run once on buffer set 0, and hold the result against a reference."""

    expect: Callable[[], Expectation]  # called once for all the candidates that share it
    output: Tensor | None = None  # the array that the call writes, unless it returns its result
    decode: Callable[[Any], Tensor] = lambda result: result  # gives the values of the result


@dataclass(frozen=True)
class Candidate:
    """A call of ours. It is timed only if it passes its checks."""

    name: str
    run: Run
    check: Comparison | Check
    edges: Check | None = None  # a second check, on ragged shapes
    counts: dict[str, int] | None = None  # for its entry in the results


@dataclass(frozen=True)
class Baseline:
    """A call to compare ours with. It is not checked, and is unavailable if it raises."""

    name: str
    run: Run
    note: str = ""  # what to know about its time
    counts: dict[str, int] | None = None


@dataclass(frozen=True)
class BenchmarkCase:
    """What a suite builds, and `runner` checks and times."""

    parameters: Parameters
    calls: Sequence[Candidate | Baseline]  # in the order of their turns, and of their entries
    peers: Sequence[str] = ()  # names among the calls. The first that can run is the race's peer
    sets: int = 1  # of buffers, through which each call rotates
    timing: Literal["graphs", "direct", "host"] = "graphs"
    fastest_peer: bool = False  # whether the peer is instead whichever of `peers` is fastest
    strict: bool = False  # whether a call that fails raises, in place of getting an entry


def deferred(make: Callable[[], Run]) -> Run:
    """A call that is set up when it first runs, which is never timed.

    So it takes no memory during the checks before it, and an error of its setup is its own.
    """
    made = functools.cache(make)
    return lambda index: made()(index)


def rotating(output: Tensor, sets: int) -> Callable[[int], Tensor]:
    """The output for each buffer set: this array first, and enough others to leave the L2 cache."""
    count = min(sets, timer.buffer_sets(output.nbytes))
    outputs = [output, *(torch.empty_like(output) for _ in range(count - 1))]
    return lambda index: outputs[index % count]
