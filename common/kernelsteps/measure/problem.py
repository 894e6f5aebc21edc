"""What every ladder's problem can do, so that lessons and commands need not tell them apart."""

import abc
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch

from kernelsteps.measure.checker import Verdict
from kernelsteps.measure.results import Entry, Kind, Race, Timing
from kernelsteps.measure.timer import Rival
from kernelsteps.runtime.dtypes import DType

# Kernels from outside the ladder, already checked. Each is made for the race's buffer sets.
Candidates = Mapping[str, Callable[[int], Rival]]


def bind_candidates(candidates: Candidates | None, sets: int) -> dict[str, Rival]:
    """Each candidate as a function that the timer can call, on so many buffer sets."""
    return {name: make(sets) for name, make in (candidates or {}).items()}


@dataclass(frozen=True)
class Problem(abc.ABC):
    """One size and type of one operation."""

    shape: tuple[int, ...]  # for a product, M, N and K
    dtype: DType
    layout: str  # how the operands are stored

    ladder: ClassVar[str]
    check_shapes: ClassVar[Sequence[tuple[int, ...]]]

    @property
    def peer(self) -> str:
        """What a user would call instead."""
        return "cuBLAS"

    @property
    def flops(self) -> float:
        """The arithmetic that the problem calls for, whatever a kernel spends."""
        return 2 * math.prod(self.shape)

    @property
    @abc.abstractmethod
    def array_bytes(self) -> int:
        """Of the inputs and the result: the least that a kernel can move."""

    @abc.abstractmethod
    def runner(self, kernel: str, generator: torch.Generator) -> Callable[[], object]:
        """A function that runs a rung as a race does, unchecked, on the generator's device."""

    @abc.abstractmethod
    def attempt(self, kernel: str) -> Verdict:
        """Run a rung once on host arrays, for the simulator to count."""

    @abc.abstractmethod
    def check(self, kernel: str) -> Verdict:
        """Run a rung on this type at each of `check_shapes`: the worst verdict."""

    @abc.abstractmethod
    def race(
        self, kernels: Sequence[str] | None = None, candidates: Candidates | None = None
    ) -> Race:
        """Check these rungs, or the library's own choice, and time those that are right."""

    def outcome(
        self,
        kind: Kind,
        entries: Iterable[Entry],
        timings: Mapping[str, Timing],
        peer: Entry | None = None,
        candidates: Candidates | None = None,
    ) -> Race:
        """These entries with their times, in the form in which results are kept."""

        def timed(entry: Entry) -> Entry:
            return entry.model_copy(update={"seconds": timings.get(entry.kernel)})

        entries = [*entries, *(Entry(kernel=name, status="ok") for name in candidates or ())]
        usual = Entry(kernel=self.peer, status="ok" if self.peer in timings else "unavailable")
        return Race(
            ladder=self.ladder,
            kind=kind,
            dtype=self.dtype.name,
            layout=self.layout,
            shape=self.shape,
            peer=timed(peer or usual),
            entries=tuple(map(timed, entries)),
        )
