"""List the declarations of one file, each with its names and the side that it belongs to."""

import bisect
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from tree_sitter import Node

from kernelsteps.runtime.loading import syntax
from kernelsteps.runtime.loading.macros import Macros
from kernelsteps.runtime.loading.signature import Signature, signature_of
from kernelsteps.runtime.loading.skeleton import ON_DEVICE, skeleton
from kernelsteps.runtime.loading.tokens import Token, spellings

# "either" is for types, constants and constexpr functions. "using" opens a namespace, and
# "stray" is text that declares nothing, such as a slip of the hand.
Side = Literal[
    "kernel", "device", "device variable", "either", "host", "using", "assertion", "stray"
]

_TYPE_WORDS = {"struct", "class", "union", "enum", "typedef", "using", "constexpr"}
_TYPE_NODES = (
    *syntax.CLASSES,
    "enum_specifier",
    "type_definition",
    "alias_declaration",
    "namespace_alias_definition",
    "using_declaration",
    "concept_definition",
)
_DECLARATIONS = ("function_definition", "declaration", "template_instantiation")
_OF_A_VARIABLE = {"static", "extern", "inline", "thread_local", "const", "volatile"}
_SIZED_INTEGER = re.compile(r"u?int(8|16|32|64|ptr)_t")


@dataclass(eq=False)
class Declaration:
    """One that stands directly in a namespace. Without names, it is an operator or a macro's."""

    tokens: Sequence[Token]
    side: Side
    names: frozenset[str] = frozenset()
    signature: Signature | None = None  # of a kernel that is defined here
    edits: dict[Token, str] = field(default_factory=dict)  # what makes it device code alone
    included: Sequence[Token] = ()  # the text of its `inner_includes`


class Outline:
    """The declarations of a file in order, and the names of the namespaces that it opens."""

    def __init__(self, text: str, tokens: Sequence[Token], macros: Macros) -> None:
        self._tokens, self._macros = tokens, macros
        self._starts = [token.start for token in tokens]
        self.namespaces: set[str] = set()
        root = syntax.parse(skeleton(text, tokens, macros))
        self.declarations = list(self._within(root, 0, (), unmangled=False))

    def _between(self, start: int, end: int) -> Sequence[Token]:
        first, last = (bisect.bisect_left(self._starts, offset) for offset in (start, end))
        return self._tokens[first:last]

    def _pieces(self, parent: Node, start: int) -> Iterator[tuple[Node, int]]:
        """Each child, and where it starts together with what the skeleton left out before it."""
        for node in parent.children:
            if node.type not in ("{", "}"):
                yield node, start
            start = node.end_byte

    def _within(
        self, parent: Node, start: int, scope: tuple[str, ...], unmangled: bool
    ) -> Iterator[Declaration]:
        for node, first in self._pieces(parent, start):
            body = node.child_by_field_name("body")
            in_c = unmangled
            if node.type == "linkage_specification":
                in_c = syntax.text_of(node.child_by_field_name("value")) == '"C"'
            if body and body.type == "declaration_list":
                name = syntax.text_of(node.child_by_field_name("name")).replace(" ", "")
                inner = tuple(filter(None, name.split("::")))
                self.namespaces.update(inner)
                yield from self._within(body, body.start_byte, (*scope, *inner), in_c)
            elif spellings(self._between(first, node.end_byte)) != {";"}:
                found = self._declaration(node, first, scope, in_c)
                if found.side == "host" and node.has_error and "(" not in spellings(found.tokens):
                    found.side = "stray"
                yield from self._apart(found, node, first) if found.side == "host" else [found]

    def _apart(self, whole: Declaration, node: Node, start: int) -> list[Declaration]:
        """The type and the host's variable of `struct P {...} p;`. Any other stays whole."""
        specifier = node.child_by_field_name("type")
        if not specifier or not specifier.child_by_field_name("body"):
            return [whole]
        if not (names := frozenset(syntax.declared_names(specifier))):
            return [whole]
        tokens = self._between(start, specifier.end_byte)
        before = self._between(start, specifier.start_byte)
        edits = erased([token for token in before if token.text in _OF_A_VARIABLE])
        edits |= self._member_edits(specifier) | {tokens[-1]: "};"}
        return [
            Declaration(tokens, "either", names, edits=edits),
            Declaration(whole.tokens[len(tokens) :], "host", whole.names - names),
        ]

    def _head(self, node: Node, start: int) -> frozenset[str]:
        """The words before a declaration's body or value, with what their macros bring."""
        rest = syntax.body_or_value(syntax.unwrapped(node))
        end = rest.start_byte if rest else node.end_byte
        return self._macros.expanded(spellings(self._between(start, end)))

    def _declaration(
        self, node: Node, start: int, scope: tuple[str, ...], unmangled: bool
    ) -> Declaration:
        tokens, inner = self._between(start, node.end_byte), syntax.unwrapped(node)
        if inner.type == "static_assert_declaration":
            return Declaration(tokens, "assertion")
        if inner.type == "using_declaration" and "namespace" in spellings(tokens):
            return Declaration(tokens, "using")
        if inner.type not in (*_TYPE_NODES, *_DECLARATIONS):
            return Declaration(tokens, self._side_of_unread(tokens))
        names, head = frozenset(syntax.declared_names(inner)), self._head(node, start)
        if inner.type in _TYPE_NODES:
            # The standard names have these, perhaps as another type of the same size.
            standard = names and not scope and all(map(_SIZED_INTEGER.fullmatch, names))
            edits = erased(tokens) if standard else self._member_edits(inner)
            return Declaration(tokens, "either", names, edits=edits)
        if not syntax.function_declarator(inner) or syntax.is_constant_from_name(inner):
            side = _side_of_variable(inner, head)
            return Declaration(tokens, side, names, edits=self._member_edits(inner))
        if "__global__" in head:
            body = syntax.body_or_value(inner)
            plain = body and not any(
                token.kind == "directive" or token.text in self._macros.with_parameters
                for token in self._between(_parameters_start(inner), body.start_byte)
            )
            signature = signature_of(node, scope, unmangled, bool(plain)) if body else None
            return Declaration(tokens, "kernel", names, signature)
        if "__device__" in head:
            return Declaration(tokens, "device", names)
        if "constexpr" in head:
            return Declaration(tokens, "either", names, edits=_for_device(tokens))
        return Declaration(tokens, "host", names)

    def _side_of_unread(self, tokens: Sequence[Token]) -> Side:
        """Of a macro that stands alone, or of what the parser could not read."""
        words = self._macros.expanded(spellings(tokens))
        if "__global__" in words:
            return "kernel"
        if words & ON_DEVICE:
            return "device"
        return "either" if words & _TYPE_WORDS and not words & {"<<<", "void", "return"} else "host"

    def _member_edits(self, declaration: Node) -> dict[Token, str]:
        """Those that take the host's member functions out of a class and of the classes in it."""
        specifier = declaration.child_by_field_name("type") or declaration
        body = specifier.child_by_field_name("body")
        if specifier.type not in syntax.CLASSES or not body:
            return {}
        edits: dict[Token, str] = {}
        for member, start in self._pieces(body, body.start_byte):
            inner, tokens = syntax.unwrapped(member), self._between(start, member.end_byte)
            head = self._head(member, start)
            if inner.type in _TYPE_NODES or not syntax.function_declarator(inner):
                edits |= self._member_edits(inner)
            elif "constexpr" in head and "__device__" not in head:
                edits |= _for_device(tokens)
            elif not head & {"__device__", "default", "delete"}:
                edits |= erased(tokens)
        return edits


def erased(tokens: Sequence[Token]) -> dict[Token, str]:
    """The edits that remove this code. Its conditions and macros stay, since others need them."""
    code = (token for token in tokens if token.kind != "directive" or _is_about_a_loop(token))
    return dict.fromkeys([*code, *inner_includes(tokens)], "")


def inner_includes(tokens: Sequence[Token]) -> Iterator[Token]:
    """Those within brackets. They bring a part of a body or of a table, and no declarations."""
    depth = 0
    for token in tokens:
        depth += (token.text in ("(", "{")) - (token.text in (")", "}"))
        if depth > 0 and token.command == "include":
            yield token


def _is_about_a_loop(directive: Token) -> bool:
    return directive.command == "pragma" and bool(spellings(directive.parts) & {"unroll", "omp"})


def _for_device(tokens: Sequence[Token]) -> dict[Token, str]:
    """As nvcc's --expt-relaxed-constexpr does, let device code call a constexpr function."""
    keywords = [token for token in tokens if token.text == "constexpr"]
    return dict.fromkeys(keywords[:1], "constexpr __device__")


def _parameters_start(function: Node) -> int:
    return (syntax.function_declarator(function) or function).start_byte


def _side_of_variable(declaration: Node, head: frozenset[str]) -> Side:
    if head & ON_DEVICE:
        return "device variable"
    declarators = syntax.layers(declaration.child_by_field_name("declarator"))
    pointers = [one for one in declarators if one.type == "pointer_declarator"]
    constant = "constexpr" in head or syntax.is_const(pointers[-1] if pointers else declaration)
    return "either" if constant else "host"
