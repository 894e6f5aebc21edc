"""What is wrong with a file, where in it, and what to do."""

import difflib
import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from pydantic import ValidationError

from kernelsteps.sim.printable import printable

Path = Sequence[str | int]  # from the top of a JSON document

_CURES = {
    "missing": "is missing: add it",
    "dict_type": "must be an object, {…}",
    "model_type": "must be an object, {…}",
    "list_type": "must be a list, […]",
    "string_type": "must be text, in quotes",
    "string_too_short": "may not be empty",
    "too_short": "may not be empty",
    "int_type": "must be a whole number, without quotes or a point",
}


class FileFault(NamedTuple):
    """A place, such as `inputs.A.shape[1]` or `line 3`, and a message that ends with the cure."""

    place: str
    message: str

    def __str__(self) -> str:
        return printable(f"{self.place}: {self.message}" if self.place else self.message)


class DefinitionError(ValueError):
    """A definition or a workload cannot be used. `faults` has all that was found."""

    def __init__(self, faults: Iterable[FileFault], file: str = "") -> None:
        self.faults, self.file = tuple(faults), file
        super().__init__(self.faults, file)

    def __str__(self) -> str:
        start = f"{printable(self.file)}: " if self.file else ""
        return "\n".join(f"{start}{fault}" for fault in self.faults)


def at(path: Path, message: str) -> FileFault:
    """The fault at this path."""
    steps = (
        f".{step}" if isinstance(step, str) and step.isidentifier() else f"[{shown(step)}]"
        for step in path
    )
    return FileFault("".join(steps).removeprefix("."), message)


def shown(value: Any) -> str:
    """As JSON, and short."""
    text = json.dumps(value, ensure_ascii=False, default=repr, skipkeys=True)
    return text if len(text) <= 60 else f"{text[:59]}…"


def choices(given: object, known: Iterable[str]) -> str:
    """The cure for a name that is none of these."""
    known = list(known)
    close = difflib.get_close_matches(str(given)[:100], known, 1)
    listed = ", ".join(known[:24]) + ", …" * (len(known) > 24)
    return f"use one of {listed}" + (f". Perhaps {close[0]}?" if close else "")


def of_model(error: ValidationError) -> list[FileFault]:
    """pydantic's findings, in our words."""
    faults = []
    for one in error.errors():
        words = one["msg"].removeprefix("Value error, ").replace("Input should", "must")
        message = _CURES.get(one["type"], words)
        if one["type"] not in ("missing", "value_error"):
            message = f"is {shown(one['input'])}, but {message}"
        faults.append(at([step for step in one["loc"] if step != "[key]"], message))
    return faults
