"""The first kernels: fill, arange and multiply."""

import numbers
from dataclasses import replace
from typing import Any

import numpy as np

from kernelsteps.primitives.copy import contiguous, copy
from kernelsteps.primitives.fakes import broadcast
from kernelsteps.primitives.fill import FILL, launch_elementwise
from kernelsteps.primitives.floats import require_type
from kernelsteps.primitives.public import public_operator
from kernelsteps.primitives.scalars import number
from kernelsteps.runtime import dtypes
from kernelsteps.runtime.arrays import describe, require_output, require_together
from kernelsteps.runtime.call import calling

ARANGE = replace(FILL, file="step1_fp32_gemm/2_arange.cu", idea="a thread's own index")
MULTIPLY = replace(FILL, file="step1_fp32_gemm/3_multiply.cu", idea="reading memory")


@public_operator()
def fill(x: Any, value: float, *, stream: object = None) -> Any:
    """Set every element of `x` to `value`, in place, and return `x`.

    >>> import numpy as np, kernelsteps as ks
    >>> ks.fill(np.empty(3, np.float32), 1.5).tolist()
    [1.5, 1.5, 1.5]
    """
    array = describe("fill", "x", x)
    dtype = array.view.dtype
    require_type("fill", "x", dtype, dtypes.ALL)
    with np.errstate(over="ignore"):  # a float that is too large becomes infinity
        element = np.array(number("fill", "value", value, dtype)).astype(dtype.numpy).tobytes()
    require_output("fill", array)
    with calling("fill", [array], [array], stream) as call:
        view = call.view(array)
        filled = view if view.is_contiguous else call.scratch((), dtype)
        launch_elementwise(call, FILL, filled, (filled, element))
        if filled is not view:
            copy(call, filled.broadcast(view.shape), view)
    return x


@public_operator()
def arange(n: int, *, dtype: object = None, like: Any = None, stream: object = None) -> Any:
    """0, 1, ..., n - 1, as int32 unless told.

    The result is a NumPy array, or one of the kind and on the device of `like`.

    >>> import kernelsteps as ks
    >>> ks.arange(4).tolist()
    [0, 1, 2, 3]
    """
    if not isinstance(n, numbers.Integral):
        raise TypeError(f"arange: n is {n!r}, but must be an integer")
    if n < 0:
        raise ValueError(f"arange: n is {n}, but must not be negative")
    result_type = dtypes.INT32 if dtype is None else dtypes.parse("arange", dtype)
    require_type("arange", "dtype", result_type, dtypes.ALL)
    number("arange", "the last value", int(n) - 1, result_type)
    # None of the elements of `like` is needed, so none is copied.
    models = [] if like is None else [describe("arange", "like", like).emptied()]
    with calling("arange", models, stream=stream) as call:
        result = call.new((int(n),), result_type)
        view = call.view(result)
        launch_elementwise(call, ARANGE, view, (view,))
    return result.owner


@public_operator(lambda a, b, **_: a.new_empty(broadcast(a.shape, b.shape)))
def mul(a: Any, b: Any, *, stream: object = None) -> Any:
    """a * b, element by element, for arrays of one type whose shapes broadcast.

    >>> import numpy as np, kernelsteps as ks
    >>> ks.mul(np.float32([1, 2]), np.float32([3, 4])).tolist()
    [3.0, 8.0]
    """
    left, right = describe("mul", "a", a), describe("mul", "b", b)
    require_together("mul", left, right)
    dtype = left.view.dtype
    if right.view.dtype != dtype:
        raise TypeError(f"mul: a is {dtype} and b is {right.view.dtype}: convert one of them")
    require_type("mul", "a", dtype, dtypes.ALL)
    try:
        shape = np.broadcast_shapes(left.view.shape, right.view.shape)
    except ValueError:
        raise ValueError(
            f"mul: a is {left.view.shape} and b is {right.view.shape}, but their shapes must be "
            "equal, or broadcast"
        ) from None
    with calling("mul", [left, right], stream=stream) as call:
        result = call.new(shape, dtype)
        inputs = [contiguous(call, call.view(array).broadcast(shape)) for array in (left, right)]
        view = call.view(result)
        launch_elementwise(call, MULTIPLY, view, (*inputs, view))
    return result.owner
