"""What a kernel's source says about its parameters, where that is plain enough to read."""

import re
from dataclasses import dataclass

from kernelsteps.runtime.dtypes import DType
from kernelsteps.sim.comments import without_comments

# For a pointer to each of these: the type that it needs, and those that are surely a slip. Bytes,
# and halves in pairs as words, are passed on purpose.
_WIDE = ("float64", "int64", "uint64")
_POINTEES = {
    "float": ("float32", (*_WIDE, "float16", "bfloat16", "int32")),
    "double": ("float64", ("float32", "float16", "bfloat16", "int32", "int64")),
    "int": ("int32", _WIDE),
    "unsigned": ("uint32", _WIDE),
    "unsigned int": ("uint32", _WIDE),
    "half": ("float16", (*_WIDE, "float32", "bfloat16")),
    "__half": ("float16", (*_WIDE, "float32", "bfloat16")),
}


@dataclass(frozen=True)
class Declared:
    """One parameter of a kernel, as its source declares it."""

    name: str
    pointee: str  # "" unless it is a pointer
    read_only: bool = False  # whether it points to const

    def refuses(self, dtype: DType) -> str | None:
        """Why an array of this type is a mistake here, if it is."""
        needed, slips = _POINTEES.get(self.pointee, ("", ()))
        if dtype.name not in slips:
            return None
        return (
            f"is an array of {dtype}, but the kernel takes a {self.pointee}*: convert it to "
            f"{needed}, or view it as that if its bytes are meant"
        )


def declared(code: str, kernel: str) -> list[Declared]:
    """Each parameter, or none at all if macros hide them."""
    bare = re.sub(r"\b(volatile|__restrict__)\b", " ", without_comments(code))
    bare = re.sub(r"(\w+)\s*\[\w*\]", r"* \1", bare)  # as a parameter, x[] means *x
    bare = re.sub(r"<[\w\s,:]*>", "", bare)  # a template's arguments may have commas
    lists = re.findall(rf"\b{re.escape(kernel)}\s*\(([\w\s,*:]*)\)\s*\{{", bare)
    if len(lists) != 1:
        return []
    parameters = [_parameter(text) for text in lists[0].split(",")]
    return [one for one in parameters if one] if all(parameters) else []


def _parameter(text: str) -> Declared | None:
    read_only = bool(re.search(r"\bconst\b.*\*", text, re.DOTALL))
    match = re.fullmatch(r"(.*[\s*])(\w+)", " ".join(re.sub(r"\bconst\b", " ", text).split()))
    return match and Declared(match[2], match[1].rpartition("*")[0].strip(), read_only)
