"""Attention in plain PyTorch and float64, and how far from that a kernel may be."""

import math

import torch
from torch import Tensor

from kernelsteps.measure.checker import Expectation

_SCORES_AT_ONCE = 2**27


def hidden(queries: int, keys: int, causal: bool | str, device: torch.device) -> Tensor:
    """Which keys each query may not see."""
    diagonal = {False: keys, "top_left": 0}.get(causal, keys - queries)
    return torch.ones(queries, keys, dtype=torch.bool, device=device).triu(diagonal + 1)


def reference(
    q: Tensor, k: Tensor, v: Tensor, causal: bool | str = False, scale: float | None = None
) -> tuple[Tensor, Tensor]:
    """O and the log-sum-exp, for arrays of (..., heads, length, head size). Autograd can follow."""
    k, v = (x.double().repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q.double() @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    mask = hidden(q.shape[-2], k.shape[-2], causal, q.device)
    blind = mask.all(-1)  # queries that see no key are given every key, and then zeros
    scores = scores.masked_fill(mask & ~blind[:, None], -math.inf)
    o = (scores.softmax(-1) @ v).masked_fill(blind[:, None], 0)
    return o, scores.logsumexp(-1).masked_fill(blind, -math.inf)


def expect(q: Tensor, k: Tensor, v: Tensor, causal: bool | str = False) -> Expectation:
    """For arrays of (batch, heads, length, head size) with values of ordinary size.

    Each weight may be rounded to the arrays' type, and so is the result. Besides, a weight inherits
    its score's float32 error. Long sequences go a few heads at a time, so that memory suffices.
    """
    group, heads = q.shape[1] // k.shape[1], q.shape[0] * q.shape[1]
    flat_k, flat_v = k.flatten(0, 1), torch.cat([v, v.abs()], -1).flatten(0, 1)
    at_once = max(_SCORES_AT_ONCE // max(q.shape[2] * k.shape[2], 1), 1)
    parts = []
    for own in torch.arange(heads, device=q.device).split(at_once):
        given = q.flatten(0, 1)[own], flat_k[own // group], flat_v[own // group]
        parts.append(reference(*given, causal)[0])
    exact, sizes = torch.cat(parts).unflatten(0, q.shape[:2]).chunk(2, -1)
    limits = torch.finfo(q.dtype)
    bound = sizes * (limits.eps / 2 + 2e-5) + exact.abs() * limits.eps / 2
    return Expectation(exact, bound + limits.smallest_normal * limits.eps)
