"""Read JSON that people wrote, and find what Python's parser would let pass."""

import collections
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kernelsteps.definitions import faults
from kernelsteps.definitions.faults import DefinitionError, FileFault

MOST_BYTES, MOST_LEVELS = 16 << 20, 100
_TOO_DEEP = FileFault("", f"is nested over {MOST_LEVELS} levels deep: flatten it")


class _Object(dict[str, Any]):
    """Remembers the keys that it was given more than once."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        counts = collections.Counter(key for key, _ in pairs) if len(pairs) > len(self) else {}
        self.repeated = [key for key, count in counts.items() if count > 1]


def read_text(path: Path) -> str:
    """In UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise DefinitionError([FileFault("", f"cannot be read: {error.strerror}")]) from None
    if len(content) > MOST_BYTES:
        message = f"is over {MOST_BYTES >> 20} MB: keep tensors in safetensors files, or split it"
        raise DefinitionError([FileFault("", message)])
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content[: error.start].count(b"\n") + 1
        message = f"is not {error.encoding.upper()}: save the file as UTF-8"
        raise DefinitionError([FileFault(f"line {line}", message)]) from None


def parse(text: str, first_line: int = 1) -> Any:
    """Raises DefinitionError if it is no JSON. `oddities` finds the rest."""
    try:
        return json.loads(text, object_pairs_hook=_Object)
    except json.JSONDecodeError as error:
        place = f"line {first_line + error.lineno - 1}, column {error.colno}"
        cure = "mend it. JSON has double quotes, no comments, no last comma, and \\n in text"
        fault = FileFault(place, f"is not JSON ({error.msg.removesuffix(' at')}): {cure}")
    except RecursionError:
        fault = _TOO_DEEP
    except ValueError:
        fault = FileFault("", "has a number of thousands of digits: shorten it")
    raise DefinitionError([fault])


def oddities(value: Any, path: faults.Path = ()) -> Iterator[FileFault]:
    """Repeated keys, and numbers that are not finite. Raises DefinitionError for deep nesting."""
    if isinstance(value, dict | list):
        if len(path) >= MOST_LEVELS:
            raise DefinitionError([_TOO_DEEP])
        for key in getattr(value, "repeated", ()):
            yield faults.at((*path, key), "is given more than once: keep one")
        for step, part in value.items() if isinstance(value, dict) else enumerate(value):
            if not isinstance(part, str | int | None):
                yield from oddities(part, (*path, step))
    elif isinstance(value, float) and not math.isfinite(value):
        yield faults.at(path, f"is {value}, which JSON has no number for: give a finite one")


def encoded(value: Any, indent: int | None = 2) -> bytes:
    """UTF-8 that ends its line. Half of a surrogate pair is written as its escape."""
    text = json.dumps(value, indent=indent, ensure_ascii=False)
    return f"{text}\n".encode(errors="backslashreplace")
