"""Find the course's files: the reader's copy if one was chosen, else those that came with us."""

import codecs
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec, TypeVar

from kernelsteps.runtime.errors import SetupError

MARKER = "kernelsteps-course.json"
MARKER_FORMAT = 1
INCLUDE_DIR = "common/include"

_P = ParamSpec("_P")
_T = TypeVar("_T")
_UTF_16_MARKS = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE
_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the course inside the package. In a checkout the package is inside the course.
BUNDLED = _PACKAGE / "bundle" if (_PACKAGE / "bundle").is_dir() else _PACKAGE.parents[1]

_roots: tuple[Path, ...] = (BUNDLED,)


def roots() -> tuple[Path, ...]:
    """The folders in which files are looked for, in order."""
    return _roots


def locate(relative: str) -> Path:
    """A course file. One that the reader's copy lacks comes from the package."""
    for root in _roots:
        if (root / relative).is_file():
            return root / relative
    raise SetupError(
        f"{relative} is missing from {_roots[0]}: restore it, or reinstall kernelsteps"
    )


def _nearest(start: Path) -> Path | None:
    """The nearest folder at or above `start` that is marked as a copy of the course."""
    start = start.resolve()
    return next((path for path in (start, *start.parents) if (path / MARKER).is_file()), None)


def around_working_directory() -> Path | None:
    """The copy of the course, or the clone, in which the working directory lies."""
    try:
        return _nearest(Path.cwd())
    except OSError:  # it has been deleted, or may not be read
        return None


def use_nearest(start: Path) -> Path:
    """From now on, use the nearest marked folder at or above `start`, and return it."""
    global _roots
    root = _nearest(start) or BUNDLED
    check_marker(root / MARKER)
    if root != _roots[0]:  # recorded launches last only as long as the tuple does
        _roots = tuple(dict.fromkeys((root, BUNDLED)))
    return root


def in_readers_copy(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Let a function that a notebook calls find the reader's files, even before `lesson.start`.

    If the working directory lies in a reader's copy of the course, that is used from then on.
    """

    @functools.wraps(function)
    def called(*arguments: _P.args, **options: _P.kwargs) -> _T:
        if (root := around_working_directory()) and root != BUNDLED:
            use_nearest(root)
        return function(*arguments, **options)

    return called


def check_marker(path: Path) -> None:
    """Refuse a copy of the course that this version cannot read."""
    if not path.exists():
        return
    try:
        version = json.loads(path.read_bytes())["format"]
    except (ValueError, KeyError, TypeError):
        version = None
    if not isinstance(version, int):
        raise SetupError(
            f"{path} is damaged: delete it and run `kernelsteps init` on its folder, "
            "which leaves your other files alone"
        )
    if version > MARKER_FORMAT:
        raise SetupError(
            f"{path} has format {version}, and this version reads up to {MARKER_FORMAT}: "
            "upgrade kernelsteps"
        )


def _first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(len(codecs.BOM_UTF8))


def has_byte_order_mark(path: Path) -> bool:
    """Whether the file starts with one, in UTF-8 or UTF-16."""
    return _first_bytes(path).startswith((codecs.BOM_UTF8, *_UTF_16_MARKS))


def read_text(path: Path) -> str:
    """A source file, with or without a byte-order mark, whatever its comments' encoding."""
    wide = _first_bytes(path).startswith(_UTF_16_MARKS)
    return path.read_text(encoding="utf-16" if wide else "utf-8-sig", errors="replace")
