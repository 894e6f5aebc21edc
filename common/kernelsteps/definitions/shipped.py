"""The course's own definitions, each in the stage that teaches it."""

from pathlib import Path

from kernelsteps.definitions.faults import choices
from kernelsteps.runtime import sources

PATTERN = "step*/definitions/*.json"


def paths() -> list[Path]:
    """As they came with the package."""
    return sorted(sources.BUNDLED.glob(PATTERN))


def named(name: str) -> Path:
    """The reader's copy, if there is one."""
    files = {path.stem: path.relative_to(sources.BUNDLED) for path in paths()}
    if not isinstance(name, str) or name not in files:
        raise ValueError(f"the course has no definition {name!r}: {choices(name, files)}")
    return sources.locate(files[name].as_posix())
