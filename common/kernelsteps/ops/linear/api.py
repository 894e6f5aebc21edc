"""ks.linear: its arguments, and the way to the kernel that suits them."""

import math
from typing import Any

from kernelsteps.ops.gemm.call import require_simulable
from kernelsteps.ops.linear import expanding, launch, llm_int8, w4a8_ladder, w4a16_ladder
from kernelsteps.ops.linear.layer import LinearOperands, LinearRung, Shape
from kernelsteps.ops.linear.prepared import PreparedWeights
from kernelsteps.primitives import scalars
from kernelsteps.primitives.copy import contiguous
from kernelsteps.primitives.fakes import require, torch_type
from kernelsteps.primitives.floats import FLOAT_TYPES, require_type
from kernelsteps.primitives.public import public_operator
from kernelsteps.primitives.rung import find
from kernelsteps.quant.blockwise import Blockwise
from kernelsteps.quant.ggml import Q4_0, Q8_1
from kernelsteps.quant.row_int8 import ROW_INT8
from kernelsteps.quant.tensor import QuantizedTensor, require_matrix
from kernelsteps.runtime import backends
from kernelsteps.runtime.arrays import Array, describe, require_together
from kernelsteps.runtime.call import calling
from kernelsteps.runtime.cards import Card
from kernelsteps.runtime.dtypes import FLOAT32, DType
from kernelsteps.runtime.views import MAX_EXTENT, View

_CODE_BOOK_EFFICIENCY = 0.75  # of w4a16_wgmma against a dense GEMM, at best


def _fake(x: Any, w: Any, **_: Any) -> Any:
    require(len(w.shape) == 2 and len(x.shape) >= 1 and x.shape[-1] == w.shape[1])
    shape = *x.shape[:-1], w.shape[0]
    if isinstance(x, QuantizedTensor):
        return x._storage.new_empty(shape, dtype=torch_type("float32"))
    return x.new_empty(shape)


@public_operator(_fake, quantized=("x", "w"))
def linear(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    activations: str | None = None,
    outlier_threshold: float | None = None,
    kernel: str | None = None,
    stream: object = None,
) -> Any:
    """x @ w.T + bias, for `x` of (..., K), `w` of (N, K) and `bias` of (N,).

    `x` is float16, bfloat16 or float32, and so are `bias` and the result, (..., N). `w` is an
    array of that type, or a QuantizedTensor: for full speed, one in a ggml format, NF4 or FP4 from
    `prepare()`. Sums are float32. With many rows each weight is first rounded to the type of `x`,
    so it must fit that. So are a code book's values, with any number of rows. `kernel` forces one
    of `rungs("w4a16")`.

    With `activations="q8_1"`, `x` is quantized on the way, `w` must be in Q4_0, and `kernel` is
    one of `rungs("w4a8")`. Each pair of blocks gives d_w * (d_a * sumi - 8 * s_a). Or `x` is a
    QuantizedTensor in Q8_1 already, and then `bias` and the result are float32.

    With an `outlier_threshold` the product is LLM.int8's, and `w` must be in "int8". Columns of `x`
    that hold a magnitude of at least that are multiplied as floats, and the rest is rounded to
    int8, row by row. The usual threshold is 6, and with 0 everything is rounded.

    >>> import numpy as np, kernelsteps as ks
    >>> w = ks.quantize(np.full((3, 64), 0.5, np.float16), "q4_0").prepare()
    >>> ks.linear(np.ones((1, 64), np.float16), w, np.float16([0, 1, 2])).tolist()
    [[32.0, 33.0, 34.0]]
    >>> ks.linear(ks.quantize(np.ones((1, 64), np.float16), "q8_1"), w).tolist()
    [[32.0, 32.0, 32.0]]
    """
    quantized = w if isinstance(w, QuantizedTensor) else None
    inputs, weights = _stored("x", x), _stored("w", w)
    offsets = [] if bias is None else [describe("linear", "bias", bias)]
    require_together("linear", inputs, weights, *offsets)
    eight_bits = _takes_eight_bits(x, quantized, activations)
    m, n, k = _sizes(tuple(x.shape), tuple(w.shape), offsets)
    threshold = _threshold(outlier_threshold, quantized, kernel)
    dtype = _result_type(x, inputs, [*offsets, *([] if quantized else [weights])])
    forced = None if kernel is None else _forced(kernel, quantized, dtype, eight_bits)
    if backends.backend() == "sim":
        require_simulable("linear", dtype, (m, n), k)

    with calling("linear", [inputs, weights, *offsets], stream=stream) as call:
        if forced:
            forced.require("linear", dtype, call.card)
        result = call.new((*x.shape[:-1], n), dtype)
        rows = contiguous(call, call.view(inputs), 16)
        layer = LinearOperands(
            View.contiguous(rows.pointer, (m, rows.shape[-1]), rows.dtype),
            contiguous(call, call.view(offsets[0]), dtype.size) if offsets else None,
            View.contiguous(call.view(result).pointer, (m, n), dtype),
        )
        if k == 0:
            empty = LinearOperands(call.scratch((m, 0), dtype), layer.bias, layer.y)
            launch.dense(call, empty, call.scratch((n, 0), dtype))
        elif not quantized:
            launch.dense(call, layer, call.view(weights))
        elif m and n and threshold is not None:
            llm_int8.run(call, layer, quantized._blocks(call, weights), threshold)
        elif m and n:
            rung = forced or _choose((m, n, k), dtype, quantized, eight_bits, call.card)
            if rung:
                launch.run(call, rung, layer, quantized, weights)
            else:
                launch.expanded(call, layer, quantized, weights)
    return result.owner


def _choose(
    shape: Shape, dtype: DType, w: QuantizedTensor, eight_bits: bool, card: Card
) -> LinearRung | None:
    if eight_bits:
        return w4a8_ladder.choose(shape, w._packed, card)
    rung = w4a16_ladder.choose(shape, dtype, w._form, w._packed, card)
    looks_up = rung is w4a16_ladder.WGMMA and isinstance(w._form, Blockwise)
    return None if looks_up and expanding.pays(shape, 4.5, _CODE_BOOK_EFFICIENCY, card) else rung


def _stored(name: str, operand: Any) -> Array:
    if isinstance(operand, QuantizedTensor):
        return operand._array("linear", name)
    if isinstance(operand, PreparedWeights):
        raise TypeError(
            f"linear: {name} was prepared for {operand.quant_type}: use `quantized_gemm`"
        )
    return describe("linear", name, operand)


def _takes_eight_bits(x: Any, w: QuantizedTensor | None, activations: object) -> bool:
    """Whether the product is W4A8. Refuses formats that no kernel multiplies."""
    if activations is not None and not (
        isinstance(activations, str) and activations.lower() == Q8_1.name
    ):
        raise ValueError(
            f"linear: activations is {activations!r}, but must be None or 'q8_1'. For int8, give "
            "an outlier_threshold"
        )
    if isinstance(x, QuantizedTensor) and x._form != Q8_1:
        raise TypeError(
            f"linear: x is in {x.format}, but activations must be plain floats, or in q8_1"
        )
    eight_bits = activations is not None or isinstance(x, QuantizedTensor)
    if eight_bits and (w is None or w._form != Q4_0):
        raise TypeError(
            f"linear: w is {f'in {w.format}' if w else 'dense'}, but q8_1 activations need weights "
            "in q4_0: quantize them to that"
        )
    if w and w._form == Q8_1:
        raise TypeError("linear: w is in q8_1, which is for activations: use q8_0 for weights")
    return eight_bits


def _threshold(given: object, w: QuantizedTensor | None, kernel: str | None) -> float | None:
    if (threshold := checked_threshold("linear", given, w.format if w else "dense")) is None:
        return None
    if kernel is not None:
        raise TypeError(
            "linear: LLM.int8's product has no rungs to choose from: leave `kernel` out"
        )
    if w:
        llm_int8.require_summable("linear", w.shape[1])
    return threshold


def checked_threshold(operator: str, given: object, format: str) -> float | None:
    """An `outlier_threshold`, for weights in this format."""
    if given is None:
        return None
    if not (threshold := scalars.number(operator, "outlier_threshold", given, FLOAT32)) >= 0:
        raise ValueError(f"{operator}: outlier_threshold is {given}, but must be 0 or more")
    if format != ROW_INT8.name:
        raise TypeError(
            f"{operator}: the weights are {format}, but an outlier_threshold needs them in int8: "
            "quantize them to that"
        )
    return threshold


def _sizes(x: tuple[int, ...], w: tuple[int, ...], bias: list[Array]) -> tuple[int, int, int]:
    require_matrix("linear", w)
    if x[-1:] != w[1:]:
        raise ValueError(f"linear: x is {x} and w is {w}, but their last axes must be equal")
    if bias and bias[0].view.shape != w[:1]:
        raise ValueError(
            f"linear: bias is {bias[0].view.shape}, but w is {w}, so it must be {w[:1]}"
        )
    if math.prod(x[:-1]) > MAX_EXTENT:
        raise ValueError(f"linear: x is {x}, but may have at most {MAX_EXTENT} rows: split it")
    return math.prod(x[:-1]), w[0], w[1]


def _result_type(x: Any, stored: Array, others: list[Array]) -> DType:
    in_blocks = isinstance(x, QuantizedTensor)
    dtype = FLOAT32 if in_blocks else stored.view.dtype
    require_type("linear", "x", dtype, FLOAT_TYPES)
    for other in others:
        if other.view.dtype != dtype:
            subject = "the result of q8_1 activations" if in_blocks else "x"
            raise TypeError(
                f"linear: {subject} is {dtype} and {other.name} is {other.view.dtype}, but they "
                f"must have one type: convert {other.name}"
            )
    return dtype


def _forced(kernel: str, w: QuantizedTensor | None, dtype: DType, eight_bits: bool) -> LinearRung:
    rung = find("linear", kernel, [*w4a16_ladder.LADDER, *w4a8_ladder.LADDER])
    if w is None:
        raise TypeError(f"linear: {kernel} takes quantized weights, and w is dense: quantize it")
    if rung.eight_bits and not eight_bits:
        raise TypeError(f"linear: {kernel} takes q8_1 activations: pass activations='q8_1'")
    if eight_bits and not rung.eight_bits:
        raise TypeError(f"linear: {kernel} takes no q8_1 activations: choose from rungs('w4a8')")
    if reason := rung.refuses_type(dtype) or rung.refuses_format(w._form, w.shape):
        raise TypeError(f"linear: {reason}. Leave `kernel` out")
    return rung
