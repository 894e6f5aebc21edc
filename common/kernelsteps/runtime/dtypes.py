"""One name for an element type, whichever library it comes from."""

import contextlib
import functools
import sys
from dataclasses import dataclass
from typing import Any, cast

import numpy as np


@dataclass(frozen=True)
class DType:
    """An element type. Those that no kernel of ours can take have no C name."""

    name: str
    size: int
    c_name: str = ""

    def __str__(self) -> str:
        return self.name

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        """NumPy's and CuPy's object for it."""
        if self == BFLOAT16 or self in FP8:
            import ml_dtypes

            return cast(np.dtype[Any], np.dtype(getattr(ml_dtypes, self.library_name)))
        return np.dtype(self.name)

    @property
    def library_name(self) -> str:
        """What torch and NumPy call it."""
        return _LIBRARY_NAMES.get(self.name, self.name)


FLOAT64 = DType("float64", 8, "double")
FLOAT32 = DType("float32", 4, "float")
FLOAT16 = DType("float16", 2, "__half")
BFLOAT16 = DType("bfloat16", 2, "__nv_bfloat16")
INT64 = DType("int64", 8, "int64_t")
INT32 = DType("int32", 4, "int")
INT16 = DType("int16", 2, "short")
INT8 = DType("int8", 1, "int8_t")
UINT8 = DType("uint8", 1, "uint8_t")
FP8_E4M3 = DType("fp8_e4m3", 1, "E4M3")
FP8_E5M2 = DType("fp8_e5m2", 1, "E5M2")

FLOATS = (FLOAT64, FLOAT32, FLOAT16, BFLOAT16)
FP8 = (FP8_E4M3, FP8_E5M2)
ALL = (*FLOATS, INT64, INT32, INT8)  # that the elementwise kernels take

_LIBRARY_NAMES = {FP8_E4M3.name: "float8_e4m3fn", FP8_E5M2.name: "float8_e5m2"}
BY_NAME = {
    name: dtype for dtype in (*ALL, INT16, UINT8, *FP8) for name in (dtype.name, dtype.library_name)
}
BY_NAME |= {"fp32": FLOAT32, "fp16": FLOAT16, "bf16": BFLOAT16}


@functools.lru_cache(maxsize=256)
def of(dtype: Any) -> DType:
    """The type for a NumPy or torch dtype."""
    name = str(dtype).removeprefix("torch.")  # a byte-swapped float32 reads ">f4", and is unknown
    return BY_NAME.get(name) or DType(name, dtype.itemsize)


def parse(operator: str, given: object, name: str = "dtype") -> DType:
    """The type that a `dtype=` argument names."""
    if isinstance(given, DType):
        return given
    if isinstance(given, str) and given in BY_NAME:
        return BY_NAME[given]
    if (torch := sys.modules.get("torch")) and isinstance(given, torch.dtype):
        return of(given)
    if given is not None:  # which NumPy would take for float64
        with contextlib.suppress(TypeError, ValueError, SyntaxError):
            return of(np.dtype(given))  # type: ignore[call-overload]
    raise TypeError(
        f"{operator}: {name} is {given!r}, but must be a NumPy or torch dtype, or a name such as "
        "'float16'"
    )


def listed(dtypes: "tuple[DType, ...] | list[DType]") -> str:
    """Such as "float32, float16 or int8", for a message."""
    *most, last = map(str, dtypes)
    return f"{', '.join(most)} or {last}" if most else last
