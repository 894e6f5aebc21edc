"""The arrays that a reader's kernel gets for a ladder's problem, and what it must make of them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kernelsteps.bench.suites import attention, gemm, w4a8, w4a16
from kernelsteps.measure import attention_reference, checker, hard_cases, unwritten
from kernelsteps.measure.checker import Expectation
from kernelsteps.measure.hard_cases import Pattern, Values
from kernelsteps.measure.problem import Problem
from kernelsteps.measure.trials import patterned
from kernelsteps.quant.ggml import Q4_0, Q8_1
from kernelsteps.runtime.dtypes import INT8

# The names of the arrays that each ladder's launch function takes. The last is the result.
ARGUMENTS = {"gemm": "ABC", "attention": "QKVO", "w4a16": "xWy", "w4a8": "xWy"}

Part = tuple[Tensor | slice, ...]  # indexes the result


class ProblemArrays(NamedTuple):
    """The inputs and the result of one problem, each contiguous."""

    inputs: tuple[Tensor, ...]
    output: Tensor  # blank
    expect: Callable[[], Expectation]
    # Parts of the result that hold all the marked elements, each with its own expectation.
    expect_where: Callable[[Tensor], list[tuple[Part, Expectation]]]
    shared: int = 0  # the first so many inputs are the same in every call of a race


def hard_values(problem: Problem) -> Sequence[Values]:
    """The kinds that can show a mistake in this operation."""
    if problem.ladder == "attention":
        return hard_cases.FOR_SCORES
    return (Values.ZERO_BLOCKS,) if problem.dtype == INT8 else hard_cases.FOR_SUMS


def _of_product(
    inputs: tuple[Tensor, Tensor],
    output: Tensor,
    expect: Callable[[Tensor | slice, Tensor | slice], Expectation],
    shared: int = 0,
) -> ProblemArrays:
    """`expect` takes the result's rows and columns."""

    def expect_where(marked: Tensor) -> list[tuple[Part, Expectation]]:
        rows, cols = (marked.any(axis).nonzero()[:, 0] for axis in (1, 0))
        return [((rows[:, None], cols), expect(rows, cols))]

    everything = slice(None)
    return ProblemArrays(
        inputs, output, lambda: expect(everything, everything), expect_where, shared
    )


def _of_gemm(
    problem: gemm.GemmProblem, generator: torch.Generator, values: Values
) -> ProblemArrays:
    a, b = problem.inputs(generator)
    wide = a.dtype in (torch.float32, torch.bfloat16)
    left, right = hard_cases.for_product(values, a.shape, b.T.shape, wide)
    a, b = patterned(a, left), patterned(b.T, right).T
    c = unwritten.blank(problem.shape[:2], problem.result_type, a.device)
    stored = a.contiguous(), (b.T if problem.layout == "NT" else b).contiguous()
    return _of_product(stored, c, lambda rows, cols: checker.expect(a[rows], b[:, cols], c.dtype))


def _of_attention(
    problem: attention.AttentionProblem, generator: torch.Generator, values: Values
) -> ProblemArrays:
    q, k, v = problem.inputs(generator)
    _, heads, kv_heads, queries, keys, dim = problem.shape
    q, k = map(patterned, (q, k), hard_cases.for_attention(values, (keys,), dim, dim**-0.5))
    far = values is not Values.ORDINARY

    def of_head(batch: int, head: int, marked: Tensor) -> tuple[Part, Expectation]:
        rows, own = marked.any(1).nonzero()[:, 0], head * kv_heads // heads
        first, end = int(rows[0]), int(rows[-1]) + 1
        seen = max(end + keys - queries, 0) if problem.causal else keys
        part = slice(batch, batch + 1), slice(head, head + 1), slice(first, end)
        shared = part[0], slice(own, own + 1), slice(seen)
        return part, attention_reference.expect(q[part], k[shared], v[shared], problem.causal)

    def expect_where(marked: Tensor) -> list[tuple[Part, Expectation]]:
        touched = marked.flatten(2).any(2).nonzero().tolist()
        return [of_head(batch, head, marked[batch, head]) for batch, head in touched]

    return ProblemArrays(
        (q, k, v),
        unwritten.blank(q.shape, q.dtype, q.device),
        lambda: attention_reference.expect(q, k, v, problem.causal, far_scores=far),
        expect_where,
    )


def _rescaled(data: Tensor, block_bytes: int, floats: int, pattern: Pattern) -> Tensor:
    """Blocks whose values have the pattern's scale, through the float16s that they start with."""
    if isinstance(pattern.scale, float) and pattern.scale == 1:
        return data
    blocks = data.view(len(data), -1, block_bytes).clone()
    scale = pattern.scale
    if not isinstance(scale, float):
        scale = scale[:, :: Q4_0.block_size, None]
    header = blocks[..., : 2 * floats].contiguous().view(torch.float16)
    blocks[..., : 2 * floats] = patterned(header, Pattern(scale)).view(torch.uint8)
    return blocks.flatten(1)


def _of_layer(
    problem: w4a16.W4A16Problem | w4a8.W4A8Problem, generator: torch.Generator, values: Values
) -> ProblemArrays:
    m, n, k = problem.shape
    tokens, weights = problem.stand_ins(generator)
    wide = isinstance(tokens, Tensor) and tokens.dtype != torch.float16
    left, right = hard_cases.for_product(values, (m, k), (n, k), wide)
    w = _rescaled(weights.data, Q4_0.block_bytes, 1, right)
    if isinstance(tokens, Tensor):
        x = patterned(tokens, left)
        y = unwritten.blank((m, n), x.dtype, x.device)
        return _of_product(
            (x, w), y, lambda rows, cols: w4a16.expect(x[rows], w4a16.reference_weights(w[cols])), 1
        )
    x = _rescaled(tokens.data, Q8_1.block_bytes, 2, left)
    y = unwritten.blank((m, n), torch.float32, x.device)
    return _of_product((x, w), y, lambda rows, cols: w4a8.expect(x[rows], w[cols], y.dtype), 1)


def arrays_for(
    problem: Problem, generator: torch.Generator, values: Values = Values.ORDINARY
) -> ProblemArrays:
    """Random inputs of this kind."""
    if isinstance(problem, gemm.GemmProblem):
        return _of_gemm(problem, generator, values)
    if isinstance(problem, attention.AttentionProblem):
        return _of_attention(problem, generator, values)
    assert isinstance(problem, w4a16.W4A16Problem | w4a8.W4A8Problem)
    return _of_layer(problem, generator, values)
