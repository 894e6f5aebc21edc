"""The operators that multiply matrices, and the shapes and types of their results."""

from typing import Any

import torch
from torch import Tensor

from kernelsteps.ops.gemm import gemm, matmul
from kernelsteps.ops.linear import linear
from kernelsteps.ops.quantized_gemm import quantized_gemm
from kernelsteps.ops.torch_ops import gradients
from kernelsteps.ops.torch_ops.operator import Operator, broadcast, require


def _result_type(element: torch.dtype, asked: torch.dtype | None) -> torch.dtype:
    if not element.is_floating_point:
        return asked or torch.int32
    return asked or (element if element.itemsize > 1 else torch.float16)


def _gemm(A: Tensor, B: Tensor, trans_a: bool, trans_b: bool, **given: Any) -> Tensor:
    require(A.ndim >= 2 and B.ndim >= 2)
    left, right = (A.mT if trans_a else A).shape, (B.mT if trans_b else B).shape
    require(left[-1] == right[-2])
    shape = *broadcast(left[:-2], right[:-2]), left[-2], right[-1]
    return A.new_empty(shape, dtype=_result_type(A.dtype, given["dtype"]))


def _linear(x: Any, w: Any, **_: Any) -> Any:
    require(len(w.shape) == 2 and len(x.shape) >= 1 and x.shape[-1] == w.shape[1])
    shape = *x.shape[:-1], w.shape[0]
    if isinstance(x, Tensor):
        return x.new_empty(shape)
    return x._storage.new_empty(shape, dtype=torch.float32)


def _quantized_gemm(A: Tensor, B: Any, **given: Any) -> Tensor:
    require(A.ndim == 2 and len(B.shape) == 2 and A.shape[1] == B.shape[0])
    return A.new_empty((A.shape[0], B.shape[1]), dtype=given["dtype"] or torch.float16)


OPERATORS = (
    Operator(matmul, _gemm, gradients.GEMM),
    Operator(gemm, _gemm, gradients.GEMM, output="C"),
    Operator(linear, _linear, gradients.LINEAR, stored=("x", "w")),
    Operator(quantized_gemm, _quantized_gemm, output="C", stored=("B",)),
)
