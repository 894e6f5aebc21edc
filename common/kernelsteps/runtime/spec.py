"""What the host must know of a course file's kernel, to compile it and to launch it."""

from dataclasses import KW_ONLY, dataclass

from kernelsteps.runtime.dtypes import DType
from kernelsteps.runtime.structs import Struct


@dataclass(frozen=True, eq=False)
class KernelSpec:
    """Its sizes are C++ expressions, which the compiler evaluates in the kernel's own file."""

    file: str  # from the top of the course; "name.cu" or "3_name.cu" holds the kernel `name`
    _: KW_ONLY
    block: tuple[str, ...] = ("kThreads",)
    per_block: str | None = None  # the items that a block takes, unless each thread takes one
    shared_bytes: str = "0"  # dynamic
    constants: tuple[str, ...] = ()  # any others that its launcher reads
    structs: tuple[Struct, ...] = ()  # those that its launcher packs
    dependent: bool = False  # whether it waits for the previous kernel by itself, from SM90 on

    @property
    def name(self) -> str:
        """The kernel's name."""
        return self.file.rpartition("/")[2].lstrip("0123456789_").removesuffix(".cu")

    @property
    def expressions(self) -> tuple[str, ...]:
        """All that the compiler must evaluate for a launch."""
        return *self.block, self.per_block or self.block[0], self.shared_bytes, *self.constants


def macro_options(**macros: object) -> tuple[str, ...]:
    """The compiler options that define these. A DType gives its C name, and a bool 0 or 1."""
    options = []
    for name, value in macros.items():
        if isinstance(value, DType):
            value = value.c_name
        options.append(f"-D{name}={int(value) if isinstance(value, bool) else value}")
    return tuple(options)
