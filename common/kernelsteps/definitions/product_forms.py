"""The forms of the products, and of the conversions to blocks and back."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelsteps.definitions import blocks, drawing
from kernelsteps.definitions.expressions import Sizes
from kernelsteps.definitions.forms import ONLY_RULE, Form, Given, Rule
from kernelsteps.definitions.slots import Slot
from kernelsteps.measure import checker, hard_cases
from kernelsteps.measure.checker import Expectation
from kernelsteps.measure.hard_cases import Pattern, Values
from kernelsteps.measure.quant_reference import formula_operands
from kernelsteps.ops.gemm import api as gemm
from kernelsteps.ops.linear import w4a8_ladder, w4a16_ladder
from kernelsteps.ops.linear.api import linear
from kernelsteps.quant.tensor import QuantizedTensor, dequantize, quantize

_SCALES = (
    Rule("d = extreme / -8, as ggml", {"rule": "ggml"}),
    Rule("d = max|x| / 7", {"rule": "symmetric"}),
)
_SUMS = (
    Rule("s = sum of the original values", {"block_sum": "original"}),
    Rule("s = sum of the quantized values", {"block_sum": "quantized"}),
)
_LAYOUTS = Rule("B is (N, K)", {"trans_b": True}), Rule("B is (K, N)", {"trans_b": False})
_PACKED = {rung.name for rung in (*w4a16_ladder.LADDER, *w4a8_ladder.LADDER) if rung.packed}
_LAYER = {"M": 19, "N": 77, "K": 416}
_ROWS = [{"...0": rows, "K": k} for rows, _, k in hard_cases.LAYERS]

_Operands = tuple[Tensor, Tensor]  # (M, K) and (K, N)


def _result_type(given: Given) -> Any:
    return getattr(torch, given.outputs[0].element.name)


def _quantized(given: Given, index: int) -> QuantizedTensor:
    data, element = given.values[index], given.inputs[index].element
    shape = *data.shape[:-2], data.shape[-2] * element.block_size
    return QuantizedTensor.from_bytes(data.flatten(-2), element.name, shape)


def _weights(given: Given) -> QuantizedTensor:
    """Repacked beforehand, as a model's are, unless the rung reads ggml's bytes."""
    weights = _quantized(given, 1)
    return weights.prepare() if given.kernel in (None, *_PACKED) else weights


def _dense(trans_b: bool, given: Given) -> Callable[[], Any]:
    options = {"trans_b": trans_b, "dtype": _result_type(given), "kernel": given.kernel}
    return functools.partial(gemm.matmul, *given.values, **options | dict(given.options))


def _dense_operands(trans_b: bool, given: Given) -> _Operands:
    a, b = given.values
    return a, b.T if given.options.get("trans_b", trans_b) else b


def _layouts(slots: Sequence[Slot], _: Sequence[float]) -> Sequence[Rule]:
    """The shape of a square B does not say which way round it is."""
    rows, columns = slots[1].entries or ()
    return _LAYOUTS if rows.text == columns.text else [ONLY_RULE]


def _w4a16(given: Given) -> Callable[[], Any]:
    x, w, result = given.values[0], _weights(given), _result_type(given)
    x = x if x.dtype == result else x.float()  # the result has the type of x
    return lambda: linear(x, w, kernel=given.kernel).to(result)


def _w4a8(given: Given) -> Callable[[], Any]:
    w = _weights(given)

    def activations() -> QuantizedTensor:
        if given.inputs[0].element.is_block:
            return _quantized(given, 0)
        return quantize(given.values[0], "q8_1", check=False, **given.options)

    return lambda: linear(activations(), w, kernel=given.kernel).to(_result_type(given))


def _w4a16_operands(given: Given) -> _Operands:
    x, w = given.values
    return x, blocks.dequantize(w, given.inputs[1].element.name).T


def _w4a8_operands(given: Given) -> _Operands:
    x, w = given.values
    x = x if given.inputs[0].element.is_block else blocks.quantize(x, "q8_1", **given.options)
    left, right = formula_operands(x.flatten(1), w.flatten(1))
    return left, right.T


def _without_ties(values: list[Any], _: Sizes) -> None:
    """One code that is rounded the other way would spoil a whole row of the product."""
    values[0] = drawing.without_ties(values[0])


def _expect_product(operands: Callable[[Given], _Operands], given: Given) -> Expectation | None:
    """A weight or a partial sum may have been rounded to the result's type."""
    (a, b), dtype = operands(given), _result_type(given)
    if not all(x.is_floating_point() and x.itemsize > 1 for x in (a, b)):
        return None
    return checker.expect_rounded(a, b, dtype)


def _product_patterns(values: Values, inputs: Sequence[Slot], sizes: Sizes) -> list[Pattern]:
    wide = inputs[0].element.name in ("float32", "bfloat16") and not inputs[1].element.is_block
    return hard_cases.for_product(values, inputs[0].values(sizes), inputs[1].values(sizes), wide)


def _product(
    operands: Callable[[Given], _Operands], shapes: Sequence[hard_cases.Shape], **fields: Any
) -> Form:
    return Form(
        exact=lambda given: gemm.reference(*operands(given)),
        expect=functools.partial(_expect_product, operands),
        shapes=[dict(zip("MNK", shape, strict=True)) for shape in shapes],
        loop="K",
        hard_values=hard_cases.FOR_SUMS,
        patterns=_product_patterns,
        **fields,
    )


def _expect_dequantized(given: Given) -> Expectation:
    """A product and a sum, each rounded to the result's type, make up a weight."""
    element, limits = given.inputs[0].element, torch.finfo(_result_type(given))
    exact = blocks.dequantize(given.values[0], element.name).double()
    largest = exact.unflatten(-1, (-1, element.block_size)).abs().amax(-1)
    sizes = largest.repeat_interleave(element.block_size, -1) + limits.smallest_normal
    return Expectation(exact, limits.eps / 2 * sizes)


def _quantize(given: Given) -> Callable[[], Any]:
    (x,), element = given.values, given.outputs[0].element
    shape = *x.shape[:-1], x.shape[-1] // element.block_size, element.size
    return lambda: quantize(x, element.name, check=False, **given.options).data.view(shape)


def _format_rules(slots: Sequence[Slot], _: Sequence[float]) -> Sequence[Rule]:
    return {"q4_0": _SCALES, "q8_1": _SUMS}.get(slots[-1].element.name, [ONLY_RULE])


FORMS = (
    _product(
        functools.partial(_dense_operands, True),
        hard_cases.PRODUCTS,
        op_types=("gemm_fp32", "gemm"),
        text="dense[M K] dense[N K] -> dense[M N]",
        ladder="gemm",
        prepare=functools.partial(_dense, True),
        rules=_layouts,
        wanted={"M": 35, "N": 79, "K": 131},
    ),
    _product(
        functools.partial(_dense_operands, False),
        hard_cases.PRODUCTS,
        op_types=("gemm_fp32", "gemm"),
        text="dense[M K] dense[K N] -> dense[M N]",
        ladder="gemm",
        prepare=functools.partial(_dense, False),
        wanted={"M": 35, "N": 79, "K": 131},
    ),
    _product(
        _w4a16_operands,
        hard_cases.LAYERS,
        op_types=("gemm_q4_0", "quant_gemm"),
        text="float[M K] weights[N K] -> float[M N]",
        ladder="w4a16",
        prepare=_w4a16,
        wanted=_LAYER,
    ),
    _product(
        _w4a8_operands,
        hard_cases.LAYERS,
        op_types=("gemm_q4_0_q8_1", "quant_gemm"),
        text="q8_1[M K] q4_0[N K] -> float[M N]",
        ladder="w4a8",
        prepare=_w4a8,
        rules=lambda *_: _SUMS,
        wanted=_LAYER,
    ),
    _product(
        _w4a8_operands,
        hard_cases.LAYERS,
        op_types=("gemm_q4_0_q8_1",),
        text="float[M K] q4_0[N K] -> float[M N]",
        ladder="w4a8",
        prepare=_w4a8,
        rules=lambda *_: _SUMS,
        wanted=_LAYER,
        shape_inputs=_without_ties,
    ),
    Form(
        op_types=("quantize",),
        text="float[... K] -> blocks[... K]",
        ladder="quantize",
        prepare=_quantize,
        exact=lambda g: blocks.quantize(g.values[0], g.outputs[0].element.name, **g.options),
        rules=_format_rules,
        wanted={"K": 416},
        shapes=_ROWS,
        hard_values=hard_cases.FOR_SUMS,
    ),
    Form(
        op_types=("dequantize",),
        text="blocks[... K] -> float[... K]",
        ladder="dequantize",
        prepare=lambda g: functools.partial(dequantize, _quantized(g, 0), _result_type(g)),
        exact=lambda given: blocks.dequantize(given.values[0], given.inputs[0].element.name),
        expect=_expect_dequantized,
        wanted={"K": 416},
        shapes=_ROWS,
        hard_values=hard_cases.FOR_SUMS,
    ),
)
