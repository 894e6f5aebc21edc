"""Read a scalar argument as a value of a given type."""

import numbers
from typing import TypeGuard

import numpy as np

from kernelsteps.runtime import dtypes
from kernelsteps.runtime.dtypes import DType


def number(operator: str, name: str, value: object, dtype: DType) -> float:
    """A Python float, or for an integer type an int, which must be exact and in range."""
    plain = value.item() if isinstance(value, np.generic) else value
    if not isinstance(plain, numbers.Real):
        raise TypeError(f"{operator}: {name} is {value!r}, but must be a real number")
    try:
        real = float(plain)
    except OverflowError:
        raise ValueError(f"{operator}: {name} is too large for any floating-point type") from None
    if dtype in dtypes.FLOATS:
        return real
    exact, limits = plain if isinstance(plain, int) else real, np.iinfo(dtype.numpy)
    if not limits.min <= exact <= limits.max or exact != int(exact):
        raise ValueError(
            f"{operator}: {name} is {value}, but {dtype} holds whole numbers from {limits.min} "
            f"to {limits.max}"
        )
    return int(exact)


def is_whole(value: object) -> TypeGuard[int]:
    """Whether it is Python's or NumPy's integer, and not True or False."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def whole(operator: str, name: str, value: object, least: int, most: int) -> int:
    if not is_whole(value):
        raise TypeError(f"{operator}: {name} is {value!r}, but must be a whole number")
    if not least <= int(value) <= most:
        raise ValueError(f"{operator}: {name} is {value}, but must be from {least} to {most}")
    return int(value)


def flag(operator: str, name: str, value: object) -> bool:
    """True or False, and nothing that merely counts as one, as BLAS's "N" would."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{operator}: {name} is {value!r}, but must be True or False")
    return bool(value)
