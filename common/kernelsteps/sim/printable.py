"""Keep the text of a source file, a kernel or a file's name from steering a terminal."""

import re
import unicodedata
from typing import Any, TextIO

_UNUSUAL = re.compile(r"[^\t\n -~]")
_HIDDEN = ("Cc", "Cf", "Cs")  # Unicode's control, format and surrogate characters
_UNDECODED = range(0xDC80, 0xDD00)  # how Python holds the bytes of a name that it cannot decode


def _visible(match: re.Match[str]) -> str:
    character = match[0]
    if ord(character) in _UNDECODED:
        return f"\\x{ord(character) - 0xDC00:02x}"
    return ascii(character)[1:-1] if unicodedata.category(character) in _HIDDEN else character


def printable(text: str) -> str:
    r"""The text with each control character spelled out. Tabs and the ends of lines stay.

    >>> print(printable("größer \x1b[2J"))
    größer \x1b[2J
    """
    return _UNUSUAL.sub(_visible, text.replace("\r\n", "\n"))


class PlainStream:
    """Stands in for a stream to which somebody else's code prints."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        """Pass the text on, with its control characters spelled out."""
        self._stream.write(printable(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
