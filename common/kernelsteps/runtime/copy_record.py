"""The marker of a reader's copy of the course, with its record of what `kernelsteps init` wrote."""

import codecs
import contextlib
import hashlib
import json
import os
import stat
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

from kernelsteps.runtime.errors import SetupError

FORMAT = 2
# A marker of format 1 has no record. This is the one that 0.1.0 would have written.
_FIRST_RELEASE = Path(__file__).with_name("copy_record_0.1.0.json")
_CLOCK_TICK = 2.0  # seconds, on the file systems with the coarsest times
_digests: dict[tuple[str, tuple[int, ...]], str] = {}  # by a file's path and stamp


def digest(file: str, content: bytes) -> str:
    """A hash that ignores what saving alone changes: line endings, a BOM, a notebook's kernel."""
    content = content.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
    if file.endswith(".ipynb"):
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
            notebook = json.loads(content)
            for key in ("kernelspec", "language_info"):
                notebook["metadata"].pop(key, None)
            content = json.dumps(notebook, sort_keys=True).encode()
    return hashlib.sha256(content).hexdigest()[:16]


def digest_in(root: Path, file: str) -> str | None:
    """The digest of a file under `root`, or None if there is none that can be read.

    Every lesson call asks this of the whole course, so only a file that has changed is read again.
    """
    path = f"{root}/{file}"  # making a Path would take longer than the rest
    with contextlib.suppress(OSError, ValueError):
        status = os.stat(path)  # noqa: PTH116
        if stat.S_ISREG(status.st_mode):
            # No tool can set ctime back, as some do mtime.
            stamp = status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino
            if known := _digests.get((path, stamp)):
                return known
            settled = time.time() - status.st_ctime > _CLOCK_TICK
            found = digest(file, Path(path).read_bytes())
            if settled:  # or else a second save could leave the same stamp
                _digests[path, stamp] = found
            return found
    return None


def is_clone(root: Path) -> bool:
    """Whether this is the project itself. A `.git` is no sign, since a copy may have one too."""
    return (root / "common/kernelsteps/__init__.py").is_file()


@dataclass(frozen=True)
class CopyRecord:
    """Digests, by the file's path from the top of the copy."""

    files: dict[str, str]  # of the version whose `init` ran last
    earlier: dict[str, str] = field(default_factory=dict)  # as first written, where not replaced

    @classmethod
    def read(cls, marker: Path) -> "CopyRecord":
        """The record in a marker, or else 0.1.0's. Refuses one that this version cannot read."""
        try:
            stored = json.loads(marker.read_bytes() if marker.exists() else '{"format": 1}')
            if stored["format"] > FORMAT:
                raise SetupError(
                    f"{marker} has format {stored['format']}, and this version reads up to "
                    f"{FORMAT}: upgrade kernelsteps"
                )
            if stored["format"] == 1:
                return cls(json.loads(_FIRST_RELEASE.read_bytes()))
            record = cls({**stored["files"]}, {**stored["earlier"]})
            if all({"", ".."}.isdisjoint(file.split("/")) for file in record.originals):
                return record
        except (ValueError, KeyError, TypeError):
            pass
        raise SetupError(
            f"{marker} is damaged: delete it and run `kernelsteps init` on its folder, "
            "which keeps your edits"
        )

    def encode(self) -> bytes:
        """The marker's contents."""
        stored = {"format": FORMAT, **asdict(self)}
        return json.dumps(stored, indent=1, sort_keys=True).encode() + b"\n"

    @property
    def originals(self) -> dict[str, str]:
        """For each file, the digest of the version that the reader began with."""
        return self.files | self.earlier

    def outdated(self, root: Path, package: Path) -> list[str]:
        """The files at `root` that the package has changed or dropped since `init` last ran."""
        return [
            file
            for file, written in self.files.items()
            if file != "pytest.ini"
            and "/exercises/" not in file  # `init` makes these two kinds, and does not copy them
            and (ours := digest_in(package, file)) != written
            and digest_in(root, file) not in (None, ours)
        ]

    def edited_and_dropped(self, root: Path, package: Path) -> list[str]:
        """The files at `root` that the reader has changed, and that the package no longer has."""
        return [
            file
            for file, original in self.originals.items()
            if file.endswith((".cu", ".cuh"))
            and digest_in(package, file) is None
            and digest_in(root, file) not in (None, original)
        ]
