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
from kernelsteps.measure.small_reference import (
    expect_gelu,
    expect_rmsnorm,
    expect_rope,
    expect_silu,
    expect_softmax,
)
from kernelsteps.measure.trials import judged
from kernelsteps.ops.small.activations import gelu, silu
from kernelsteps.ops.small.rope import STYLES, rope
from kernelsteps.ops.small.rows import rmsnorm, softmax
from kernelsteps.runtime.errors import KernelError

ARRAY_BYTES = 2**28  # far beyond any L2 cache
ROW_LENGTHS = (64, 1001, 4096, 32768)
VOCABULARY = 128256  # Llama 3's, which is too long for a block's registers
LADDER_LENGTHS = (1024, 32768, VOCABULARY)
_CHECKED_ELEMENTS = 2**20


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
