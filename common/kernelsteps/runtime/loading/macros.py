"""What a program's macros may expand to, whichever of their definitions is in force."""

import re
from collections.abc import Iterable

from kernelsteps.runtime.loading.tokens import Token, spellings

_TEMPLATE_HEAD = re.compile(r"\btemplate < [^{;]*")


class Macros:
    """Gathered from every `#define` among some tokens."""

    def __init__(self, tokens: Iterable[Token]) -> None:
        self._bodies: dict[str, frozenset[str]] = {}
        self._heads: dict[str, frozenset[str]] = {}
        self.with_parameters: set[str] = set()
        self.definitions: list[tuple[str, list[Token]]] = []  # each name, and what follows it
        for token in tokens:
            if token.command == "define" and len(parts := token.parts) > 1:
                self._define(parts[1], parts[2:])

    def _define(self, name: Token, rest: list[Token]) -> None:
        self.definitions.append((name.text, rest))
        body = spellings(rest)
        if rest and rest[0].text == "(" and rest[0].start == name.end:
            self.with_parameters.add(name.text)
            end = next((index for index, token in enumerate(rest) if token.text == ")"), 0)
            body = spellings(rest[end + 1 :]) - {
                one.text for one in rest[:end] if one.kind == "word"
            }
        elif any(token.kind == "literal" for token in rest):
            body |= {"0"}  # so that `#define N 4` does not look empty
        self._bodies[name.text] = self._bodies.get(name.text, frozenset()) | body
        if heads := _TEMPLATE_HEAD.findall(" ".join(token.text for token in rest)):
            known = self._heads.get(name.text, frozenset())
            self._heads[name.text] = known.union(*map(str.split, heads))

    def template_heads(self, words: Iterable[str]) -> frozenset[str]:
        """Of the templates that these words' macros define, the words before their bodies."""
        heads = (self._heads.get(word, ()) for word in self.expanded(words))
        return frozenset(word for head in heads for word in head)

    def __contains__(self, name: str) -> bool:
        return name in self._bodies

    def expanded(self, words: Iterable[str]) -> frozenset[str]:
        """These words and signs, with all that the macros among them can bring."""
        found = set(words)
        pending = list(found & self._bodies.keys())
        while pending:
            new = self._bodies[pending.pop()] - found
            found |= new
            pending += new & self._bodies.keys()
        return frozenset(found)
