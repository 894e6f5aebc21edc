"""Cut source text into the preprocessor's tokens, with each directive as one."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_COMMENT = r"//(?:\\\r?\n|[^\n])*|/\*.*?\*/"
_STRING = r'"(?:\\.|[^"\\\n])*"'
_TOKEN = re.compile(
    rf"""(?P<directive>(?:^|(?<=\*/))[^\S\n]*\#(?!\#)(?:\\\r?\n|{_COMMENT}|{_STRING}|[^\n])*)
    | (?P<comment>{_COMMENT})
    | (?P<literal>(?:u8|[uUL])?R"(?P<fence>[^(\s]*)\(.*?\)(?P=fence)" | {_STRING}
        | '(?:\\.|[^'\\\n])*' | \.?\d(?:[eEpP][+-]|['\w.])*)
    | (?P<word>[\w$]+)
    | (?P<sign>\#\#|<<<|\S)""",
    re.VERBOSE | re.MULTILINE | re.DOTALL,
)


class Token(NamedTuple):
    """A word, a literal, a sign, or a whole directive."""

    kind: str
    text: str
    start: int

    @property
    def end(self) -> int:
        """The offset after its last character."""
        return self.start + len(self.text)

    @property
    def parts(self) -> list["Token"]:
        """Of a directive, the tokens after its `#`."""
        return tokenize(self.text.lstrip()[1:].replace("\\\n", "").replace("\\\r\n", ""))

    @property
    def command(self) -> str:
        """Such as "define" for a directive, and "" for any other token."""
        match = re.match(r"\s*#\s*(\w+)", self.text) if self.kind == "directive" else None
        word = match[1] if match else ""
        return "line" if word.isdigit() else word  # a preprocessor writes `# 12 "file"`


def tokenize(text: str) -> list[Token]:
    """All but the comments.

    >>> [token.text for token in tokenize('#define N 4\\nf("{", N); // done')]
    ['#define N 4', 'f', '(', '"{"', ',', 'N', ')', ';']
    """
    found = (match for match in _TOKEN.finditer(text) if match.lastgroup != "comment")
    return [Token(match.lastgroup or "", match[0], match.start()) for match in found]


def enabled(tokens: Iterable[Token]) -> Iterator[Token]:
    """Without those in an `#if 0`, which need not be code at all."""
    depth = 0  # of the conditions, from the `#if 0` on
    for token in tokens:
        if depth == 1 and token.command.startswith(("el", "endif")):
            depth = 0
        if depth:
            depth += token.command.startswith("if") - (token.command == "endif")
            continue
        yield token
        if token.command == "if" and [part.text for part in token.parts[1:]] == ["0"]:
            depth = 1


def spellings(tokens: Iterable[Token]) -> frozenset[str]:
    """The different words and signs among them."""
    return frozenset(token.text for token in tokens if token.kind in ("word", "sign"))


def rewritten(text: str, replacements: dict[Token, str]) -> str:
    """The text with these tokens replaced. Every line keeps its number."""
    pieces: list[str] = []
    position = 0
    for token in sorted(replacements, key=lambda token: token.start):
        lost_lines = token.text.count("\n") - replacements[token].count("\n")
        pieces += text[position : token.start], replacements[token], "\n" * lost_lines
        position = token.end
    return "".join([*pieces, text[position:]])
