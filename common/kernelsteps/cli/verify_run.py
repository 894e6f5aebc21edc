"""`kernelsteps verify`: go through the files, and keep every outcome and every fault."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from kernelsteps.definitions import collection, faults, jsonfile
from kernelsteps.definitions.collection import Item
from kernelsteps.definitions.faults import DefinitionError, FileFault
from kernelsteps.definitions.workloads import Line
from kernelsteps.runtime.errors import SetupError
from kernelsteps.runtime.files import append_line

if TYPE_CHECKING:  # these need torch, and validating does not
    from kernelsteps.definitions.case import DefinitionCase
    from kernelsteps.definitions.verifying import Outcome


@dataclass
class Run:
    """What has been found so far."""

    items: list[Item]
    errors: list[DefinitionError]
    outcomes: list[tuple[str, "Outcome"]] = field(default_factory=list)  # with their files
    card: str | None = None

    @classmethod
    def of(cls, paths: Sequence[Path]) -> "Run":
        """A run over these files and folders, whose definitions are loaded and validated."""
        return cls(*collection.collect(paths))

    @property
    def warnings(self) -> list[DefinitionError]:
        """In the form of faults."""
        found = (DefinitionError(one.definition.warnings, str(one.file)) for one in self.items)
        return [one for one in found if one.faults]

    def require_axes(self, axes: Mapping[str, int]) -> None:
        """Raises ValueError for one that no definition has."""
        known = {name: None for item in self.items for name in item.definition.axes}
        for name in (name for name in axes if name not in known and self.items):
            raise ValueError(f"no definition has the axis {name}: {faults.choices(name, known)}")

    def _cases(self) -> Iterator[tuple[Item, Line | None]]:
        return ((item, line) for item in self.items for line in item.lines or (None,))

    def each_case(
        self,
        axes: Mapping[str, int],
        visit: Callable[[Item, "DefinitionCase"], None],
        say: Callable[[str], None],
    ) -> None:
        """A fault ends only its own case."""
        from kernelsteps.definitions.case import DefinitionCase

        cases = list(self._cases())
        for index, (item, line) in enumerate(cases, 1):
            say(f"{index} of {len(cases)}: {item.definition.name}")
            own = {name: size for name, size in axes.items() if name in item.definition.axes}
            try:
                visit(
                    item,
                    DefinitionCase(
                        item.definition, {**(line.workload.axes if line else {}), **own}, line
                    ),
                )
            except DefinitionError as error:
                where = (
                    f" (for line {line.number} of {line.file})" if line and not error.file else ""
                )
                found = (FileFault(fault.place, fault.message + where) for fault in error.faults)
                self.errors.append(DefinitionError(found, error.file or str(item.file)))
            except SetupError:
                raise
            except (MemoryError, RuntimeError) as error:  # as on a GPU that a kernel has broken
                why = str(error).partition("\n")[0] or type(error).__name__
                fault = FileFault(
                    "", f"could not be checked ({why}): try it alone, or with smaller axes"
                )
                self.errors.append(DefinitionError([fault], str(item.file)))

    def verify(
        self,
        axes: Mapping[str, int],
        kernel: str | None,
        solution: str | None,
        traces: Path | None,
        say: Callable[[str], None],
    ) -> None:
        """Raises ValueError for a kernel or a solution that does not exist."""
        from kernelsteps.definitions import code, flashinfer, verifying
        from kernelsteps.measure import machine

        verifying.require_kernel(kernel)
        own, here = None if solution is None else code.solution(solution), machine.describe()
        self.card = here.card

        def visit(item: Item, case: "DefinitionCase") -> None:
            for outcome in verifying.outcomes(case, kernel, own):
                self.outcomes.append((str(item.file), outcome))
                if traces and outcome.status != "skipped":
                    trace = flashinfer.trace(case, outcome, here)
                    append_line(traces, jsonfile.encoded(trace, None))

        if traces:
            _prepare_traces(traces)
        self.each_case(axes, visit, say)

    @property
    def status(self) -> int:
        """2 for a bad file, and 1 if a check failed or none could be made."""
        statuses = {outcome.status for _, outcome in self.outcomes}
        return 2 if self.errors else int("failed" in statuses or statuses == {"skipped"})


def _prepare_traces(path: Path) -> None:
    """Make the file, and raise now if lines of UTF-8 could not be added to it later."""
    path.parent.mkdir(parents=True, exist_ok=True)
    append_line(path, b"")
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    if not encoding.startswith("utf-8"):
        raise ValueError(f"{path} is {encoding.upper()}: save it as UTF-8, which new traces are in")
