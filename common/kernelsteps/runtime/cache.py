"""Keep compiled kernels on disk. A cache that is damaged or cannot be written only costs time."""

import contextlib
import io
import os
import zipfile
import zlib
from pathlib import Path

from kernelsteps.runtime import user_folders
from kernelsteps.runtime.files import write_atomically
from kernelsteps.runtime.nvrtc import Output

FORMAT = 1


def folder() -> Path | None:
    """Where entries go: KERNELSTEPS_CACHE_DIR, or the usual place. Without a home, nowhere."""
    given = os.environ.get("KERNELSTEPS_CACHE_DIR")
    return Path(given) if given else user_folders.cache()


def _name(key: str) -> str:
    return f"v{FORMAT}-{key}.zip"


def read(key: str) -> Output | None:
    """The entry, if it is there and whole. A zip file has a checksum for each of its parts."""
    if not (place := folder()):
        return None
    try:
        with zipfile.ZipFile(place / _name(key)) as entry:
            log, ptx = entry.read("log").decode(), entry.read("ptx").decode()
            symbol = entry.read("symbol").decode() if "symbol" in entry.namelist() else ""
            return Output(log, ptx, entry.read("cubin"), symbol)
    except (OSError, EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error):
        return None


def write(key: str, output: Output) -> None:
    """Store an entry. Several processes may do so at once."""
    if not (place := folder()):
        return
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as entry:
        entry.writestr("log", output.log)
        entry.writestr("ptx", output.ptx)
        entry.writestr("cubin", output.cubin)
        if output.symbol:
            entry.writestr("symbol", output.symbol)
    with contextlib.suppress(OSError):
        place.mkdir(parents=True, exist_ok=True)
        write_atomically(place / _name(key), content.getvalue())
