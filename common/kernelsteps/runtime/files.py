"""Write files so that a full disk, or any other failure, leaves each whole or as it was."""

import contextlib
import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Put `path` in an OSError, which for a failed write names no file, or only a draft."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None


def write_together(contents: Mapping[Path, bytes]) -> None:
    """Replace each file in one step, and none until all have found room on the disk."""
    drafts = {path: path.with_name(f".kernelsteps-{uuid.uuid4().hex}.tmp") for path in contents}
    try:
        for path, draft in drafts.items():
            with _naming(path):
                draft.write_bytes(contents[path])
            with contextlib.suppress(OSError):  # a new file, or a file system without permissions
                shutil.copymode(path, draft)
        for path, draft in drafts.items():
            with _naming(path):
                draft.replace(path)
    finally:
        for draft in drafts.values():
            with contextlib.suppress(OSError):
                draft.unlink()


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` in one step. If anything fails, the old file stays as it was."""
    write_together({path: content})


def lock(descriptor: int) -> None:
    """Wait until no other process holds this open file or folder, and hold it until it closes."""
    with contextlib.suppress(OSError):  # some network file systems have no locks
        fcntl.flock(descriptor, fcntl.LOCK_EX)


def append_line(path: Path, line: bytes) -> None:
    """Add a line with its newline, whole or not at all. An empty one only makes the file."""
    with _naming(path), path.open("a+b", buffering=0) as file:
        lock(file.fileno())  # or taking back half a line could take another writer's with it
        size = file.seek(0, os.SEEK_END)
        if size and line and os.pread(file.fileno(), 1, size - 1) != b"\n":
            line = b"\n" + line
        try:
            while line:
                line = line[file.write(line) :]
            os.fsync(file.fileno())  # a network file system reports a full disk only now
        except BaseException:
            file.truncate(size)
            raise
