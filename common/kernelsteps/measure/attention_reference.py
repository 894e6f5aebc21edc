"""Attention in plain PyTorch and float64, and how far from that a kernel may be."""

import math

import torch
from torch import Tensor

from kernelsteps.measure.checker import Expectation

_ELEMENTS_AT_ONCE = 2**27


def hidden(queries: int, keys: int, causal: bool | str, device: torch.device) -> Tensor:
    """Which keys each query may not see."""
    diagonal = {False: keys, "top_left": 0}.get(causal, keys - queries)
    return torch.ones(queries, keys, dtype=torch.bool, device=device).triu(diagonal + 1)


def _weights(q: Tensor, k: Tensor, causal: bool | str) -> tuple[Tensor, Tensor]:
    """The softmax, and the log-sum-exp. Queries that see no key get every key, and then zeros."""
    mask = hidden(q.shape[-2], k.shape[-2], causal, q.device)
    blind = mask.all(-1, keepdim=True)
    scores = (q * q.shape[-1] ** -0.5 @ k.mT).masked_fill(mask & ~blind, -math.inf)
    lse = scores.logsumexp(-1, keepdim=True)
    return (scores - lse.masked_fill(blind, math.inf)).exp(), lse.masked_fill(blind, -math.inf)[
        ..., 0
    ]


def reference(q: Tensor, k: Tensor, v: Tensor, causal: bool | str = False) -> tuple[Tensor, Tensor]:
    """O and the log-sum-exp, for arrays of (..., heads, length, head size). Autograd can follow."""
    k, v = (x.double().repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    weights, lse = _weights(q.double(), k, causal)
    return weights @ v, lse


def expect(q: Tensor, k: Tensor, v: Tensor, causal: bool | str = False) -> Expectation:
    """For arrays of (batch, heads, length, head size) with values of ordinary size.

    Each weight may be rounded to the arrays' type, in either direction, and so is the result.
    Besides, a weight inherits its score's float32 error. Only a few heads are held at a time.
    """
    group, limits = q.shape[1] // k.shape[1], torch.finfo(q.dtype)
    at_once = max(_ELEMENTS_AT_ONCE // max(k.shape[2] * max(q.shape[2:]), 1), 1)
    exact, bound = [], []
    for own in torch.arange(q.shape[0] * q.shape[1], device=q.device).split(at_once):
        keys, values = (x.flatten(0, 1)[own // group].double() for x in (k, v))
        weights, _ = _weights(q.flatten(0, 1)[own].double(), keys, causal)
        exact.append(weights @ values)
        sizes, spread = weights @ values.abs(), (weights.square_() @ values.square()).sqrt_()
        rounded = torch.minimum(sizes, 5 * spread) + exact[-1].abs()
        bound.append(rounded * limits.eps / 2 + 2e-5 * sizes + limits.smallest_normal * limits.eps)
    return Expectation(*(torch.cat(parts).view(q.shape) for parts in (exact, bound)))
