"""The structs that kernels take: each is declared once, and the compiler checks every field."""

import re
import struct
from collections.abc import Iterator, Mapping, Sequence

# For each type of field, its code in the struct module, and what kernelsteps_kind says of it.
_TYPES = {
    "bool": ("?", "i"),
    "uint8": ("B", "i"),
    "int32": ("i", "i"),
    "uint32": ("I", "i"),
    "int64": ("q", "i"),
    "float32": ("f", "f"),
    "float64": ("d", "f"),
    "pointer": ("Q", "p"),
    "TensorMap": ("128s", "i"),
}
_MOST_ALIGNMENT = 64  # a TensorMap's
_KINDS = """\
template <typename T> constexpr char kernelsteps_kind = 'i';
template <> constexpr char kernelsteps_kind<float&> = 'f';
template <> constexpr char kernelsteps_kind<double&> = 'f';
template <typename T> constexpr char kernelsteps_kind<T*&> = 'p';
"""


class Struct:
    """A CUDA struct's fields, in order. Neighbours of one type may share a key, as in "rows cols".

    A type is a name such as "int32", an array such as "float32[16]", or another Struct. `pack`
    takes a value for each field: a number, an address, or the bytes of an array or an inner struct.
    """

    def __init__(self, name: str, fields: Mapping[str, "str | Struct"], alignment: int = 1) -> None:
        self.name, self.alignment = name, alignment
        self._fields: list[tuple[str, str | Struct, int, int]] = []  # with offset and size
        codes = "<"
        for names, kind in fields.items():
            code, boundary = _code_and_alignment(kind)
            size = struct.calcsize(code)
            self.alignment = max(self.alignment, boundary)
            codes += "x" * (-struct.calcsize(codes) % boundary)
            for field in names.split():
                self._fields.append((field, kind, struct.calcsize(codes), size))
                codes += code
        packer = struct.Struct(codes + "x" * (-struct.calcsize(codes) % self.alignment))
        self.size: int = packer.size
        self.pack = packer.pack

    def claims(self) -> Iterator[tuple[str, str]]:
        """What must hold of the struct in CUDA, each as a C++ condition and in words."""
        for field, kind, offset, size in self._fields:
            # NVRTC has no offsetof. This is how CUDA's own headers define it.
            member = f"((({self.name}*)0)->{field})"
            condition = f"__INTADDR__(&{member}) == {offset} && sizeof{member} == {size}"
            if isinstance(kind, Struct):
                yield from kind.claims()
            else:
                element, length = _element_and_length(kind)
                if length:
                    member += "[0]"
                    condition += f" && sizeof({member}) == {size // length}"
                condition += f" && kernelsteps_kind<decltype({member})> == '{_TYPES[element][1]}'"
            wanted = kind.name if isinstance(kind, Struct) else kind
            yield condition, f"{self.name}::{field} must be {wanted}, at byte {offset}"
        yield f"sizeof({self.name}) == {self.size}", f"{self.name} must have {self.size} bytes"


def _element_and_length(kind: str) -> tuple[str, int | None]:
    array = re.fullmatch(r"(\w+)\[(\d+)\]", kind)
    return (array[1], int(array[2])) if array else (kind, None)


def _code_and_alignment(kind: str | Struct) -> tuple[str, int]:
    if isinstance(kind, Struct):
        return f"{kind.size}s", kind.alignment
    element, length = _element_and_length(kind)
    code = _TYPES[element][0]
    size = struct.calcsize(code)
    return f"{length * size}s" if length else code, min(size, _MOST_ALIGNMENT)


def assertions(structs: Sequence[Struct]) -> str:
    """C++ for the end of a kernel's file. It adds no code, and fails if a struct is otherwise."""
    claims = dict(claim for one in structs for claim in one.claims())
    lines = (f'static_assert({condition}, "{words}");\n' for condition, words in claims.items())
    return _KINDS + "".join(lines) if structs else ""
