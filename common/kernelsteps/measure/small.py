"""Check softmax, RMSNorm, the activations and RoPE, and time them beside a copy."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from kernelsteps.measure import timer
from kernelsteps.measure.checker import Expectation
from kernelsteps.measure.room import needs_room
from kernelsteps.measure.trials import judged
from kernelsteps.ops.activations import gelu, silu
from kernelsteps.ops.rope import STYLES, rope
from kernelsteps.ops.rows import rmsnorm, softmax
from kernelsteps.runtime.errors import KernelError

ARRAY_BYTES = 2**28  # far beyond any L2 cache
ROW_LENGTHS = (64, 1001, 4096, 32768)
VOCABULARY = 128256  # Llama 3's, which is too long for a block's registers
LADDER_LENGTHS = (1024, 32768, VOCABULARY)
_CHECKED_ELEMENTS = 2**20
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
    """In float64."""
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


_Case = tuple[str, Tensor, Callable[..., Tensor], Callable[..., Expectation]]


def _shaped(values: Tensor, *shape: int) -> Tensor:
    return values[: len(values) - len(values) % math.prod(shape)].view(-1, *shape)


def _cases(values: Tensor) -> Iterator[_Case]:
    """A name, an input whose first axis is a batch, the operator, and what it must give."""
    shaped = partial(_shaped, values)

    def given(case: _Case, **arguments: object) -> _Case:
        name, x, operator, expect = case
        return name, x, partial(operator, **arguments), partial(expect, **arguments)

    for cols in (*ROW_LENGTHS, VOCABULARY):
        yield f"softmax, rows of {cols:,}", shaped(cols), softmax, expect_softmax
    for cols in ROW_LENGTHS:
        name = f"RMSNorm, rows of {cols:,}"
        yield given((name, shaped(cols), rmsnorm, expect_rmsnorm), weight=values[:cols])
    yield "SiLU", values, silu, expect_silu
    yield "GELU", values, gelu, expect_gelu
    yield given(("GELU by tanh", values, gelu, expect_gelu), approximate="tanh")
    for style in STYLES:
        yield given((f"RoPE, {style}", shaped(8, 1024, 128), rope, expect_rope), style=style)


def _rival(operator: Callable[[Tensor], Tensor], x: Tensor) -> timer.Rival:
    return lambda index: operator(x)


@needs_room
def _rates(name: str, cases: Callable[[Tensor], Iterable[_Case]]) -> dict[str, float]:
    """Check the cases for one type, and race them beside a copy."""
    dtype = getattr(torch, name)
    values = torch.randn(ARRAY_BYTES // dtype.itemsize, dtype=dtype, device="cuda")
    work: dict[str, tuple[Callable[[Tensor], Tensor], Tensor]]
    work = {f"copy of {name}": (torch.neg, values)}
    for case, x, operator, expect in cases(values):
        last = -max(1, _CHECKED_ELEMENTS // x[0].numel())
        verdict = judged(case, expect(x[last:]), operator(x)[last:])
        if not verdict.passed:
            raise KernelError(f"{case} is wrong for {name}: {verdict.detail}")
        work[f"{name} {case}"] = operator, x
    timings = timer.race({key: _rival(*pair) for key, pair in work.items()})
    return {key: 2 * x.nbytes / timings[key].median for key, (_, x) in work.items()}


def bandwidths() -> dict[str, float]:
    """Bytes read and written a second: for each type by a copy, and by each operator."""
    names = "float32", "float16", "bfloat16"
    return {key: rate for name in names for key, rate in _rates(name, _cases).items()}


def softmax_rates(kernels: Sequence[str]) -> dict[str, float]:
    """The same in float32, for these rungs of softmax on rows of each of LADDER_LENGTHS."""

    def cases(values: Tensor) -> Iterator[_Case]:
        for kernel, cols in itertools.product(kernels, LADDER_LENGTHS):
            operator = partial(softmax, kernel=kernel)
            yield f"{kernel}, {cols}", _shaped(values, cols), operator, expect_softmax

    return _rates("float32", cases)
