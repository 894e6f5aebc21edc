"""Format text as C's printf does, in no more memory than the text that there is room for."""

import re
import struct
from collections.abc import Callable

_CONVERSION = re.compile(
    r"%([-+ #0]*)(\*|[1-9][0-9]*|)(?:\.(\*|[0-9]*))?(hh?|ll?|z|)([%diuoxXcspfFeEgGaA])"
)
_INT_MAX = 2**31 - 1
_EXACT_DIGITS = 1100  # a double's digits beyond these are all 0, so none of them is rounded


class PrintfArguments:
    """The values of one call, which the compiler has packed, each aligned to its own size."""

    def __init__(self, packed: bytes, string: Callable[[int], str]) -> None:
        self._packed, self._string, self._position = packed, string, 0
        self.count = 0  # of those that have been taken

    def _take(self, code: str) -> int | float:
        size = struct.calcsize(code)
        start = -(-self._position // size) * size
        self._position, self.count = start + size, self.count + 1
        return struct.unpack(code, self._packed[start : start + size].ljust(size, b"\0"))[0]

    def size(self, written: str) -> int:
        """A width or a precision: the next value if it is written as *, or else its digits."""
        if written == "*":
            return int(self._take("i"))
        return min(int(written.lstrip("0")[:11] or 0), _INT_MAX)

    def value(self, length: str, letter: str) -> int | float | str:
        """The next value, for a conversion with this length modifier and letter."""
        if letter in "aA":
            text = re.sub(r"\.?0*p", "p", float(self._take("d")).hex())
            return text if letter == "a" else text.upper()
        if letter in "fFeEgG":
            return self._take("d")
        if letter in "sp":
            pointer = int(self._take("Q"))
            return self._string(pointer) if letter == "s" else hex(pointer) if pointer else "(nil)"
        if letter == "c":
            return chr(int(self._take("I")) % 256)
        bits = {"": 32, "h": 16, "hh": 8}.get(length, 64)
        value = int(self._take("Q" if bits == 64 else "I")) % (1 << bits)
        return value - (value >> bits - 1 << bits) if letter in "di" else value


def _integer(flags: str, width: int, precision: int | None, letter: str, value: int) -> str:
    """Written out, since Python's % differs from C's in its prefixes, signs and zeros."""
    digits = f"{abs(value):{letter if letter in 'oxX' else 'd'}}".lstrip("0")
    digits = digits.zfill(1 if precision is None else precision)
    prefix = ""
    if letter in "di":
        prefix = "-" if value < 0 else next((sign for sign in "+ " if sign in flags), "")
    elif "#" in flags and letter in "xX" and value:
        prefix = f"0{letter}"
    elif "#" in flags and letter == "o" and not digits.startswith("0"):
        prefix = "0"
    if "-" in flags:
        return (prefix + digits).ljust(width)
    if "0" in flags and precision is None:
        return prefix + digits.zfill(width - len(prefix))
    return (prefix + digits).rjust(width)


def _whole_field(
    flags: str, width: int, precision: int | None, letter: str, value: int | float | str
) -> str:
    if isinstance(value, int):
        return _integer(flags, width, precision, letter, value)
    sizes = f"{width or ''}" + ("" if precision is None or letter in "aAcp" else f".{precision}")
    return f"%{flags}{sizes}{'s' if isinstance(value, str) else letter}" % value


def _field(
    flags: str, width: int, precision: int | None, letter: str, value: int | float | str, room: int
) -> str:
    """The first `room` characters of a field, from a smaller field that starts the same."""

    def length(digits: int | None) -> int:
        return len(_whole_field(flags, 0, digits, letter, value))

    most = room + _EXACT_DIGITS
    if precision is not None and precision > most and not isinstance(value, str):
        per_digit = length(most + 1) - length(most)  # 1, or 0 as for inf
        width, precision = max(width - per_digit * (precision - most), 0), most
    if width > room:
        width = min(width, length(precision) + room)
    return _whole_field(flags, width, precision, letter, value)[:room]


def formatted(template: str, arguments: PrintfArguments, room: int) -> str:
    """What printf writes, of which the first `room` characters are right. It takes all values."""

    def convert(match: re.Match[str]) -> str:
        nonlocal room
        flags, written_width, written_precision, length, letter = match.groups()
        if letter == "%":
            return "%"
        width = arguments.size(written_width)
        precision = -1 if written_precision is None else arguments.size(written_precision)
        value = arguments.value(length, letter)
        if room <= 0:
            return ""
        if width < 0:
            flags, width = f"-{flags}", -width
        text = _field(flags, width, None if precision < 0 else precision, letter, value, room)
        room -= len(text)
        return text

    return _CONVERSION.sub(convert, template)
