"""Keep compiled kernels on disk. A cache that is damaged or cannot be written only costs time."""

import contextlib
import io
import os
import zipfile
import zlib
from pathlib import Path

from platformdirs import user_cache_path

from kernelsteps.runtime.files import write_atomically
from kernelsteps.runtime.nvrtc import Output

FORMAT = 1


def folder() -> Path:
    """Where entries go. KERNELSTEPS_CACHE_DIR overrides the platform's usual place."""
    return Path(os.environ.get("KERNELSTEPS_CACHE_DIR") or user_cache_path("kernelsteps"))


def _path(key: str) -> Path:
    return folder() / f"v{FORMAT}-{key}.zip"


def read(key: str) -> Output | None:
    """The entry, if it is there and whole. A zip file has a checksum for each of its parts."""
    try:
        with zipfile.ZipFile(_path(key)) as entry:
            return Output(
                entry.read("log").decode(), entry.read("ptx").decode(), entry.read("cubin")
            )
    except (OSError, EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error):
        return None


def write(key: str, output: Output) -> None:
    """Store an entry. Several processes may do so at once."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as entry:
        entry.writestr("log", output.log)
        entry.writestr("ptx", output.ptx)
        entry.writestr("cubin", output.cubin)
    with contextlib.suppress(OSError):
        folder().mkdir(parents=True, exist_ok=True)
        write_atomically(_path(key), content.getvalue())
