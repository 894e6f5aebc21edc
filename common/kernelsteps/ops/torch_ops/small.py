"""The operators that multiply no matrices, their backward passes, and the shapes of the results."""

from typing import Any

import torch
from torch import Tensor

from kernelsteps.ops.small.activations import gelu, silu
from kernelsteps.ops.small.backward.pointwise import activation_backward, multiply_backward
from kernelsteps.ops.small.backward.rope_table import rope_angles_backward, rope_table_backward
from kernelsteps.ops.small.backward.rows import rmsnorm_backward, softmax_backward
from kernelsteps.ops.small.elementwise import mul
from kernelsteps.ops.small.rope import rope
from kernelsteps.ops.small.rope_table import rope_table
from kernelsteps.ops.small.rows import add_rmsnorm, rmsnorm, softmax
from kernelsteps.ops.torch_ops import small_gradients
from kernelsteps.ops.torch_ops.operator import Operator, broadcast, require
from kernelsteps.quant.tensor import QuantizedTensor, dequantize


def _like(x: Tensor, wanted: bool = True) -> Tensor:
    return x.new_empty(x.shape if wanted else 0)


def _like_x(x: Tensor, **_: Any) -> Tensor:
    return _like(x)


def _like_gradient(d_y: Tensor, **_: Any) -> Tensor:
    return _like(d_y)


def _mul(a: Tensor, b: Tensor, **_: Any) -> Tensor:
    return a.new_empty(broadcast(a.shape, b.shape))


def _dequantize(q: Any, dtype: torch.dtype | None, **_: Any) -> Any:
    require(isinstance(q, QuantizedTensor))
    return q._storage.new_empty(q.shape, dtype=dtype or torch.float32)


def _rmsnorm_backward(x: Tensor, weight: Tensor, for_weight: bool, **_: Any) -> tuple[Tensor, ...]:
    return _like(x), _like(weight, for_weight)


def _multiply_backward(d_c: Tensor, a: Tensor | None, b: Tensor | None) -> tuple[Tensor, ...]:
    batches, _, cols = d_c.shape
    return _like(d_c, b is not None), d_c.new_empty(0 if a is None else (batches, 1, cols))


OPERATORS = (
    Operator(softmax, _like_x, small_gradients.SOFTMAX),
    Operator(rmsnorm, _like_x, small_gradients.RMSNORM),
    Operator(
        add_rmsnorm, lambda x, **_: (_like(x), _like(x)), small_gradients.ADD_RMSNORM, results=2
    ),
    Operator(silu, _like_x, small_gradients.SILU),
    Operator(gelu, _like_x, small_gradients.GELU),
    Operator(rope, _like_x, small_gradients.ROPE),
    Operator(rope_table, _like_x, small_gradients.ROPE_TABLE),
    Operator(mul, _mul, small_gradients.MUL),
    Operator(dequantize, _dequantize, quantized=("q",)),
    Operator(softmax_backward, _like_gradient),
    Operator(rmsnorm_backward, _rmsnorm_backward, results=2),
    Operator(activation_backward, _like_gradient),
    Operator(multiply_backward, _multiply_backward, results=2),
    Operator(rope_table_backward, _like_gradient),
    Operator(rope_angles_backward, lambda cos, **_: (_like(cos), _like(cos)), results=2),
)
