"""The types of array arguments: above all floats, which most operators take, and their scales."""

from collections.abc import Collection
from typing import Any

from kernelsteps.primitives.copy import converted
from kernelsteps.runtime import dtypes
from kernelsteps.runtime.arrays import Array, describe
from kernelsteps.runtime.call import Call
from kernelsteps.runtime.cards import OLDEST_SM
from kernelsteps.runtime.dtypes import DType
from kernelsteps.runtime.views import View

FLOAT_TYPES = dict.fromkeys((dtypes.FLOAT32, dtypes.FLOAT16, dtypes.BFLOAT16), OLDEST_SM)
VECTOR_BYTES = 16


def require_type(operator: str, name: str, dtype: DType, possible: Collection[DType]) -> None:
    if dtype not in possible:
        listed = dtypes.listed(list(possible))
        raise TypeError(f"{operator}: {name} is {dtype}, but must be {listed}")


def describe_floats(operator: str, name: str, value: Any, axes: tuple[str, ...] = ()) -> Array:
    """The argument as an Array, which must be of one of these types, and end in these axes."""
    array = describe(operator, name, value)
    shape = array.view.shape
    require_type(operator, name, array.view.dtype, FLOAT_TYPES)
    if len(shape) < len(axes):
        raise ValueError(f"{operator}: {name} is {shape}, but must be (..., {', '.join(axes)})")
    return array


def result_type(operator: str, dtype: object, usual: DType) -> DType:
    """The one of these types that a `dtype=` argument names, or with None the usual one."""
    asked = usual if dtype is None else dtypes.parse(operator, dtype)
    require_type(operator, "dtype", asked, FLOAT_TYPES)
    return asked


def describe_scales(
    operator: str, name: str, given: Any, shape: tuple[int, int], owner: str
) -> Array | None:
    """A vector, or the same in the shape in which it would broadcast."""
    if given is None:
        return None
    array, length = describe(operator, name, given), shape[0] * shape[1]
    if array.view.dtype not in dtypes.FLOATS:
        raise TypeError(f"{operator}: {name} is {array.view.dtype}, but must be floats")
    if array.view.shape not in ((length,), shape):
        raise ValueError(
            f"{operator}: {name} is {array.view.shape}, but must be {(length,)}: one for each "
            f"{owner}"
        )
    return array


def as_float32(call: Call, scales: View) -> View:
    """As a kernel wants them: a contiguous vector."""
    floats = converted(call, scales, dtypes.FLOAT32)
    return View.contiguous(floats.pointer, (floats.size,), dtypes.FLOAT32)
