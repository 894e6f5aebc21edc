"""Check the small operators' backward passes, and time each beside a copy of as many bytes."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor
from torch.nn import functional

from kernelsteps.bench.suites.small import ARRAY_BYTES, HEADS, ROW_LENGTHS, VOCABULARY
from kernelsteps.measure.case import LIBRARY, Baseline, BenchmarkCase, Candidate
from kernelsteps.measure.checker import Expectation, Verdict
from kernelsteps.measure.results import Parameters
from kernelsteps.measure.small_reference import exact_rope_table, expect_rope
from kernelsteps.measure.trials import Trials, judged, worst
from kernelsteps.ops.small.activations import gelu, silu
from kernelsteps.ops.small.elementwise import mul
from kernelsteps.ops.small.rope import STYLES, rope
from kernelsteps.ops.small.rope_table import rope_table
from kernelsteps.ops.small.rows import add_rmsnorm, rmsnorm, softmax
from kernelsteps.runtime import dtypes

COPY = "a copy"
_CHECKED_AT_ONCE = 2**22  # elements, since float64 takes much memory

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Differentiable:
    """One call. Its arguments are `batched` arrays, and then those that the batch shares."""

    name: str
    ours: Callable[..., Any]
    plain: Callable[..., Any]  # the same in torch
    entry: Shape  # of one entry of the batch
    moved: int  # how many batched arrays the backward pass must read or write
    batched: int = 1
    weights: Sequence[Shape] = ()  # shared, with a gradient
    tables: Sequence[Shape] = ()  # shared, without one


def _rmsnorm(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], weight, 1e-6)


def _add_rmsnorm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return _rmsnorm(x + residual, weight), x + residual


def _rope(x: Tensor, style: str) -> Tensor:
    return expect_rope(x, style=style).exact


def _operators() -> Iterator[Differentiable]:
    for cols in (*ROW_LENGTHS, VOCABULARY):
        yield Differentiable("softmax", softmax, partial(torch.softmax, dim=-1), (cols,), moved=3)
    for cols in ROW_LENGTHS:
        yield Differentiable("rmsnorm", rmsnorm, _rmsnorm, (cols,), moved=3, weights=[(cols,)])
    row = (4096,)
    yield Differentiable(
        "add_rmsnorm", add_rmsnorm, _add_rmsnorm, row, moved=4, batched=2, weights=[row]
    )
    yield Differentiable("silu", silu, functional.silu, row, moved=3)
    yield Differentiable("gelu", gelu, functional.gelu, row, moved=3)
    yield Differentiable("mul", mul, torch.mul, row, moved=5, batched=2)
    yield Differentiable("mul by a row", mul, torch.mul, row, moved=3, weights=[row])
    for style in STYLES:
        ours, plain = (partial(one, style=style) for one in (rope, _rope))
        yield Differentiable(f"rope, {style}", ours, plain, HEADS, moved=2)
        ours, plain = (partial(one, style=style) for one in (rope_table, exact_rope_table))
        yield Differentiable(
            f"rope_table, {style}", ours, plain, HEADS, moved=2, tables=[(1024, 64)] * 2
        )


OPERATORS = tuple(_operators())


class Pass:
    """An operator's backward pass, on random arrays whose batch has so many entries."""

    def __init__(
        self, generator: Generator, operator: Differentiable, dtype: torch.dtype, batch: int
    ) -> None:
        draw = partial(torch.randn, generator=generator, device=generator.device, dtype=dtype)
        self.operator, self.shape = operator, (batch, *operator.entry)
        self.batched = [draw(self.shape).requires_grad_() for _ in range(operator.batched)]
        self.weights = [draw(shape).requires_grad_() for shape in operator.weights]
        self.tables = [draw(shape) for shape in operator.tables]
        results = operator.ours(*self.batched, *self.weights, *self.tables)
        self.results = results if isinstance(results, tuple) else (results,)
        self.incoming = [draw(self.shape) for _ in self.results]

    def run(self) -> Sequence[Tensor]:
        """The gradients, through autograd, as a training loop gets them."""
        tracked = *self.batched, *self.weights
        return torch.autograd.grad(self.results, tracked, self.incoming, retain_graph=True)

    def verdicts(self) -> Trials:
        """Every gradient against torch's in float64, a part of the batch at a time."""
        found, step = self.run(), max(1, _CHECKED_AT_ONCE // math.prod(self.operator.entry))
        weights = [one.detach().double().requires_grad_() for one in self.weights]
        for start in range(0, self.shape[0], step):
            part = slice(start, start + step)
            inputs = [x.detach()[part].double().requires_grad_() for x in self.batched]
            results = self.operator.plain(*inputs, *weights, *self.tables)
            torch.autograd.backward(results, [one[part].double() for one in self.incoming])
            for x, gradient in zip(inputs, found, strict=False):
                yield f"from entry {start} on", _judged(x.grad, gradient[part])
        for weight, gradient in zip(weights, found[len(self.batched) :], strict=True):
            yield "for the weight", _judged(weight.grad, gradient)


def _judged(exact: Any, found: Tensor) -> Verdict:
    """Terms cancel, so an error is relative to the largest value in its row, or in a usual one."""
    roundings = 64 if found.dtype == torch.float32 else 2
    largest = exact.abs().amax(-1, keepdim=True)
    bound = roundings * torch.finfo(found.dtype).eps * largest.maximum(largest.mean())
    return judged(LIBRARY, Expectation(exact, bound.expand_as(exact)), found)


def case(
    generator: Generator, operator: Differentiable, dtype: torch.dtype, batch: int | None = None
) -> BenchmarkCase:
    """The backward pass beside a copy. Without a `batch`, each array has ARRAY_BYTES."""
    batch = batch or ARRAY_BYTES // dtype.itemsize // math.prod(operator.entry)
    ours, name = Pass(generator, operator, dtype, batch), dtypes.of(dtype).name
    source = ours.incoming[0].new_zeros(math.prod(ours.shape) * operator.moved // 2)
    target = torch.empty_like(source)
    return BenchmarkCase(
        Parameters(dtype=name, shape=ours.shape, label=f"{name} {operator.name}"),
        [
            Baseline(COPY, lambda _: torch.neg(source, out=target)),
            Candidate(LIBRARY, lambda _: ours.run(), lambda: worst(ours.verdicts())),
        ],
        [COPY],
        timing="direct",
    )
