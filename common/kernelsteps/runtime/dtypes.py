"""One name for an element type, whichever library it comes from."""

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
        if self == BFLOAT16:
            import ml_dtypes

            return cast(np.dtype[Any], np.dtype(ml_dtypes.bfloat16))
        return np.dtype(self.name)


FLOAT64 = DType("float64", 8, "double")
FLOAT32 = DType("float32", 4, "float")
FLOAT16 = DType("float16", 2, "__half")
BFLOAT16 = DType("bfloat16", 2, "__nv_bfloat16")
INT64 = DType("int64", 8, "int64_t")
INT32 = DType("int32", 4, "int")
INT8 = DType("int8", 1, "int8_t")
UINT8 = DType("uint8", 1, "uint8_t")  # only for the bytes of quantized data

FLOATS = (FLOAT64, FLOAT32, FLOAT16, BFLOAT16)
ALL = (*FLOATS, INT64, INT32, INT8)

BY_NAME = {dtype.name: dtype for dtype in (*ALL, UINT8)}
BY_NAME |= {"fp32": FLOAT32, "fp16": FLOAT16, "bf16": BFLOAT16}


@functools.lru_cache(maxsize=256)
def of(dtype: Any) -> DType:
    """The type for a NumPy or torch dtype."""
    name = str(dtype).removeprefix("torch.")  # a byte-swapped float32 reads ">f4", and is unknown
    return BY_NAME.get(name) or DType(name, dtype.itemsize)


def parse(operator: str, given: object) -> DType:
    """The type that a `dtype=` argument names."""
    if isinstance(given, DType):
        return given
    if isinstance(given, str) and given in BY_NAME:
        return BY_NAME[given]
    if (torch := sys.modules.get("torch")) and isinstance(given, torch.dtype):
        return of(given)
    try:
        return of(np.dtype(given))  # type: ignore[call-overload]
    except (TypeError, ValueError, SyntaxError):
        raise TypeError(
            f"{operator}: dtype is {given!r}, but must be a NumPy or torch dtype, or a name such "
            "as 'float16'"
        ) from None


def listed(dtypes: "tuple[DType, ...] | list[DType]") -> str:
    """Such as "float32, float16 or int8", for a message."""
    *most, last = map(str, dtypes)
    return f"{', '.join(most)} or {last}" if most else last
