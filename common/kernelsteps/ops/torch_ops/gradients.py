"""The derivatives of the products, which are products again, on the same kernels."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelsteps.ops.gemm.api import gemm
from kernelsteps.ops.gemm.variants import gemm_with_bias
from kernelsteps.ops.torch_ops.derivative import Derivative, Unsaved
from kernelsteps.ops.torch_ops.schema import Values
from kernelsteps.quant.tensor import dequantize

_SLOPES: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": lambda z: z > 0,
    "gelu": lambda z: torch.special.ndtr(z) + z * (-z * z / 2).exp() / math.sqrt(2 * math.pi),
    "swish": lambda z: z.sigmoid() * (1 + z * (-z).sigmoid()),
}


def _factor_type(operand: torch.dtype, gradient: torch.dtype) -> torch.dtype:
    """The type in which a gradient is multiplied: the operands', if that has the range for it."""
    too_narrow = operand.itemsize == 1 or (operand == torch.float16 and gradient != operand)
    return torch.float32 if too_narrow else operand


def _summed_product(
    pair: Sequence[Tensor], like: Any, dtype: torch.dtype, **options: Any
) -> Tensor:
    """left.mT @ right, summed over the leading axes along which `like` was broadcast.

    Those axes join the one that the product sums over, so no matrix is stored or rounded for each.
    """
    left, right = pair
    batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    own = (*[1] * (len(batch) + 2 - len(like.shape)), *like.shape[:-2])
    summed = [axis for axis in range(len(batch)) if own[axis] == 1]
    kept = [axis for axis in range(len(batch)) if axis not in summed]
    rows = math.prod(batch[axis] for axis in summed) * left.shape[-2]

    def folded(x: Tensor) -> Tensor:
        moved = x.to(dtype).expand(*batch, -1, -1).permute(*kept, *summed, -2, -1)
        return moved.reshape(*(batch[axis] for axis in kept), rows, x.shape[-1])

    product: Tensor = gemm(folded(left), folded(right), trans_a=True, **options)
    return product.reshape(like.shape).to(like.dtype)


def _sum_to(gradient: Tensor, shape: Sequence[int], like: Any) -> Tensor:
    """The gradient of a bias that was broadcast from `shape`."""
    wide = gradient.to(torch.promote_types(gradient.dtype, like.dtype))
    return wide.sum_to_size(shape).reshape(like.shape).to(like.dtype)


def _before_activation(A: Tensor, B: Tensor, given: Values) -> Tensor:
    """The unrounded sums, computed again, since the fused kernel never stored them."""
    options = {name: given[name] for name in ("alpha", "trans_a", "trans_b", "device_id")}
    options["dtype"] = torch.float64 if A.dtype == torch.float64 else torch.float32
    sums: Tensor = (
        gemm_with_bias(A, B, given["bias"], bias_axis=given["bias_axis"], **options)
        if "bias" in given
        else gemm(A, B, **options)
    )
    return sums


def _of_gemm(
    gradients: Sequence[Tensor], wanted: Collection[str], A: Any, B: Any, **given: Any
) -> dict[str, Tensor]:
    (d_c,), found = gradients, {}
    trans_a, trans_b = given["trans_a"], given["trans_b"]
    options = {"alpha": given.get("alpha", 1.0), "device_id": given["device_id"]}
    options["dtype"] = _factor_type(A.dtype, d_c.dtype)
    if slope := _SLOPES.get(given.get("activation", "none")):
        d_c = d_c * slope(_before_activation(A, B, given))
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


def _gemm_reads(given: Values) -> dict[str, list[str]]:
    if given.get("activation") in _SLOPES:
        return {name: ["A", "B", "bias"] for name in ("A", "B", "bias")}
    return {"A": ["B"], "B": ["A"], "bias": []}


def _of_gemv(
    gradients: Sequence[Tensor], wanted: Collection[str], A: Any, x: Any, **given: Any
) -> dict[str, Tensor]:
    (d_y,), found, trans = gradients, {}, given["trans"]
    options = {"alpha": given["alpha"], "device_id": given["device_id"]}
    options["dtype"] = _factor_type(A.dtype, d_y.dtype)
    if "A" in wanted:
        pair = d_y[None], x[None]
        found["A"] = _summed_product(pair[::-1] if trans else pair, A, **options)
    if "x" in wanted:
        column = Unsaved((*x.shape, 1), x.dtype)
        found["x"] = _summed_product((A.mT if trans else A, d_y[:, None]), column, **options)[:, 0]
    return found


def _of_linear(
    gradients: Sequence[Tensor], wanted: Mapping[str, Unsaved], x: Any, w: Any, bias: Any, **_: Any
) -> dict[str, Tensor]:
    """Rounding x to eight bits counts as changing nothing, since its true derivative is 0."""
    (d_y,), found = gradients, {}
    (n, k), m = w.shape, math.prod(x.shape[:-1])
    rows = d_y.reshape(m, n)
    if "x" in wanted or "x_origin" in wanted:
        weights = w if isinstance(w, Tensor) else dequantize(w, d_y.dtype)
        found["x"] = found["x_origin"] = gemm(rows, weights).reshape(x.shape)
    if "w" in wanted:
        found["w"] = gemm(rows, x.reshape(m, k), trans_a=True)
    if "w_origin" in wanted:  # any gradient will do, since it only goes on to raise an error
        found["w_origin"] = d_y.new_zeros(wanted["w_origin"].shape, dtype=wanted["w_origin"].dtype)
    if "bias" in wanted:
        found["bias"] = _sum_to(rows, (n,), bias)
    return found


_PRODUCTS = [
    "gemm",
    "matmul",
    "optimized_gemm",
    "splitk_gemm",
    "gemm_with_bias",
    "gemm_with_activation",
]
_LINEAR_READS = {"x": ["w"], "x_origin": ["w"], "w": ["x"], "w_origin": [], "bias": []}
DERIVATIVES = {
    **dict.fromkeys(_PRODUCTS, Derivative(_of_gemm, _gemm_reads)),
    "gemv": Derivative(_of_gemv, lambda _: {"A": ["x"], "x": ["A"]}),
    "linear": Derivative(_of_linear, lambda _: _LINEAR_READS),
}
