"""Reduce a file to the plain C++ declarations that the parser reads reliably.

The parser sees a file before the preprocessor has run, and one macro that stands for a function
can make it lose its way for good. So it is shown no directives, no attributes, no macros that
stand alone, and no function's body. All that remains is where it was in the file.
"""

from collections.abc import Iterator, Sequence

from kernelsteps.runtime.loading.macros import Macros
from kernelsteps.runtime.loading.tokens import Token

ON_DEVICE = frozenset({"__global__", "__device__", "__constant__", "__shared__", "__managed__"})
_QUALIFIERS = ON_DEVICE | {
    "__host__",
    "__forceinline__",
    "__noinline__",
    "__inline__",
    "__restrict__",
    "__restrict",
    "__grid_constant__",
}
_ATTRIBUTES = {
    "__launch_bounds__",
    "__cluster_dims__",
    "__block_size__",
    "__maxnreg__",
    "__align__",
    "__attribute__",
    "__declspec",
    "alignas",
    "_Pragma",
}
_BEFORE_BODY = (")", "const", "noexcept")
_BEFORE_DECLARATION = (";", "{", "}")


def _one_branch(tokens: Sequence[Token]) -> Iterator[Token]:
    """The code, without the `#else` of any `#if` whose first branch leaves a bracket open."""
    depth = 0
    conditions: list[tuple[int, bool]] = []  # the depth at each open #if, and whether it is skipped
    for token in tokens:
        if token.command.startswith("if"):
            conditions.append((depth, False))
        elif token.command.startswith("el") and conditions:
            conditions[-1] = conditions[-1][0], conditions[-1][0] != depth
        elif token.command == "endif" and conditions:
            conditions.pop()
        elif token.kind != "directive" and not any(skipped for _, skipped in conditions):
            depth += (token.text in ("(", "{")) - (token.text in (")", "}"))
            yield token


def _closers(code: Sequence[Token]) -> dict[int, int]:
    """For the index of each bracket that is closed, that of its partner."""
    closers = {}
    for opening, closing in ("()", "{}"):
        opened = []
        for index, token in enumerate(code):
            if token.text == opening:
                opened.append(index)
            elif token.text == closing and opened:
                closers[opened.pop()] = index
    return closers


def _is_qualifier(word: str, macros: Macros) -> bool:
    if word not in macros or word in macros.with_parameters:
        return word in _QUALIFIERS
    meaning = {one for one in macros.expanded([word]) if one not in macros}
    return bool(meaning & (_QUALIFIERS | _ATTRIBUTES)) or meaning <= {"inline", "static"}


def _shown(text: str, code: Sequence[Token], macros: Macros) -> Iterator[Token]:
    closers, index, previous = _closers(code), 0, ";"
    while index < len(code):
        token, index = code[index], index + 1
        if token.kind == "word" and index in closers and code[index].text == "(":
            last, after = code[closers[index]], closers[index] + 1
            following = code[after] if after < len(code) else Token("sign", ";", len(text))
            is_macro = token.text in macros.with_parameters
            stands_alone = (
                (is_macro or token.text.isupper())
                and previous in _BEFORE_DECLARATION
                and following.text not in ("{", ":")
                and (following.text == ";" or "\n" in text[last.end : following.start])
            )
            if stands_alone:
                yield Token("word", "_", token.start)  # a statement, wherever it stands
                token, index = Token("sign", ";", last.start), after
            elif token.text in _ATTRIBUTES or (is_macro and following.kind == "word"):
                index = after
                continue
        if _is_qualifier(token.text, macros):
            continue
        if token.text == "{" and previous in _BEFORE_BODY:
            index = closers.get(index - 1, index)
        previous = token.text
        yield token


def skeleton(text: str, tokens: Sequence[Token], macros: Macros) -> bytes:
    """With one byte for each character of the text."""
    shown = bytearray(b" " * len(text))
    for token in _shown(text, list(_one_branch(tokens)), macros):
        shown[token.start : token.end] = token.text.encode("ascii", "replace")
    return bytes(shown)
