"""Rotary position embedding."""

import math
from typing import Any

from kernelsteps.primitives.copy import contiguous, copy
from kernelsteps.primitives.fakes import like
from kernelsteps.primitives.floats import VECTOR_BYTES, describe_floats, require_type
from kernelsteps.primitives.public import public_operator
from kernelsteps.primitives.rung import Rung
from kernelsteps.primitives.scalars import number
from kernelsteps.runtime.arrays import Array, describe, require_together
from kernelsteps.runtime.call import Call, calling
from kernelsteps.runtime.dtypes import FLOAT64, INT32, INT64, DType
from kernelsteps.runtime.spec import macro_options
from kernelsteps.runtime.structs import Struct
from kernelsteps.runtime.views import View, collapse

_LAYOUT = Struct(
    "Layout",
    {"batches heads length dim batch_stride head_stride token_stride position_stride": "int64"},
)
ROPE = Rung(
    "step1_fp32_gemm/extras/3_rope.cu",
    "one angle for several heads",
    constants=("kHeads", "kPairs"),
    structs=(_LAYOUT,),
)
STYLES = ("neox", "interleaved")
MOST_HEADS = 4  # for each thread


def options(
    dtype: DType, interleaved: bool, width: int, heads: int, position: DType
) -> tuple[str, ...]:
    """For the compiler. `width` is the number of elements in a vector."""
    types = macro_options(ELEMENT=dtype, POSITION=position)
    return types + macro_options(INTERLEAVED=interleaved, WIDTH=width, HEADS=min(heads, MOST_HEADS))


def describe_heads(operator: str, x: Any, style: object) -> Array:
    """x, whose last axis must be pairs in this style."""
    array = describe_floats(operator, "x", x, ("length", "head_dim"))
    if (shape := array.view.shape)[-1] % 2:
        raise ValueError(f"{operator}: x is {shape}, but head_dim, its last size, must be even")
    if not isinstance(style, str) or style not in STYLES:
        raise ValueError(f"{operator}: style is {style!r}, but must be 'neox' or 'interleaved'")
    return array


def describe_positions(operator: str, x: Array, positions: Any) -> Array:
    """One for each token of x, and perhaps for each index of its first axis."""
    array = describe(operator, "positions", positions)
    require_together(operator, x, array)
    require_type(operator, "positions", array.view.dtype, [INT32, INT64])
    *leading, length, _ = x.view.shape
    shapes = [(length,), *((batch, length) for batch in leading[:1])]
    if array.view.shape not in (*shapes, (1, length)):
        raise ValueError(
            f"{operator}: x is {x.view.shape} and positions is {array.view.shape}, but positions "
            f"must be {' or '.join(map(str, shapes))}"
        )
    return array


def _outer_axes(x: View, position_stride: int) -> list[tuple[int, int, int]]:
    """The axes before the tokens, merged where they can be: length, x's stride, positions'."""
    outer = x.leading(2)
    steps = tuple(0 if axis else position_stride for axis in range(len(outer.shape)))
    outer, positions = collapse(outer, outer._replace(strides=steps))
    return list(zip(outer.shape, outer.strides, positions.strides, strict=True))


def _launch(
    call: Call, x: View, y: View, positions: View | None, theta: float, interleaved: bool
) -> None:
    length, dim = x.shape[-2:]
    position_stride = 0
    if positions is not None:
        if positions.strides[-1] != 1:
            positions = contiguous(call, positions)
        if positions.size > length:
            position_stride = positions.strides[0]

    size = x.dtype.size
    width = math.gcd(VECTOR_BYTES // size, dim if interleaved else dim // 2)
    steps = [step for n, step in zip(x.shape[:-1], x.strides, strict=False) if n > 1]
    aligned = math.gcd(x.pointer // size, *steps) % width == 0
    if not aligned or x.strides[-1] != 1 or len(_outer_axes(x, position_stride)) > 2:
        x, given = call.scratch(x.shape, x.dtype), x
        copy(call, given, x)

    # Heads are whatever shares its positions.
    axes, single = _outer_axes(x, position_stride), (1, 0, 0)
    heads, head_stride, _ = axes.pop() if axes and axes[-1][2] == 0 else single
    batches, batch_stride, position_stride = axes.pop() if axes else single
    strides = batch_stride, head_stride, x.strides[-2], position_stride
    layout = _LAYOUT.pack(batches, heads, length, dim, *strides)

    position_type = INT32 if positions is None else positions.dtype
    kernel = call.kernel(ROPE, *options(x.dtype, interleaved, width, heads, position_type))
    count = batches * -(-heads // kernel["kHeads"]) * length * (dim // 2 // kernel["kPairs"])
    ratio, log2_ratio = theta ** (-2 / dim), -2 / dim * math.log2(theta)
    kernel.launch_over(count, x, y, positions, layout, ratio, log2_ratio)


@public_operator(like("x"))
def rope(
    x: Any,
    positions: Any = None,
    *,
    theta: float = 10000.0,
    style: str = "neox",
    stream: object = None,
) -> Any:
    """Turn pair i of each token's elements by position * theta ** (-2 * i / head_dim) radians.

    x is (..., length, head_dim), in float32, float16 or bfloat16. `positions` is int32 or int64:
    (length,), or (batch, length) with a row for each index of x's first axis. Left out, it is
    0, 1, 2, ... Style "neox" pairs element i with i + head_dim / 2, as Llama does in transformers.
    Style "interleaved" pairs 2i with 2i + 1, as GPT-J does.

    >>> import numpy as np, kernelsteps as ks
    >>> [round(y, 3) for y in ks.rope(np.float32([[1, 0]]), np.int32([1]))[0].tolist()]
    [0.54, 0.841]
    """
    array = describe_heads("rope", x, style)
    theta = number("rope", "theta", theta, FLOAT64)
    if not 1 <= theta < math.inf:
        raise ValueError(f"rope: theta is {theta}, but must be finite and at least 1")
    given = [] if positions is None else [describe_positions("rope", array, positions)]
    with calling("rope", [array, *given], stream=stream) as call:
        result = call.new(array.view.shape, array.view.dtype)
        if array.view.size:
            where = call.view(given[0]) if given else None
            _launch(call, call.view(array), call.view(result), where, theta, style == "interleaved")
    return result.owner
