"""Find the kernel that a reader means by a name such as "gemm", "fast::gemm" or "gemm<128, 8>"."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kernelsteps.runtime.errors import CompileError
from kernelsteps.runtime.loading.signature import Aliases, Declared, Signature
from kernelsteps.runtime.loading.tokens import tokenize


class Match(NamedTuple):
    """The definitions of one qualified name. Overloads and branches of an `#if` make several."""

    signatures: list[Signature]
    arguments: str  # a template's, with their angle brackets
    in_full: bool  # whether the name had all of its namespaces

    @property
    def is_plain(self) -> bool:
        """Whether no template has a part in it."""
        return not self.arguments and all(one.template is None for one in self.signatures)

    @property
    def expression(self) -> str:
        """The C++ for the kernel. A template without arguments takes its defaults."""
        is_template = all(one.template is not None for one in self.signatures)
        return "::".join(self.signatures[0].path) + (self.arguments or "<>" * is_template)

    def parameters(self, aliases: Aliases) -> tuple[Declared, ...]:
        """None at all, unless the definitions agree."""
        found = {one.parameters_for(_split(self.arguments), aliases) for one in self.signatures}
        return found.pop() if len(found) == 1 else ()


def _split(arguments: str) -> list[str]:
    """["float", "Tile<8, 8>"] for "<float, Tile<8, 8>>"."""
    pieces, depth, start = [], 0, 1
    for token in tokenize(arguments):
        depth += (token.text in "<({") - (token.text in ">)}")
        if depth == 0 or (depth == 1 and token.text == ","):
            pieces.append(arguments[start : token.start].strip())
            start = token.end
    return pieces


def match(name: str, signatures: Iterable[Signature], filename: str) -> Match | None:
    """The namespaces may be left out of the name, as long as it still means one kernel."""
    head, bracket, rest = name.strip().removeprefix("&").partition("<")
    path = tuple(part.strip() for part in head.strip().removeprefix("::").split("::"))
    ending = [one for one in signatures if one.path[-len(path) :] == path]
    exact = [one for one in ending if one.path == path]
    found = exact if exact or head.strip().startswith("::") else ending
    if len({one.path for one in found}) > 1:
        raise CompileError(
            f"{filename} has several kernels named {name!r}. Give one of these:{listed(found)}"
        )
    return Match(found, bracket + rest, bool(exact)) if found else None


def symbols_for(name: str, symbols: Iterable[str]) -> list[str]:
    """Those whose qualified name ends with this one."""
    return [one for one in symbols if f"::{in_source(one)}".endswith(f"::{name}")]


def listed(kernels: Iterable[object]) -> str:
    """One on each line, since a template's has commas."""
    return "".join(f"\n    {name}" for name in dict.fromkeys(map(str, kernels)))


def unknown(filename: str, name: str, kernels: Sequence[object]) -> CompileError:
    """The refusal of a wrong name, with the right ones."""
    others = f"It has:{listed(kernels)}" if kernels else "It has no __global__ function at all"
    return CompileError(f"{filename} has no kernel named {name!r}. {others}")


def in_source(symbol: str) -> str:
    """A kernel's qualified name without its template's arguments, as far as a symbol shows it.

    >>> in_source("_ZN4fast4gemmILi8EEEvPf"), in_source("_Z5scalePf"), in_source("plain")
    ('fast::gemm', 'scale', 'plain')
    """
    if not (start := re.match("_Z(N?)L?", symbol)):
        return symbol
    parts: list[str] = []
    rest = symbol[start.end() :]
    while (length := re.match(r"L?(\d+)", rest)) and (start[1] or not parts):
        end = length.end() + int(length[1])
        parts.append(rest[length.end() : end])
        rest = rest[end:]
    return "::".join(part for part in parts if not part.startswith("_GLOBAL__N")) or symbol
