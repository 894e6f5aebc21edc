"""Turn Python values into the bytes that a kernel's parameters expect."""

import math
import struct
from collections.abc import Sequence

import numpy as np

from kernelsteps.runtime.kernel import Kernel, Parameter
from kernelsteps.runtime.views import View


def pack(kernel: Kernel, values: Sequence[object]) -> list[bytes]:
    """Python numbers take their parameter's width. Whatever has a width of its own must match."""
    if len(values) != len(kernel.parameters):
        raise TypeError(
            f"{kernel.title} takes {len(kernel.parameters)} arguments, but was given {len(values)}"
        )
    return [
        _pack_one(f"{kernel.title}: argument {index}", value, parameter)
        for index, (value, parameter) in enumerate(zip(values, kernel.parameters, strict=True))
    ]


def _pack_one(label: str, value: object, parameter: Parameter) -> bytes:
    kind, size = parameter.kind, parameter.size
    fits = True
    if isinstance(value, bytes):
        given, packed = f"{len(value)} bytes", value
    elif isinstance(value, View) or value is None:
        given, packed = "a pointer", struct.pack("<Q", 0 if value is None else value.pointer)
        fits = kind != "float"
    elif isinstance(value, np.generic | np.ndarray):
        given, packed = f"a NumPy {value.dtype.name}", value.tobytes()
        fits = value.dtype.kind not in {"float": "iub", "integer": "f"}.get(kind, "")
    elif isinstance(value, int) and kind in ("integer", "bits"):
        if not -(2 ** (8 * size - 1)) <= value < 2 ** (8 * size):
            raise ValueError(f"{label} is {value}, which does not fit its parameter's {size} bytes")
        return value.to_bytes(size, "little", signed=value < 0)
    elif isinstance(value, int | float) and kind in ("float", "bits") and size in (4, 8):
        try:
            return struct.pack("<f" if size == 4 else "<d", float(value))
        except OverflowError:
            return struct.pack("<f" if size == 4 else "<d", math.inf if value > 0 else -math.inf)
    else:
        given, packed = f"a Python {type(value).__name__}", b""
    if fits and len(packed) == size:
        return packed
    wanted = {"float": "a float", "integer": "an integer", "bits": "a value"}
    scalar = {"float": f"np.float{8 * size}(x)", "integer": f"np.int{8 * size}(x)"}
    pointer = " or a pointer" * parameter.takes_pointer
    raise TypeError(
        f"{label} is {given}, but its parameter is {wanted.get(kind, 'a struct or half')} of "
        f"{size} bytes{pointer}: pass {scalar.get(kind, 'a NumPy scalar or record of that size')}"
        + " or an array"
        * bool(pointer)
    )
