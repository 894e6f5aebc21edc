"""Check softmax, RMSNorm, the activations and RoPE, and time them beside a copy."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Generator, Tensor

from kernelsteps.bench.suites.bandwidth import Calls, copy_of, rates
from kernelsteps.measure.case import Candidate, Comparison
from kernelsteps.measure.checker import Expectation
from kernelsteps.measure.small_reference import (
    expect_gelu,
    expect_rmsnorm,
    expect_rope,
    expect_silu,
    expect_softmax,
)
from kernelsteps.ops.small.activations import gelu, silu
from kernelsteps.ops.small.rope import STYLES, rope
from kernelsteps.ops.small.rows import rmsnorm, softmax
from kernelsteps.runtime import dtypes

ARRAY_BYTES = 2**28  # far beyond any L2 cache
ROW_LENGTHS = (64, 1001, 4096, 32768)
VOCABULARY = 128256  # Llama 3's, which is too long for a block's registers
LADDER_LENGTHS = (1024, 32768, VOCABULARY)
HEADS = (8, 1024, 128)  # one entry of RoPE's batch
_CHECKED_ELEMENTS = 2**20


def _values(generator: Generator, dtype: torch.dtype) -> Tensor:
    size = ARRAY_BYTES // dtype.itemsize
    return torch.randn(size, dtype=dtype, generator=generator, device=generator.device)


def _shaped(values: Tensor, *shape: int) -> Tensor:
    return values[: len(values) - len(values) % math.prod(shape)].view(-1, *shape)


def _candidate(
    name: str,
    x: Tensor,
    operator: Callable[..., Tensor],
    expect: Callable[..., Expectation],
    **options: object,
) -> Candidate:
    """The first axis of x is a batch, whose last entries are checked."""
    last = -max(1, _CHECKED_ELEMENTS // x[0].numel())
    return Candidate(
        f"{dtypes.of(x.dtype).name} {name}",
        lambda _: operator(x, **options),
        Comparison(lambda: expect(x[last:], **options), decode=lambda y: y[last:]),
        counts={"bytes": 2 * x.nbytes},
    )


def _operators(generator: Generator, dtype: torch.dtype) -> Calls:
    yield copy_of(values := _values(generator, dtype))
    shaped = partial(_shaped, values)
    for cols in (*ROW_LENGTHS, VOCABULARY):
        yield _candidate(f"softmax, rows of {cols:,}", shaped(cols), softmax, expect_softmax)
    for cols in ROW_LENGTHS:
        name = f"RMSNorm, rows of {cols:,}"
        yield _candidate(name, shaped(cols), rmsnorm, expect_rmsnorm, weight=values[:cols])
    yield _candidate("SiLU", values, silu, expect_silu)
    yield _candidate("GELU", values, gelu, expect_gelu)
    yield _candidate("GELU by tanh", values, gelu, expect_gelu, approximate="tanh")
    for style in STYLES:
        yield _candidate(f"RoPE, {style}", shaped(*HEADS), rope, expect_rope, style=style)


def bandwidths() -> dict[str, float]:
    """Bytes read and written a second: for each type by a copy, and by each operator."""
    types = torch.float32, torch.float16, torch.bfloat16
    return {name: rate for dtype in types for name, rate in rates(_operators, dtype).items()}


def softmax_rates(kernels: Sequence[str]) -> dict[str, float]:
    """The same in float32, for these rungs of softmax on rows of each of LADDER_LENGTHS."""

    def calls(generator: Generator) -> Calls:
        yield copy_of(values := _values(generator, torch.float32))
        for kernel, cols in itertools.product(dict.fromkeys(kernels), LADDER_LENGTHS):
            operator = partial(softmax, kernel=kernel)
            yield _candidate(f"{kernel}, {cols}", _shaped(values, cols), operator, expect_softmax)

    return rates(calls)
