"""Parse a skeleton with tree-sitter, and answer questions about the nodes of its tree."""

import functools
import re
from collections.abc import Iterator

import tree_sitter_cuda
from tree_sitter import Language, Node, Parser

_NAMES = ("identifier", "type_identifier", "field_identifier", "namespace_identifier")
_WRAPPERS = ("template_declaration", "linkage_specification", "friend_declaration")
CLASSES = ("struct_specifier", "class_specifier", "union_specifier")


@functools.cache
def _language() -> Language:
    return Language(tree_sitter_cuda.language())


def parse(skeleton: bytes) -> Node:
    """The tree's root. What cannot be read becomes a node of the type "ERROR"."""
    return Parser(_language()).parse(skeleton).root_node


def text_of(node: Node | None) -> str:
    """With single spaces."""
    return " ".join((node.text or b"").decode().split()) if node else ""


def unwrapped(node: Node) -> Node:
    """The declaration after any `template <...>`, `extern "C"` or `friend`."""
    while node.type in _WRAPPERS and node.named_children:
        node = node.named_children[-1]
    return node


def layers(declarator: Node | None) -> Iterator[Node]:
    """A declarator and those within it, down to the name: `*f(int)`, then `f(int)`, then `f`."""
    while declarator:
        yield declarator
        if not declarator.type.endswith("declarator") or not declarator.named_children:
            return
        declarator = declarator.child_by_field_name("declarator") or declarator.named_children[-1]


def function_declarator(declaration: Node) -> Node | None:
    """Its name and parameters, if it declares a function and not a pointer to one."""
    found = list(layers(declaration.child_by_field_name("declarator")))
    if found and re.search(r"\boperator\s+\w", text_of(found[-1])):  # a conversion, or `new`
        return found[-1]
    return found[-2] if len(found) > 1 and found[-2].type == "function_declarator" else None


def body_or_value(declaration: Node) -> Node | None:
    """They are not told apart, since the body in `void f() {};` is parsed as a value."""
    declarator = declaration.child_by_field_name("declarator")
    value = declarator.child_by_field_name("value") if declarator else None
    return declaration.child_by_field_name("body") or value


def name_parts(name: Node | None) -> list[str]:
    """["a", "b"] for `a::b<int>`. An operator has no part of its own."""
    if not name:
        return []
    if name.type in _NAMES:
        return [text_of(name)]
    inner = name.child_by_field_name("scope"), name.child_by_field_name("name")
    return [part for one in inner for part in name_parts(one)]


def declared_names(declaration: Node) -> set[str]:
    """The functions, variables, types and enumerators that it introduces or completes."""
    if declaration.type == "using_declaration":
        return set(name_parts(declaration.named_children[-1])[-1:])
    names = set(name_parts(declaration.child_by_field_name("name")))
    for declarator in declaration.children_by_field_name("declarator"):
        *_, innermost = layers(declarator)
        built_in = innermost.type == "primitive_type"  # to the parser, so are uint32_t and its like
        names.update([text_of(innermost)] if built_in else name_parts(innermost))
    specifier = declaration.child_by_field_name("type") or declaration
    body = specifier.child_by_field_name("body")
    if body and specifier.type in (*CLASSES, "enum_specifier"):
        names.update(name_parts(specifier.child_by_field_name("name")))
        enumerators = (one for one in body.named_children if one.type == "enumerator")
        names.update(text_of(one.child_by_field_name("name")) for one in enumerators)
    return names


def is_const(declaration: Node) -> bool:
    """Whether `const` stands directly in this declaration or pointer declarator."""
    qualifiers = (one for one in declaration.children if one.type == "type_qualifier")
    return any(text_of(one) == "const" for one in qualifiers)


def is_constant_from_name(declaration: Node) -> bool:
    """Whether it is as `const int a(b);`, which the parser takes for a function of a type `b`."""
    declarator = declaration.child_by_field_name("declarator")
    listed = declarator.child_by_field_name("parameters") if declarator else None
    if declaration.type != "declaration" or not listed or not is_const(declaration):
        return False
    values = [one.named_children for one in listed.named_children]
    return bool(values) and all(len(parts) == 1 and name_parts(parts[0]) for parts in values)
