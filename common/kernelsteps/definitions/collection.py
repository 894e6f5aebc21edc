"""Load the definitions and workloads that a command names. One bad file stops no other."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kernelsteps.definitions import workloads
from kernelsteps.definitions.definition import Definition
from kernelsteps.definitions.faults import DefinitionError, FileFault, shown
from kernelsteps.definitions.workloads import Line


@dataclass
class Item:
    """A definition, and the workloads that were given for it."""

    file: Path
    definition: Definition
    lines: list[Line] = field(default_factory=list)


def _within(folder: Path) -> list[Path]:
    """Where there are folders called `definitions`, only they and `workloads` count."""
    found = []
    for top, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        found += [Path(top, name) for name in sorted(names) if not name.startswith(".")]

    def chosen(suffix: str, home: str, strict: bool) -> list[Path]:
        own = (path for path in found if path.suffix.lower() == suffix)
        return [path for path in own if not strict or home in path.relative_to(folder).parts]

    is_dataset = bool(chosen(".json", "definitions", True))
    return chosen(".json", "definitions", is_dataset) + chosen(".jsonl", "workloads", is_dataset)


def _files(paths: Sequence[Path], errors: list[DefinitionError]) -> Iterator[Path]:
    for path in paths:
        if not (own := _within(path) if os.path.isdir(path) else [path]):  # noqa: PTH112
            errors.append(
                DefinitionError([FileFault("", "has no .json or .jsonl files")], str(path))
            )
        yield from own


def _beside(line: Line) -> Item | None:
    """The line's definition from its dataset, where the file has the definition's name."""
    folder = workloads.root(line.file)
    for path in (*sorted(folder.glob("definitions/**/*.json")), *sorted(folder.glob("*.json"))):
        if path.stem == line.definition:
            return Item(path, Definition.load(path))
    return None


def collect(paths: Sequence[Path]) -> tuple[list[Item], list[DefinitionError]]:
    """The good ones, and each bad file's faults. Nothing is run."""
    items, errors = list[Item](), list[DefinitionError]()
    files = list({os.path.realpath(path): path for path in _files(paths, errors)}.values())
    for file in sorted(files, key=lambda file: file.suffix.lower() == ".jsonl"):
        try:
            if file.suffix.lower() == ".jsonl":
                _attach(file, items)
            else:
                items.append(Item(file, Definition.load(file)))
        except DefinitionError as error:
            errors.append(DefinitionError(error.faults, str(file)))
    return items, errors


def _attach(file: Path, items: list[Item]) -> None:
    """Give each good line to its definition, and then raise the others' faults."""
    found, lacking = [], set()
    for line in (lines := list(workloads.read(file))):
        if isinstance(line, FileFault):
            found.append(line)
        elif line.definition not in lacking:
            if not (own := [item for item in items if item.definition.name == line.definition]):
                with contextlib.suppress(DefinitionError):
                    items += (own := list(filter(None, [_beside(line)])))
            if not own:
                lacking.add(line.definition)
                message = (
                    f"no valid definition is called {shown(line.definition)}: name its file too"
                )
                found.append(FileFault(f"line {line.number}", message))
            for item in own:
                found += (misfits := list(line.misfits(item.definition)))
                if not misfits:
                    item.lines.append(line)
    if found or not lines:
        raise DefinitionError(found or [FileFault("", "has no workloads: write one on each line")])
