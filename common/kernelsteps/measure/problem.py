"""What every ladder's problem can do, so that lessons and commands need not tell them apart."""

import abc
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch

from kernelsteps.measure import runner
from kernelsteps.measure.case import BenchmarkCase, Candidate, Check
from kernelsteps.measure.checker import Verdict
from kernelsteps.measure.results import Entry, Parameters, Race
from kernelsteps.measure.room import needs_room
from kernelsteps.measure.trials import Trials, worst
from kernelsteps.runtime.dtypes import DType

Shapes = Sequence[tuple[int, ...]]


@dataclass(frozen=True)
class Problem(abc.ABC):
    """One size and type of one operation."""

    shape: tuple[int, ...]  # for a product, M, N and K
    dtype: DType
    layout: str  # how the operands are stored

    ladder: ClassVar[str]
    check_shapes: ClassVar[Shapes]
    is_layer: ClassVar[bool] = False  # whose rungs are raced on many numbers of tokens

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
    def launcher(self, kernel: str, generator: torch.Generator) -> Callable[[], object]:
        """A function that runs a rung as a race does, unchecked, on the generator's device."""

    @abc.abstractmethod
    def attempt(self, kernel: str) -> Verdict:
        """Run a rung once on host arrays, for the simulator to count."""

    @abc.abstractmethod
    def trials(self, kernel: str, shapes: Shapes) -> Trials:
        """Run a rung on this type at each of the shapes, with each of the options that it takes."""

    @abc.abstractmethod
    def case(self, kernels: Sequence[str | None]) -> BenchmarkCase:
        """These rungs and their baselines. None stands for the library's own choice."""

    @property
    def parameters(self) -> Parameters:
        """As results keep them."""
        return Parameters(
            dtype=self.dtype.name, shape=self.shape, layout=self.layout, flops=self.flops
        )

    @needs_room
    def check(self, kernel: str) -> Verdict:
        """The worst of a rung's trials at `check_shapes`."""
        return worst(self.trials(kernel, self.check_shapes))

    def edges(self, kernel: str | None) -> Check | None:
        """A named rung must pass `check` too. A layer's does so only in its race on one token."""
        if kernel is None or (self.is_layer and self.shape[0] > 1):
            return None
        return functools.partial(self.check, kernel)

    @needs_room
    def race(
        self,
        kernels: Sequence[str] | None = None,
        others: Callable[[int], Iterable[Candidate]] = lambda sets: (),
    ) -> Race:
        """Race these rungs, or the library's own choice, and `others` from outside the ladder."""
        case = self.case([None] if kernels is None else kernels)
        case = replace(case, calls=[*case.calls, *others(case.sets)])
        return runner.race(case, self.ladder, "dispatch" if kernels is None else "rungs")

    def counted(self, entries: Iterable[Entry]) -> Race:
        """The simulator's entries, in the form in which results are kept."""
        peer = Entry(kernel=self.peer, status="unavailable")
        fields = dict(self.parameters)
        return Race(**fields, ladder=self.ladder, kind="counts", peer=peer, entries=tuple(entries))
