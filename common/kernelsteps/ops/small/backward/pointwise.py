"""The backward passes of SiLU, GELU and the product of two arrays."""

import math
from typing import Any

from kernelsteps.ops.small.backward.rows import sum_rows
from kernelsteps.primitives.copy import contiguous
from kernelsteps.primitives.fakes import like
from kernelsteps.primitives.fill import clear
from kernelsteps.primitives.floats import VECTOR_BYTES
from kernelsteps.primitives.public import public_operator
from kernelsteps.runtime.arrays import describe
from kernelsteps.runtime.call import Call, calling
from kernelsteps.runtime.dtypes import FLOAT32, FLOAT64
from kernelsteps.runtime.spec import KernelSpec
from kernelsteps.runtime.views import View

ACTIVATION = KernelSpec("common/kernels/activation_backward.cu", per_block="kThreads * kWidth")
MULTIPLY = KernelSpec("common/kernels/multiply_backward.cu")
_THREADS_ON_SM = 1024  # enough to keep memory busy


@public_operator(like("d_y"))
def activation_backward(x: Any, d_y: Any, *, activation: str) -> Any:
    """The gradient of x. `activation` is "silu", "gelu" or "tanh_gelu"."""
    me = "activation_backward"
    arrays = [describe(me, "x", x), describe(me, "the gradient", d_y)]
    view = arrays[0].view
    with calling(me, arrays) as call:
        d_x = call.new(view.shape, view.dtype)
        kernel = call.kernel(ACTIVATION, ELEMENT=view.dtype, SLOPE=f"{activation}_slope")
        inputs = [contiguous(call, call.view(one), VECTOR_BYTES) for one in arrays]
        kernel.launch_over(view.size, *inputs, call.view(d_x), view.size)
    return d_x.owner


def _fake_multiply(d_c: Any, a: Any, b: Any) -> tuple[Any, Any]:
    batches, _, cols = d_c.shape
    shapes = 0 if b is None else d_c.shape, 0 if a is None else (batches, 1, cols)
    return d_c.new_empty(shapes[0]), d_c.new_empty(shapes[1])


@public_operator(_fake_multiply, results=2)
def multiply_backward(d_c: Any, a: Any = None, b: Any = None) -> tuple[Any, Any]:
    """The gradients of a and b, for c = a * b.

    `d_c` and a are (batches, rows, cols), and b is (batches, 1, cols). Each gradient needs the
    other factor, and is wanted if that is given.
    """
    me = "multiply_backward"
    given = {"the gradient": d_c, "a": a, "b": b}
    arrays = {name: describe(me, name, one) for name, one in given.items() if one is not None}
    (batches, rows, cols), dtype = d_c.shape, arrays["the gradient"].view.dtype
    with calling(me, list(arrays.values())) as call:
        d_a = call.new((batches, rows, cols) if "b" in arrays else (0,), dtype)
        d_b = call.new((batches, 1, cols) if "a" in arrays else (0,), dtype)
        if batches * rows * cols:
            views = {
                name: contiguous(call, call.view(one), VECTOR_BYTES) for name, one in arrays.items()
            }
            factors, results = (views.get("a"), views.get("b")), (call.view(d_a), call.view(d_b))
            _launch_multiply(call, views["the gradient"], *factors, *results)
        else:
            clear(call, call.view(d_b))
    return d_a.owner, d_b.owner


def _launch_multiply(
    call: Call, d_c: View, a: View | None, b: View | None, d_a: View, d_b: View
) -> None:
    (batches, rows, cols), dtype = d_c.shape, d_c.dtype
    scalar = cols == 1
    width = math.gcd(VECTOR_BYTES // dtype.size, rows if scalar else cols)
    if scalar:  # each vector of a matrix counts as a row
        rows, cols = rows // width, width

    # More parts give more threads, and more partial sums to write and read again. A scalar's cost
    # next to nothing, and a warp's loads are neighbours only if it has a part for each lane.
    enough = call.card.multiprocessors * _THREADS_ON_SM
    parts = max(enough // (batches * cols // width), -(-rows // 4) if scalar else 1)
    parts = min(parts, rows)
    sums = d_b
    if a and parts > 1:
        shape = batches, parts, d_b.shape[-1]
        sums = call.scratch(shape, FLOAT64 if dtype == FLOAT64 else FLOAT32, "the partial sums")

    kernel = call.kernel(MULTIPLY, ELEMENT=dtype, OUTPUT=sums.dtype, WIDTH=width, SCALAR=scalar)
    count = batches * parts * cols // width
    results = d_a if b else None, sums if a else None
    kernel.launch_over(count, a, b, d_c, *results, batches, rows, cols, parts)
    if sums is not d_b:
        sum_rows(call, sums, d_b)
