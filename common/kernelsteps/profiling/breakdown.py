"""Where the time of one estimated launch goes: by unit, by wait and by source line."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import NamedTuple

from kernelsteps.bench.estimating import LaunchEstimate
from kernelsteps.profiling.wording import WAITS
from kernelsteps.runtime.kernel import Kernel
from kernelsteps.sim.timing.sm import Operation, Unit, Wait


class Line(NamedTuple):
    """A source line, the share of the warps' time that they spend at it, and on what mostly."""

    file: str
    number: int
    text: str
    share: float
    mostly: str


def file_name(kernel: Kernel) -> str:
    """That of its own file, without the folder."""
    return PurePath(next(iter(kernel.sources), "")).name


def source_line(kernel: Kernel, number: int) -> str:
    """The text of a line of its own file. Empty if there is no such line."""
    lines = next(iter(kernel.sources.values()), "").split("\n")
    return lines[number - 1].strip() if 0 < number <= len(lines) else ""


def _space(operation: Operation) -> Wait:
    """The memory that it uses. A store to global memory has a request's number, or is TMA's."""
    if operation.kind is Wait.STORE and operation.number < 0:
        return Wait.LOCAL if operation.queued[0][0] is Unit.L1 else Wait.GLOBAL
    return operation.kind if operation.kind in (Wait.SHARED, Wait.LOCAL) else Wait.GLOBAL


@dataclass(frozen=True, eq=False)
class Breakdown:
    """Sums over a launch's replay."""

    estimate: LaunchEstimate

    @cached_property
    def waits_by_line(self) -> Mapping[Wait, Mapping[int, float]]:
        return self.estimate.waits()

    @cached_property
    def waits(self) -> dict[Wait, float]:
        """The share of the warps' lives that goes to each."""
        return {wait: sum(lines.values()) for wait, lines in self.waits_by_line.items()}

    @cached_property
    def _queued(self) -> Mapping[Unit, Mapping[Wait, float]]:
        cycles: dict[Unit, dict[Wait, float]] = {unit: defaultdict(float) for unit in Unit}
        for span in self.estimate.spans:
            if span.operation.queued:
                space = _space(span.operation)
                for unit, own in span.operation.queued:
                    cycles[unit][space] += span.weight * own
        return cycles

    def serves(self, unit: Unit, space: Wait) -> float:
        """The share of a unit's work that is for SHARED, LOCAL or GLOBAL memory."""
        cycles = self._queued[unit]
        return cycles.get(space, 0) / (sum(cycles.values()) or 1)

    def lines(self) -> list[Line]:
        """Those of the kernel's own file. A load's wait counts for the line that needs its data."""
        by_line: dict[int, dict[Wait, float]] = defaultdict(dict)
        for wait, lines in self.waits_by_line.items():
            for number, share in lines.items():
                by_line[number][wait] = share
        kernel = self.estimate.launch.kernel
        return [
            Line(
                file_name(kernel),
                number,
                source_line(kernel, number),
                sum(shares.values()),
                WAITS[max(shares, key=shares.__getitem__)],
            )
            for number, shares in by_line.items()
            if number
        ]
