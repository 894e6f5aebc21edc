"""The arrays that softmax, RMSNorm, RoPE and the activations take."""

from typing import Any

from kernelsteps.runtime import dtypes
from kernelsteps.runtime.arrays import Array, describe
from kernelsteps.runtime.cards import OLDEST_SM

FLOAT_TYPES = dict.fromkeys((dtypes.FLOAT32, dtypes.FLOAT16, dtypes.BFLOAT16), OLDEST_SM)
VECTOR_BYTES = 16


def describe_floats(operator: str, name: str, value: Any, axes: tuple[str, ...] = ()) -> Array:
    """The argument as an Array, which must be of one of these types, and end in these axes."""
    array = describe(operator, name, value)
    shape, dtype = array.view.shape, array.view.dtype
    if dtype not in FLOAT_TYPES:
        raise TypeError(
            f"{operator}: {name} is {dtype}, but must be {dtypes.listed(list(FLOAT_TYPES))}"
        )
    if len(shape) < len(axes):
        raise ValueError(f"{operator}: {name} is {shape}, but must be (..., {', '.join(axes)})")
    return array
