"""PTX's types, and how NumPy holds them."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from kernelsteps.sim.arrays import UNSIGNED


@dataclass(frozen=True)
class Type:
    """Such as .u32, or .f16x2, which is two values in one register."""

    name: str
    element: np.dtype[Any]
    count: int = 1
    is_float: bool = False

    @property
    def size(self) -> int:
        """The bytes that a value of this type takes."""
        return self.element.itemsize * self.count

    @property
    def bits(self) -> int:
        """Of one value."""
        return 8 * self.element.itemsize

    @property
    def signed(self) -> bool:
        """Whether it is a signed integer."""
        return self.element.kind == "i"

    @property
    def storage(self) -> np.dtype[Any]:
        """The type of a whole register."""
        return self.element if self.count == 1 else UNSIGNED[self.size]


_FLOATS = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "tf32": np.float32,
    "f32": np.float32,
    "f64": np.float64,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
}
TYPES = {
    f"{letter}{8 * size}": Type(f"{letter}{8 * size}", np.dtype(f"{code}{size}"))
    for letter, code in (("b", "u"), ("u", "u"), ("s", "i"))
    for size in UNSIGNED
}
TYPES |= {name: Type(name, np.dtype(dtype), is_float=True) for name, dtype in _FLOATS.items()}
TYPES |= {
    f"{name}x2": Type(f"{name}x2", TYPES[name].element, 2, TYPES[name].is_float)
    for name in ("u16", "s16", "f16", "bf16", "e4m3", "e5m2")
}
TYPES["pred"] = Type("pred", np.dtype(bool))

PRED, B32, U32, S32, U64, S64, F32 = (
    TYPES[name] for name in ("pred", "b32", "u32", "s32", "u64", "s64", "f32")
)
