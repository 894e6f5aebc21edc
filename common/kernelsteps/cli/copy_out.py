"""`kernelsteps init`: give the reader a copy of the course to edit."""

import json
from pathlib import Path

from kernelsteps.course.exercises import catalogue
from kernelsteps.course.exercises.files import original
from kernelsteps.runtime import sources
from kernelsteps.runtime.files import write_together

_PATTERNS = (
    "step*/**/*.ipynb",
    "step*/**/*.cu",
    "step*/*.npy",
    "step*/*.txt",
    "step*/definitions/*.json",
    "step*/NOTICE",
    "docs/*.md",
    "docs/*.png",
    "docs/*.json",
    "common/include/**/*.cuh",
    "common/kernels/*.cu",
)
_SETTINGS = {
    "pytest.ini": "[pytest]\naddopts = -ra\n",
    sources.MARKER: json.dumps({"format": sources.MARKER_FORMAT}) + "\n",
}


def course_files() -> dict[Path, bytes]:
    """The files of a copy, by their path from its top."""
    found = (path for pattern in _PATTERNS for path in sorted(sources.BUNDLED.glob(pattern)))
    files = {
        path.relative_to(sources.BUNDLED): path.read_bytes()
        for path in found
        if path.parent.name != ".ipynb_checkpoints"
    }
    # In a clone, the exercises' own files may have been worked on.
    files |= {Path(exercise.file): original(exercise).encode() for exercise in catalogue.ALL}
    return files | {Path(name): text.encode() for name, text in _SETTINGS.items()}


def copy_out(folder: Path) -> tuple[list[Path], list[Path]]:
    """Add all the files that the folder lacks, or none. Returns those, and differing ones kept."""
    sources.check_marker(folder / sources.MARKER)
    added, kept = dict[Path, bytes](), list[Path]()
    for file, content in course_files().items():
        target = folder / file
        if not target.exists() and not target.is_symlink():
            target.parent.mkdir(parents=True, exist_ok=True)
            added[file] = content
        elif not target.is_file() or target.read_bytes() != content:
            kept.append(file)
    write_together({folder / file: content for file, content in added.items()})
    return list(added), kept
