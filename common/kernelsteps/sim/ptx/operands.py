"""Parse the operands of a PTX instruction."""

import functools
import re
from collections import deque
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from kernelsteps.sim.faults import Unsupported


@dataclass(frozen=True)
class Name:
    """A register, a variable or a label: `%r1`, `tile+16`, `!%p1`."""

    text: str
    offset: int = 0
    negated: bool = False


@dataclass(frozen=True)
class Address:
    """`[%rd1+4]`, or with coordinates `[map, {x, y}]`."""

    base: "Operand"
    coordinates: tuple["Operand", ...] = ()


@dataclass(frozen=True)
class Pair:
    """Two destinations: `%r1|%p1`."""

    first: "Operand"
    second: "Operand"


# A tuple is a vector in braces, or a call's list in brackets.
Operand: TypeAlias = "Name | Address | Pair | int | np.floating[Any] | tuple[Operand, ...]"

_TOKEN = re.compile(r"(?:\d+\.\d*|\d+(?=[eE][-+]?\d))(?:[eE][-+]?\d+)?|[\w%$][\w$.]*|\S", re.ASCII)
_NAME = re.compile(r"[A-Za-z_%$][\w$.]*", re.ASCII)


def number(token: str) -> "int | np.floating[Any]":
    """A literal without its sign. 0f and 0d are followed by a float's bits."""
    try:
        if token[:2] in ("0f", "0F", "0d", "0D"):
            dtype = ">f4" if token[1] in "fF" else ">f8"
            (value,) = np.frombuffer(bytes.fromhex(token[2:]), dtype)
            return value
        if token[:2] not in ("0x", "0X") and re.search("[.eE]", token):
            return np.float64(token)
        digits = token.removesuffix("U")
        return int(digits, 8 if re.fullmatch("0[0-7]+", digits) else 0)
    except ValueError:
        raise Unsupported(f"the operand `{token}`") from None


def _list(tokens: deque[str], closer: str) -> tuple[Operand, ...]:
    items: list[Operand] = []
    while tokens[0] != closer:
        if items and tokens.popleft() != ",":
            raise IndexError
        items.append(_operand(tokens))
    tokens.popleft()
    return tuple(items)


def _operand(tokens: deque[str]) -> Operand:
    token = tokens.popleft()
    if token in ("{", "("):
        return _list(tokens, "}" if token == "{" else ")")
    if token in ("[", "!", "-"):
        match token, _list(tokens, "]") if token == "[" else _operand(tokens):
            case "[", (base,):
                return Address(base)
            case "[", (base, tuple(coordinates)):
                return Address(base, coordinates)
            case "!", Name(text):
                return Name(text, negated=True)
            case "-", int() | np.floating() as value:
                return -value
        raise IndexError
    if not _NAME.fullmatch(token):
        return number(token)
    if tokens[0] == "|":
        tokens.popleft()
        return Pair(Name(token), _operand(tokens))
    offset = 0
    while tokens[0] in ("+", "-"):
        sign, term = tokens.popleft(), _operand(tokens)
        if not isinstance(term, int):
            raise IndexError
        offset += term if sign == "+" else -term
    return Name(token, offset)


@functools.lru_cache(maxsize=4096)
def _single(text: str) -> Operand:
    return Name(text) if _NAME.fullmatch(text) else _parse(text)[0]


def _parse(text: str) -> tuple[Operand, ...]:
    try:
        return _list(deque([*_TOKEN.findall(text), ""]), "")
    except (IndexError, RecursionError):
        raise Unsupported(f"the operands `{' '.join(text.split())}`") from None


def parse(text: str) -> tuple[Operand, ...]:
    """All the operands of one instruction."""
    parts = [part.strip() for part in text.split(",")]
    if all(parts) and not re.search(r"[{(]", text):  # most instructions, and twice as fast
        return tuple(map(_single, parts))
    return _parse(text)
