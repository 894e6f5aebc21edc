"""The operators on matrices, and the shapes, types and strides of their results."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernelsteps.ops.enums import Layout
from kernelsteps.ops.extras.conv import conv2d
from kernelsteps.ops.extras.spmm import spmm_coo
from kernelsteps.ops.extras.to_layout import to_layout
from kernelsteps.ops.gemm.api import gemm, matmul
from kernelsteps.ops.gemm.variants import (
    gemm_with_activation,
    gemm_with_bias,
    gemv,
    optimized_gemm,
    splitk_gemm,
)
from kernelsteps.ops.linear.api import linear
from kernelsteps.ops.linear.int8_matmul import int8_matmul
from kernelsteps.ops.linear.quantized_gemm import quantized_gemm
from kernelsteps.ops.torch_ops import gradients
from kernelsteps.ops.torch_ops.operator import Operator, broadcast, require


def _result_type(element: torch.dtype, asked: torch.dtype | None) -> torch.dtype:
    if not element.is_floating_point:
        return asked or torch.int32
    return asked or (element if element.itemsize > 1 else torch.bfloat16)


def _matrices(like: Tensor, shape: Sequence[int], dtype: torch.dtype, layout: str | None) -> Tensor:
    if layout == Layout.COLUMN_MAJOR:
        return like.new_empty((*shape[:-2], shape[-1], shape[-2]), dtype=dtype).mT
    return like.new_empty(shape, dtype=dtype)


def _gemm(A: Tensor, B: Tensor, trans_a: bool, trans_b: bool, **given: Any) -> Tensor:
    require(A.ndim >= 2 and B.ndim >= 2)
    left, right = (A.mT if trans_a else A).shape, (B.mT if trans_b else B).shape
    require(left[-1] == right[-2])
    shape = *broadcast(left[:-2], right[:-2]), left[-2], right[-1]
    return _matrices(A, shape, _result_type(A.dtype, given["dtype"]), given["layout_c"])


def _gemv(A: Tensor, x: Tensor, trans: bool, **given: Any) -> Tensor:
    require(A.ndim == 2 and x.ndim == 1)
    rows, cols = (A.mT if trans else A).shape
    require(cols == x.shape[0])
    return A.new_empty(rows, dtype=_result_type(A.dtype, given["dtype"]))


def _conv2d(input: Tensor, weight: Tensor, **given: Any) -> Tensor:
    require(input.ndim == weight.ndim == 4 and input.shape[1] == weight.shape[1] * given["groups"])
    shape = [input.shape[0], weight.shape[0]]
    axes = input.shape[2:], weight.shape[2:], given["stride"], given["padding"], given["dilation"]
    for pixels, taps, stride, padding, dilation in zip(*axes, strict=True):
        room = pixels + 2 * padding - dilation * (taps - 1) - 1
        require(room >= 0 and stride >= 1)
        shape.append(room // stride + 1)
    return input.new_empty(shape, dtype=_result_type(input.dtype, given["dtype"]))


def _to_layout(A: Tensor, layout: str, **given: Any) -> Tensor:
    require(A.ndim >= 2)
    return _matrices(A, A.shape, given["dtype"] or A.dtype, layout)


def _linear(x: Any, w: Any, **_: Any) -> Any:
    require(len(w.shape) == 2 and len(x.shape) >= 1 and x.shape[-1] == w.shape[1])
    shape = *x.shape[:-1], w.shape[0]
    if isinstance(x, Tensor):
        return x.new_empty(shape)
    return x._storage.new_empty(shape, dtype=torch.float32)


def _quantized_gemm(A: Tensor, B: Any, **given: Any) -> Tensor:
    require(A.ndim == 2 and len(B.shape) == 2 and A.shape[1] == B.shape[0])
    shape = A.shape[0], B.shape[1]
    usual = A.dtype if A.dtype.is_floating_point else torch.float32
    return _matrices(A, shape, given["dtype"] or usual, given["layout_c"])


def _spmm_coo(values: Tensor, shape: Sequence[int], B: Tensor, **given: Any) -> Tensor:
    require(B.ndim == 2)
    k, n = (B.mT if given["trans_b"] else B).shape
    require(shape[0] >= 0 and shape[1] == k)
    return values.new_empty((shape[0], n), dtype=given["dtype"])


OPERATORS = (
    Operator(matmul, _gemm, gradients.GEMM),
    *(
        Operator(function, _gemm, gradients.GEMM, output="C")
        for function in (gemm, optimized_gemm, splitk_gemm, gemm_with_bias, gemm_with_activation)
    ),
    Operator(gemv, _gemv, gradients.GEMV, output="y"),
    Operator(conv2d, _conv2d, output="output"),
    Operator(to_layout, _to_layout),
    Operator(linear, _linear, gradients.LINEAR, quantized=("x", "w")),
    Operator(quantized_gemm, _quantized_gemm, output="C", quantized=("B",)),
    Operator(int8_matmul, lambda **given: _gemm(**given, layout_c=None)),
    Operator(spmm_coo, _spmm_coo),
)
