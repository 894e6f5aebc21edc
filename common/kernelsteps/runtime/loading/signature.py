"""What a kernel's source says about its name and parameters, where that is plain enough to read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tree_sitter import Node

from kernelsteps.runtime.dtypes import DType
from kernelsteps.runtime.loading import syntax

Aliases = Mapping[str, set[str]]  # for each name, the text of all its definitions

# For a pointer to each of these: the type that it needs, and those that are surely a slip. Bytes,
# and halves in pairs as words, are passed on purpose.
_WIDE = ("float64", "int64", "uint64")
_NARROW = ("float16", "bfloat16", "int16", "uint16")
_POINTEES = {
    "float": ("float32", (*_WIDE, *_NARROW, "int32", "uint32")),
    "double": ("float64", (*_NARROW, "float32", "int32", "uint32", "int64", "uint64")),
    **dict.fromkeys(("int", "int32_t"), ("int32", _WIDE)),
    **dict.fromkeys(("unsigned", "unsigned int", "uint", "uint32_t"), ("uint32", _WIDE)),
    **dict.fromkeys(("half", "__half"), ("float16", (*_WIDE, "float32", "bfloat16"))),
    **dict.fromkeys(("nv_bfloat16", "__nv_bfloat16"), ("bfloat16", (*_WIDE, "float32", "float16"))),
}


@dataclass(frozen=True)
class Declared:
    """One parameter of a kernel, as its source declares it."""

    name: str
    pointee: str  # "" unless it is a pointer
    read_only: bool = False  # whether it points to const
    meanings: frozenset[str] = frozenset()  # the types that `pointee` may stand for

    @property
    def points_to_numbers(self) -> bool:
        """Whether it surely does."""
        return bool(self.meanings) and self.meanings <= _POINTEES.keys()

    def refuses(self, dtype: DType) -> str | None:
        """Why an array of this type is a mistake here, whichever meaning holds, if it is."""
        if not self.points_to_numbers:
            return None
        rules = [_POINTEES[one] for one in self.meanings]
        if not all(dtype.name in slips for _, slips in rules):
            return None
        needed = " or ".join(sorted({own for own, _ in rules}))
        return (
            f"is an array of {dtype}, but the kernel takes a {self.pointee}*: convert it to "
            f"{needed}, or view it as that if its bytes are meant"
        )


@dataclass(frozen=True)
class Signature:
    """A kernel or a template of kernels, as its source defines it."""

    path: tuple[str, ...]  # its namespaces, and then its own name
    unmangled: bool  # whether it is extern "C"
    template: tuple[str, ...] | None  # the names of a template's parameters
    parameters: tuple[Declared, ...]  # none at all if macros hide them

    def __str__(self) -> str:
        name = "::".join(self.path)
        return name if self.template is None else f"{name}<{', '.join(self.template)}>"

    def parameters_for(self, arguments: Sequence[str], aliases: Aliases) -> tuple[Declared, ...]:
        """Those of the template's instance with these arguments."""
        types = dict.fromkeys(self.template or (), "")
        types |= zip(self.template or (), arguments, strict=False)
        pointees = (types.get(one.pointee, one.pointee) for one in self.parameters)
        return tuple(
            replace(one, pointee=pointee, meanings=_meanings(pointee, aliases))
            for one, pointee in zip(self.parameters, pointees, strict=True)
        )


def _meanings(name: str, aliases: Aliases) -> frozenset[str]:
    """A known type is among its own, since its alias may be in a branch that is not taken."""
    reached = {name}
    while new := {one for known in reached for one in aliases.get(known, ())} - reached:
        reached |= new
    return frozenset(one for one in reached if one in _POINTEES or one not in aliases)


def signature_of(
    definition: Node, scope: tuple[str, ...], unmangled: bool, plain: bool
) -> Signature | None:
    """None if it specializes a template. Its parameters are `plain` if no macro may hide some."""
    declarator = syntax.function_declarator(syntax.unwrapped(definition))
    assert declarator
    name, listed = (declarator.child_by_field_name(one) for one in ("declarator", "parameters"))
    template = None
    if definition.type == "template_declaration":
        header = definition.child_by_field_name("parameters")
        template = tuple(map(_template_parameter, header.named_children if header else ()))
    if template == () or not listed or not syntax.name_parts(name):
        return None
    parameters = [_parameter(one) for one in listed.named_children]
    known = tuple(filter(None, parameters)) if plain and all(parameters) else ()
    return Signature((*scope, *syntax.name_parts(name)), unmangled, template, known)


def _template_parameter(parameter: Node) -> str:
    name = parameter.child_by_field_name("declarator") or parameter.child_by_field_name("name")
    inner = list(syntax.layers(name)) or parameter.named_children
    return syntax.text_of(inner[-1] if inner else parameter)


def _parameter(parameter: Node) -> Declared | None:
    layers = list(syntax.layers(parameter.child_by_field_name("declarator")))
    if parameter.has_error or "variadic" in parameter.type or not layers:
        return None
    if not (name := syntax.name_parts(layers[-1])):
        return None
    stars = sum(one.type in ("pointer_declarator", "array_declarator") for one in layers)
    pointee = syntax.text_of(parameter.child_by_field_name("type")) if stars == 1 else ""
    return Declared(name[0], pointee, bool(stars) and syntax.is_const(parameter))
