"""Find the course's files: the reader's copy if one was chosen, else those that came with us."""

import codecs
import json
from pathlib import Path

from kernelsteps.runtime.errors import SetupError

MARKER = "kernelsteps-course.json"
MARKER_FORMAT = 1
INCLUDE_DIR = "common/include"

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


def use_nearest(start: Path) -> Path:
    """From now on, use the nearest marked folder at or above `start`, and return it."""
    global _roots
    start = start.resolve()
    root = next((path for path in (start, *start.parents) if (path / MARKER).is_file()), BUNDLED)
    check_marker(root / MARKER)
    _roots = tuple(dict.fromkeys((root, BUNDLED)))
    return root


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


def read_text(path: Path) -> str:
    """A source file, with or without a byte-order mark, whatever its comments' encoding."""
    with path.open("rb") as file:
        wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return path.read_text(encoding="utf-16" if wide else "utf-8-sig", errors="replace")
