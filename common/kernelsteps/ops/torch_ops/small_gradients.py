"""The derivatives of the small operators: what each saves, and which backward kernels it calls."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelsteps.ops.small.backward.pointwise import activation_backward, multiply_backward
from kernelsteps.ops.small.backward.rope_table import rope_angles_backward, rope_table_backward
from kernelsteps.ops.small.backward.rows import rmsnorm_backward, softmax_backward
from kernelsteps.ops.small.rope import rope
from kernelsteps.ops.torch_ops.derivative import Derivative, Unsaved

Wanted = Mapping[str, Unsaved]
Found = dict[str, Tensor]


def _of_softmax(gradients: Sequence[Tensor], wanted: Wanted, y: Tensor, **_: Any) -> Found:
    return {"x": softmax_backward(y, gradients[0])}


def _of_rmsnorm(
    gradients: Sequence[Tensor], wanted: Wanted, x: Tensor, weight: Tensor, eps: float
) -> Found:
    for_weight = "weight" in wanted
    d_x, d_weight = rmsnorm_backward(x, weight, gradients[0], eps=eps, for_weight=for_weight)
    return {"x": d_x, "weight": d_weight}


def _of_add_rmsnorm(
    gradients: Sequence[Any], wanted: Wanted, total: Tensor, weight: Tensor, eps: float, **_: Any
) -> Found:
    """It reads the sum, which is one array, and not its two terms."""
    d_y, d_total = gradients
    if d_y is None:
        return {"x": d_total, "residual": d_total}
    for_weight = "weight" in wanted
    d_x, d_weight = rmsnorm_backward(total, weight, d_y, d_total, eps=eps, for_weight=for_weight)
    return {"x": d_x, "residual": d_x, "weight": d_weight}


def _of_silu(gradients: Sequence[Tensor], wanted: Wanted, x: Tensor) -> Found:
    return {"x": activation_backward(x, gradients[0], activation="silu")}


def _of_gelu(gradients: Sequence[Tensor], wanted: Wanted, x: Tensor, approximate: str) -> Found:
    activation = "tanh_gelu" if approximate == "tanh" else "gelu"
    return {"x": activation_backward(x, gradients[0], activation=activation)}


def _of_rope(
    gradients: Sequence[Tensor], wanted: Wanted, x: Unsaved, positions: Tensor | None, **given: Any
) -> Found:
    """A rotation's transpose is the rotation back."""
    (d_y,) = gradients
    places = torch.arange(x.shape[-2], device=d_y.device) if positions is None else positions.long()
    return {"x": rope(d_y, -places, **given)}


def _of_rope_table(
    gradients: Sequence[Tensor], wanted: Wanted, x: Any, cos: Any, sin: Any, **given: Any
) -> Found:
    (d_y,), found = gradients, {}
    if "x" in wanted:
        found["x"] = rope_table_backward(d_y, cos, sin, **given)
    if "cos" in wanted or "sin" in wanted:
        found["cos"], found["sin"] = rope_angles_backward(x, d_y, cos, **given)
    return found


def _repeated_axes(shape: Sequence[int], result: Sequence[int]) -> list[int]:
    """The axes of the result along which a factor of this shape was broadcast."""
    padded = (*[1] * (len(result) - len(shape)), *shape)
    return [axis for axis in range(len(result)) if padded[axis] == 1 and result[axis] != 1]


def _of_factors(d_c: Tensor, a: Any, b: Any, for_a: bool, for_b: bool) -> tuple[Tensor, Tensor]:
    """The gradient of b, after that of a, which may be asked for only if a was not broadcast."""
    shape, repeated = d_c.shape, _repeated_axes(b.shape, d_c.shape)
    # The kernel sums over one axis, between two others. So those of b's repeats move together,
    # which takes a copy if other axes lie between them.
    kept = [axis for axis in range(len(shape)) if axis not in repeated]
    before = [axis for axis in kept if repeated and axis < repeated[0]]
    after = kept[len(before) :]
    order = [*before, *repeated, *after]
    batches, rows, cols = (
        math.prod([shape[i] for i in part]) for part in (before, repeated, after)
    )

    def folded(x: Tensor) -> Tensor:
        return x.expand(shape).permute(order).reshape(batches, rows, cols)

    factor = b.reshape(batches, 1, cols) if for_a else None
    d_a, d_b = multiply_backward(folded(d_c), folded(a) if for_b else None, factor)
    if for_a:
        back = [order.index(axis) for axis in range(len(shape))]
        d_a = d_a.reshape([shape[axis] for axis in order]).permute(back).reshape(a.shape)
    return d_a, d_b.reshape(b.shape) if for_b else d_b


def _of_mul(gradients: Sequence[Tensor], wanted: Wanted, **factors: Any) -> Found:
    (d_c,), found = gradients, {}
    for whole, other in ("ab", "ba"):
        if not _repeated_axes(factors[whole].shape, d_c.shape):  # one launch gives both
            pair = _of_factors(
                d_c, factors[whole], factors[other], whole in wanted, other in wanted
            )
            return {whole: pair[0], other: pair[1]}
    for first, second in ("ab", "ba"):
        if second in wanted:
            found[second] = _of_factors(d_c, factors[first], factors[second], False, True)[1]
    return found


DERIVATIVES = {
    "softmax": Derivative(_of_softmax, lambda _: {"x": []}, results=("y",)),
    "rmsnorm": Derivative(_of_rmsnorm, lambda _: dict.fromkeys(("x", "weight"), ("x", "weight"))),
    "add_rmsnorm": Derivative(
        _of_add_rmsnorm,
        lambda _: dict.fromkeys(("x", "residual", "weight"), ("weight",)),
        results=(None, "total"),
    ),
    "silu": Derivative(_of_silu, lambda _: {"x": ["x"]}),
    "gelu": Derivative(_of_gelu, lambda _: {"x": ["x"]}),
    "rope": Derivative(_of_rope, lambda _: {"x": ["positions"]}),
    "rope_table": Derivative(
        _of_rope_table,
        lambda _: {
            "x": ["cos", "sin", "positions"],
            "cos": ["x", "cos", "positions"],
            "sin": ["x", "cos", "positions"],
        },
    ),
    "mul": Derivative(_of_mul, lambda _: {"a": ["b"], "b": ["a"]}),
}
