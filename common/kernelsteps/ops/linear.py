"""ks.linear: its arguments, and the way to the kernel that suits them."""

import math
from typing import Any

from kernelsteps.ops import w4a16_ladder, w4a16_launch
from kernelsteps.ops.copy import contiguous
from kernelsteps.ops.formats import VALUE_TYPES
from kernelsteps.ops.gemm import require_simulable
from kernelsteps.ops.gemm_launch import MAX_EXTENT
from kernelsteps.ops.quantized import QuantizedTensor, require_matrix
from kernelsteps.ops.rung import find
from kernelsteps.ops.w4a16_ladder import LinearRung
from kernelsteps.ops.w4a16_launch import Layer
from kernelsteps.runtime import backends, dtypes
from kernelsteps.runtime.arrays import Array, describe, require_together
from kernelsteps.runtime.call import Call, calling
from kernelsteps.runtime.views import View


def linear(
    x: Any, w: Any, bias: Any = None, *, kernel: str | None = None, stream: object = None
) -> Any:
    """x @ w.T + bias, for `x` of (..., K), `w` of (N, K) and `bias` of (N,).

    `x` is float16, bfloat16 or float32, and so are `bias` and the result, (..., N). `w` is an
    array of that type, or a QuantizedTensor: for full speed, one in Q4_0 from `prepare()`. Sums
    are float32. With many rows each weight is first rounded to the type of `x`, so it must fit
    that. `kernel` forces one of `rungs("w4a16")`.

    >>> import numpy as np, kernelsteps as ks
    >>> w = ks.quantize(np.full((3, 64), 0.5, np.float16), "q4_0").prepare()
    >>> ks.linear(np.ones((1, 64), np.float16), w, np.float16([0, 1, 2])).tolist()
    [[32.0, 33.0, 34.0]]
    """
    quantized = w if isinstance(w, QuantizedTensor) else None
    inputs = describe("linear", "x", x)
    weights = quantized._array("linear", "w") if quantized else describe("linear", "w", w)
    offsets = [] if bias is None else [describe("linear", "bias", bias)]
    require_together("linear", inputs, weights, *offsets)
    m, n, k = _sizes(inputs, tuple(w.shape), offsets)
    _require_types(inputs, [*offsets, *([] if quantized else [weights])])
    dtype = inputs.view.dtype
    forced = None if kernel is None else _forced(kernel, quantized, inputs)
    if backends.backend() == "sim":
        require_simulable("linear", dtype, (m, n), k)

    with calling("linear", [inputs, weights, *offsets], stream=stream) as call:
        if forced:
            forced.require("linear", dtype, call.card)
        result = call.new((*inputs.view.shape[:-1], n), dtype)
        layer = Layer(
            View.contiguous(contiguous(call, call.view(inputs), 16).pointer, (m, k), dtype),
            contiguous(call, call.view(offsets[0]), dtype.size) if offsets else None,
            View.contiguous(call.view(result).pointer, (m, n), dtype),
        )
        if k == 0:
            w4a16_launch.dense(call, layer, call.scratch((n, 0), dtype))
        elif not quantized:
            w4a16_launch.dense(call, layer, call.view(weights))
        elif m and n:
            _quantized(call, layer, quantized, weights, forced)
    return result.owner


def _quantized(
    call: Call, layer: Layer, w: QuantizedTensor, stored: Array, forced: LinearRung | None
) -> None:
    shape, dtype = (layer.x.shape[0], w.shape[0], w.shape[1]), layer.x.dtype
    rung = forced or w4a16_ladder.choose(shape, dtype, w._form, w._packed, call.card)
    if rung is None:
        w4a16_launch.expanded(call, layer, w._form, w._blocks(call, stored))
    else:
        weights = w._tiles(call, stored) if rung.packed else w._blocks(call, stored)
        w4a16_launch.run(call, rung, layer, w._form, weights)


def _sizes(x: Array, w: tuple[int, ...], bias: list[Array]) -> tuple[int, int, int]:
    require_matrix("linear", w)
    shape = x.view.shape
    if shape[-1:] != w[1:]:
        raise ValueError(f"linear: x is {shape} and w is {w}, but their last axes must be equal")
    if bias and bias[0].view.shape != w[:1]:
        raise ValueError(
            f"linear: bias is {bias[0].view.shape}, but w is {w}, so it must be {w[:1]}"
        )
    if math.prod(shape[:-1]) > MAX_EXTENT:
        raise ValueError(f"linear: x is {shape}, but may have at most {MAX_EXTENT} rows: split it")
    return math.prod(shape[:-1]), w[0], w[1]


def _require_types(x: Array, others: list[Array]) -> None:
    dtype = x.view.dtype
    if dtype not in VALUE_TYPES:
        raise TypeError(f"linear: x is {dtype}, but must be {dtypes.listed(list(VALUE_TYPES))}")
    for other in others:
        if other.view.dtype != dtype:
            raise TypeError(
                f"linear: x is {dtype} and {other.name} is {other.view.dtype}, but they must have "
                "one type: convert one of them"
            )


def _forced(kernel: str, w: QuantizedTensor | None, x: Array) -> LinearRung:
    rung = find("linear", kernel, w4a16_ladder.LADDER)
    if w is None:
        raise TypeError(f"linear: {kernel} takes quantized weights, and w is dense: quantize it")
    if reason := rung.refuses_type(x.view.dtype) or rung.refuses_format(w._form):
        raise TypeError(f"linear: {reason}. Leave `kernel` out")
    return rung
