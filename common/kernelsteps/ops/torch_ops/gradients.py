"""The derivatives of the products, which are products again, on the same kernels."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernelsteps.ops.gemm import gemm
from kernelsteps.ops.quantized import dequantize
from kernelsteps.ops.torch_ops.derivative import Derivative


def _summed_product(pair: Sequence[Tensor], like: Any, **options: Any) -> Tensor:
    """left.mT @ right, summed over the leading axes along which `like` was broadcast.

    Those axes join the one that the product sums over, so no matrix is stored or rounded for each.
    """
    left, right = pair
    batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    own = (*[1] * (len(batch) + 2 - len(like.shape)), *like.shape[:-2])
    summed = [axis for axis in range(len(batch)) if own[axis] == 1]
    kept = [axis for axis in range(len(batch)) if axis not in summed]
    rows = math.prod(batch[axis] for axis in summed) * left.shape[-2]
    # No gradient survives rounding to eight bits before it is multiplied.
    dtype = like.dtype if like.dtype.itemsize > 1 else torch.float32

    def folded(x: Tensor) -> Tensor:
        moved = x.to(dtype).expand(*batch, -1, -1).permute(*kept, *summed, -2, -1)
        return moved.reshape(*(batch[axis] for axis in kept), rows, x.shape[-1])

    product: Tensor = gemm(folded(left), folded(right), trans_a=True, **options)
    return product.reshape(like.shape).to(like.dtype)


def _sum_to(gradient: Tensor, shape: Sequence[int], like: Any) -> Tensor:
    """The gradient of a bias that was broadcast from `shape`."""
    wide = gradient.to(torch.promote_types(gradient.dtype, like.dtype))
    return wide.sum_to_size(shape).reshape(like.shape).to(like.dtype)


def _of_gemm(
    gradients: Sequence[Tensor], wanted: Sequence[str], A: Any, B: Any, **given: Any
) -> dict[str, Tensor]:
    (d_c,), found = gradients, {}
    trans_a, trans_b = given["trans_a"], given["trans_b"]
    options = {"alpha": given.get("alpha", 1.0), "device_id": given.get("device_id")}
    options = {name: value for name, value in options.items() if value is not None}
    if "A" in wanted:
        pair = d_c.mT, B if trans_b else B.mT
        found["A"] = _summed_product(pair[::-1] if trans_a else pair, A, **options)
    if "B" in wanted:
        pair = A.mT if trans_a else A, d_c
        found["B"] = _summed_product(pair[::-1] if trans_b else pair, B, **options)
    if "bias" in wanted:
        shape = given["bias"].shape
        by_rows = len(shape) == 1 and given["bias_axis"] == 0
        found["bias"] = _sum_to(d_c, (*shape, 1) if by_rows else shape, given["bias"])
    return found


def _of_linear(
    gradients: Sequence[Tensor], wanted: Sequence[str], x: Any, w: Any, bias: Any, **_: Any
) -> dict[str, Tensor]:
    """Rounding x to Q8_1 counts as changing nothing, since its true derivative is 0."""
    (d_y,), found = gradients, {}
    (n, k), m = w.shape, math.prod(x.shape[:-1])
    rows = d_y.reshape(m, n)
    if "x" in wanted:
        weights = w if isinstance(w, Tensor) else dequantize(w, d_y.dtype)
        found["x"] = gemm(rows, weights).reshape(x.shape)
    if "w" in wanted:
        found["w"] = gemm(rows, x.reshape(m, k), trans_a=True)
    if "bias" in wanted:
        found["bias"] = _sum_to(rows, (n,), bias)
    return found


GEMM = Derivative(_of_gemm, {"A": ["B"], "B": ["A"], "bias": []})
LINEAR = Derivative(_of_linear, {"x": ["w"], "w": ["x"], "bias": []})
