"""The operators that have no derivative and no product."""

from typing import Any

import torch
from torch import Tensor

from kernelsteps.ops.activations import gelu, silu
from kernelsteps.ops.elementwise import mul
from kernelsteps.ops.quantized import QuantizedTensor, dequantize
from kernelsteps.ops.rope import rope
from kernelsteps.ops.rope_table import rope_table
from kernelsteps.ops.rows import add_rmsnorm, rmsnorm, softmax
from kernelsteps.ops.torch_ops.operator import Operator, broadcast, require


def _like_x(x: Tensor, **_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _mul(a: Tensor, b: Tensor, **_: Any) -> Tensor:
    return a.new_empty(broadcast(a.shape, b.shape))


def _dequantize(q: Any, dtype: torch.dtype | None, **_: Any) -> Any:
    require(isinstance(q, QuantizedTensor))
    return q._storage.new_empty(q.shape, dtype=dtype or torch.float32)


OPERATORS = (
    *(Operator(function, _like_x) for function in (softmax, rmsnorm, silu, gelu, rope, rope_table)),
    Operator(add_rmsnorm, lambda x, **_: (_like_x(x), _like_x(x)), results=2),
    Operator(mul, _mul),
    Operator(dequantize, _dequantize, stored=("q",)),
)
