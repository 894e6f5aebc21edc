"""Hand paths to NVRTC so that it opens the right files, whatever their folders are called.

NVRTC takes a path as the file system's bytes, and writes it into the PTX. There the assembler
stumbles over a double quote, so a folder with one in its name goes by /proc/self/fd/N meanwhile.
"""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

_PATH_OPTION = re.compile(r"(\s*(?:-I|--include-path|-include|--pre-include)[= ]*)(.*)", re.DOTALL)
_QUOTED_FOLDER = re.compile(rb'.*"[^/]*/', re.DOTALL)


def in_quotes(path: bytes) -> bytes:
    """The path as it stands between the quotes of a string, in PTX or in C."""
    return re.sub(rb'[^ -~]|["\\]', lambda match: b"\\%03o" % match[0][0], path)


class Paths:
    """The paths of one compilation. Close it when that has ended."""

    def __init__(self) -> None:
        self._descriptors: dict[bytes, int] = {}  # of the folders that have an alias

    def close(self) -> None:
        """Give up the aliases."""
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def _alias(self, folder: bytes) -> bytes:
        if folder not in self._descriptors:
            self._descriptors[folder] = os.open(folder, os.O_PATH | os.O_DIRECTORY)
        return b"/proc/self/fd/%d/" % self._descriptors[folder]

    def encoded(self, path: str) -> bytes:
        """What NVRTC is to call this file or folder."""
        given = os.fsencode(path)
        with contextlib.suppress(OSError):  # a folder that is not there will not be in the PTX
            whole = bytes(Path(path).absolute())
            if folder := _QUOTED_FOLDER.match(whole + b"/"):
                return self._alias(folder[0]) + whole[folder.end() :]
        return given

    def options(self, options: Sequence[str]) -> Iterator[bytes]:
        """Each option as bytes. What is no path is source text, such as a macro, and so UTF-8."""
        path_follows = False
        for option in options:
            match = _PATH_OPTION.fullmatch(option)
            if match or path_follows:
                flag, path = match.groups() if match else ("", option)
                # A header that is not in the working directory is looked for by its name.
                exists = os.path.exists(path)  # noqa: PTH110 (to Path, "" exists)
                yield flag.encode() + (self.encoded(path) if exists else os.fsencode(path))
            else:
                yield option.encode()
            path_follows = bool(match and not match[2])

    def restored(self, output: bytes, quoted: bool = False) -> bytes:
        """A log with the folders' real names again, or PTX, in which they are `quoted`."""
        for folder in self._descriptors:
            output = output.replace(self._alias(folder), in_quotes(folder) if quoted else folder)
        return output
