"""Attention in plain PyTorch and float64, and how far from that a kernel may be."""

import math

import torch
from torch import Tensor

from kernelsteps.measure.checker import Expectation, slices

_ALL = slice(None)


def hidden(
    queries: int, keys: int, causal: bool | str, device: torch.device, rows: slice = _ALL
) -> Tensor:
    """Which keys each query may not see, or each of those in `rows`."""
    diagonal = {False: keys, "top_left": 0}.get(causal, keys - queries)
    last_seen = torch.arange(queries, device=device)[rows, None] + diagonal
    return torch.arange(keys, device=device) > last_seen


def _weights(q: Tensor, k: Tensor, causal: bool | str, rows: slice = _ALL) -> tuple[Tensor, Tensor]:
    """The softmax, and the log-sum-exp. Queries that see no key get every key, and then zeros."""
    mask = hidden(q.shape[-2], k.shape[-2], causal, q.device, rows)
    blind = mask.all(-1, keepdim=True)
    scaled = q[..., rows, :].double() * q.shape[-1] ** -0.5
    scores = (scaled @ k.mT).masked_fill(mask & ~blind, -math.inf)
    lse = scores.logsumexp(-1, keepdim=True)
    weights = (scores - lse.masked_fill(blind, math.inf)).exp()
    return weights, lse.masked_fill(blind, -math.inf)[..., 0]


def reference(q: Tensor, k: Tensor, v: Tensor, causal: bool | str = False) -> tuple[Tensor, Tensor]:
    """O and the log-sum-exp, for arrays of (..., heads, length, head size). Autograd can follow."""
    k, v = (x.double().repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    weights, lse = _weights(q, k, causal)
    return weights @ v, lse


def gradients(q: Tensor, k: Tensor, v: Tensor, d_o: Tensor, causal: bool) -> list[Tensor]:
    """dQ, dK and dV for one head of (length, head size), summed over a few queries at a time."""
    q, k, v = (x.detach().double().requires_grad_() for x in (q, k, v))
    sums = [torch.zeros_like(x) for x in (q, k, v)]
    for rows in slices(len(q), len(k)):
        o = _weights(q, k, causal, rows)[0] @ v
        parts = torch.autograd.grad(o, (q, k, v), d_o[rows].double())
        sums = [total + part for total, part in zip(sums, parts, strict=True)]
    return sums


def _score_errors(q: Tensor, k: Tensor) -> Tensor:
    """For each query, a bound on the float32 error of its scores, as for a product."""
    dim = q.shape[-1]
    longest = k.norm(dim=-1).amax(-1)[:, None, None]
    sizes: Tensor = q.double().norm(dim=-1, keepdim=True) * longest * dim**-0.5
    return sizes * (2 * math.sqrt(dim) + 8) * 2.0**-24


def expect(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool | str = False,
    far_scores: bool = False,
    dtype: torch.dtype | None = None,
) -> Expectation:
    """For arrays of (batch, heads, length, head size). Scores are small unless `far_scores`.

    Each weight may be rounded to `dtype`, by default the arrays' own, in either direction, and so
    is the result. Besides, a weight inherits its score's float32 error. Only a few heads are held
    at a time, or of a long one a few queries.
    """
    shape, length = q.shape, k.shape[2]
    group, limits = q.shape[1] // k.shape[1], torch.finfo(dtype or q.dtype)
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    exact, bound = (q.new_empty(q.shape, dtype=torch.float64) for _ in range(2))
    kv_heads = torch.arange(len(q), device=q.device) // group
    for heads in slices(len(q), max(length, shape[3]) * max(shape[2:])):
        keys, values = (x[kv_heads[heads]].double() for x in (k, v))
        for rows in slices(shape[2], length):
            weights, _ = _weights(q[heads], keys, causal, rows)
            exact[heads, rows] = o = weights @ values
            sizes, spread = weights @ values.abs(), (weights.square_() @ values.square()).sqrt_()
            rounded = torch.minimum(sizes, 5 * spread) + o.abs()
            inherited = 2e-5 + (_score_errors(q[heads, rows], keys) if far_scores and length else 0)
            bound[heads, rows] = rounded * limits.eps / 2 + inherited * sizes
    bound += limits.smallest_normal * limits.eps
    return Expectation(exact.view(shape), bound.view(shape))
