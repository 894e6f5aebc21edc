"""The small operators in float64, and how far from that a kernel may be."""

import math

import torch
from torch import Tensor

from kernelsteps.measure.checker import Expectation

_FP32_ROUNDING = 2.0**-24


def _within(exact: Tensor, roundings: Tensor, dtype: torch.dtype) -> Expectation:
    """Allow for rounding to float32 values whose sizes add up to `roundings`, and then to dtype."""
    limits = torch.finfo(dtype)
    last = exact.abs() * (limits.eps / 2) + 2 * limits.smallest_normal * limits.eps
    return Expectation(exact, roundings * _FP32_ROUNDING + last)


def expect_softmax(x: Tensor) -> Expectation:
    """An exponent's rounding grows with its size, and a sum's with the root of its length."""
    wide = x.double()
    empty = wide.isneginf().all(-1, keepdim=True)
    exact = wide.softmax(-1).masked_fill(empty, 0)
    exponents = -torch.xlogy(exact, exact)  # -log(y) is at least as large as the exponent
    return _within(exact, 3 * exponents + exact * (48 + math.sqrt(x.shape[-1]) / 2), x.dtype)


def expect_rmsnorm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Expectation:
    """All the terms of the sum are positive, so every error is relative."""
    wide = x.double()
    exact = wide / (wide.square().mean(-1, keepdim=True) + eps).sqrt() * weight.double()
    return _within(exact, exact.abs() * (16 + math.sqrt(x.shape[-1]) / 4), x.dtype)


def _expect_gated(x: Tensor, gate: Tensor) -> Expectation:
    """x * sigmoid(gate). Once exp(-gate) passes 2^126, the quotient may be taken for zero."""
    exact = x.double() * gate.sigmoid()
    roundings = exact.abs() * (12 - 8 * gate.clamp(-1000, 0))
    return _within(exact, torch.where(gate < -87, exact.abs() / _FP32_ROUNDING, roundings), x.dtype)


def expect_silu(x: Tensor) -> Expectation:
    """Its errors are relative, even far to the left."""
    return _expect_gated(x, x.double())


def expect_gelu(x: Tensor, approximate: str = "none") -> Expectation:
    """In the exact one, 1 + erf cancels on the left, so its errors are relative to x."""
    wide = x.double()
    if approximate == "tanh":
        return _expect_gated(x, math.sqrt(8 / math.pi) * (wide + 0.044715 * wide**3))
    return _within(wide * torch.special.ndtr(wide), 4 * wide.abs(), x.dtype)


def expect_rope(
    x: Tensor, positions: Tensor | None = None, theta: float = 10000.0, style: str = "neox"
) -> Expectation:
    """An element's errors are relative to the length of its pair."""
    length, dim = x.shape[-2:]
    places = torch.arange(length, device=x.device) if positions is None else positions
    if places.ndim == 2:
        places = places.reshape(*(len(places), *(1,) * x.ndim)[: x.ndim - 2], length)
    pair = torch.arange(dim // 2, dtype=torch.float64, device=x.device)
    angles = places[..., None] * theta ** (-2 * pair / dim)
    shape, axis = ((2, dim // 2), -2) if style == "neox" else ((dim // 2, 2), -1)
    a, b = x.double().unflatten(-1, shape).unbind(axis)
    cos, sin = angles.cos(), angles.sin()
    exact = torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2)
    # An angle is rounded as a double, 2^29 times more finely, a few dozen times.
    roundings = a.hypot(b) * (24 + angles.abs() * 2.0**-24)
    return _within(exact, torch.stack([roundings, roundings], axis).flatten(-2), x.dtype)


def exact_rope_table(
    x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None, style: str = "neox"
) -> Tensor:
    """What `rope_table` must give, in float64."""
    batches, (length, dim) = len(x) if x.ndim > 2 else 1, x.shape[-2:]
    places = torch.arange(length, device=x.device) if positions is None else positions.long()
    entries = torch.arange(batches, device=x.device)[:, None]
    leading = (batches, *(1,) * x.ndim)[: x.ndim - 2]
    cos, sin = (
        table.double().expand(batches, -1, -1)[entries, places].view(*leading, length, -1)
        for table in (cos, sin)
    )
    pairs = min(cos.shape[-1], dim // 2)
    order = torch.arange(2 * pairs, device=x.device)
    first, second = order.view(2, pairs) if style == "neox" else order.view(pairs, 2).T
    i, j = (first, second) if cos.shape[-1] == dim else (order[:pairs],) * 2
    y = x.to(torch.float64, copy=True)
    a, b = y[..., first], y[..., second]
    y[..., first] = a * cos[..., i] - b * sin[..., i]
    y[..., second] = a * sin[..., j] + b * cos[..., j]
    return y
