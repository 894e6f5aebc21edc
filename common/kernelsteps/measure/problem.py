"""What every ladder's problem can do, so that lessons and commands need not tell them apart."""

import abc
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from kernelsteps.measure.checker import Verdict
from kernelsteps.measure.results import Entry, Kind, Race, Timing
from kernelsteps.runtime.dtypes import DType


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

    @abc.abstractmethod
    def attempt(self, kernel: str) -> Verdict:
        """Run a rung once on host arrays, for the simulator to count."""

    @abc.abstractmethod
    def check(self, kernel: str) -> Verdict:
        """Run a rung on this type at each of `check_shapes`: the worst verdict."""

    @abc.abstractmethod
    def race(self, kernels: Sequence[str] | None = None) -> Race:
        """Check these rungs, or the library's own choice, and time those that are right."""

    def outcome(
        self,
        kind: Kind,
        entries: Iterable[Entry],
        timings: Mapping[str, Timing],
        peer: Entry | None = None,
    ) -> Race:
        """These entries with their times, in the form in which results are kept."""

        def timed(entry: Entry) -> Entry:
            return entry.model_copy(update={"seconds": timings.get(entry.kernel)})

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
