"""The backward passes of softmax and RMSNorm, and the sum of a backward kernel's parts."""

import math
from collections.abc import Sequence
from typing import Any

from kernelsteps.ops.small.rows import MOST_BLOCKS, Team
from kernelsteps.primitives.copy import contiguous
from kernelsteps.primitives.fakes import like
from kernelsteps.primitives.fill import clear
from kernelsteps.primitives.floats import VECTOR_BYTES
from kernelsteps.primitives.public import public_operator
from kernelsteps.runtime.arrays import describe
from kernelsteps.runtime.call import Call, calling
from kernelsteps.runtime.cards import Card
from kernelsteps.runtime.dtypes import FLOAT32, DType
from kernelsteps.runtime.spec import KernelSpec, macro_options
from kernelsteps.runtime.views import View

SOFTMAX = KernelSpec("common/kernels/softmax_backward.cu", per_block="kRows")
RMSNORM = KernelSpec(
    "common/kernels/rmsnorm_backward.cu",
    per_block="kRows",
    shared_bytes="kThreads * kVectors * sizeof(Weights)",
)
SUM_ROWS = KernelSpec("common/kernels/sum_rows.cu")
_TERMS = 32  # that one of its threads adds
_RMSNORM_THREADS = 512  # on an SM, with up to 128 registers each


def _team(cols: int, dtype: DType, card: Card, most_vectors: int, most_threads: int) -> Team:
    """The smallest team that holds a row, with at most so many vectors a thread.

    One block is best, since a cluster's barrier is slow.
    """
    width = VECTOR_BYTES // dtype.size
    ragged = cols % width > 0
    # A row's first vector may begin with some elements of the row before.
    vectors = -(-(cols + width - math.gcd(cols, width)) // width)
    shapes = [(2**power, 1) for power in range(2, most_threads.bit_length())]
    if card.sm >= 90:
        shapes += [(512, blocks) for blocks in (2, 4, MOST_BLOCKS) if 512 * blocks > most_threads]
        shapes.append((most_threads, MOST_BLOCKS))
    for threads, blocks in shapes:
        each = -(-vectors // (threads * blocks))
        if each <= most_vectors:
            return Team(threads * blocks, each, ragged, long_rows=False, blocks=blocks)
    return Team(threads * blocks, 2, ragged, long_rows=True, blocks=blocks)


def softmax_team(cols: int, dtype: DType, card: Card) -> Team:
    """Four vectors of each of two arrays take half of a thread's 64 registers."""
    return _team(cols, dtype, card, most_vectors=4, most_threads=1024)


def rmsnorm_team(cols: int, dtype: DType, weights: DType, card: Card) -> Team:
    """A thread also holds a sum for each column, and a weight, in at most 48 KB for the block."""
    return _team(cols, dtype, card, 4 if weights == dtype else 3, _RMSNORM_THREADS)


@public_operator(like("d_y"))
def softmax_backward(y: Any, d_y: Any) -> Any:
    """The gradient of softmax's input, from its result and the gradient of that."""
    me = "softmax_backward"
    arrays = [describe(me, "the result", y), describe(me, "the gradient", d_y)]
    shape, dtype = arrays[0].view.shape, arrays[0].view.dtype
    with calling(me, arrays) as call:
        d_x = call.new(shape, dtype)
        if d_x.view.size:
            rows, cols = math.prod(shape[:-1]), shape[-1]
            team = softmax_team(cols, dtype, call.card)
            kernel = call.kernel(SOFTMAX, *team.options, ELEMENT=dtype)
            inputs = [contiguous(call, call.view(one), VECTOR_BYTES) for one in arrays]
            kernel.launch(kernel.blocks(rows) * team.blocks, *inputs, call.view(d_x), rows, cols)
    return d_x.owner


def _fake_rmsnorm(x: Any, weight: Any, for_weight: bool, **_: Any) -> tuple[Any, Any]:
    return x.new_empty(x.shape), weight.new_empty(weight.shape if for_weight else 0)


@public_operator(_fake_rmsnorm, results=2)
def rmsnorm_backward(
    x: Any, weight: Any, d_y: Any, d_residual: Any = None, *, eps: float, for_weight: bool
) -> tuple[Any, Any]:
    """The gradients of x and of the weight.

    For `add_rmsnorm`, x is the sum that it gave, and `d_residual` is the gradient of that result.
    """
    me = "rmsnorm_backward"
    given = {"x": x, "weight": weight, "the gradient": d_y, "the sum's gradient": d_residual}
    arrays = [describe(me, name, one) for name, one in given.items() if one is not None]
    rows, weights = arrays[0].view, arrays[1].view
    with calling(me, arrays) as call:
        d_x = call.new(rows.shape, rows.dtype)
        d_weight = call.new(weights.shape if for_weight else (0,), weights.dtype)
        if rows.size:
            inputs = [contiguous(call, call.view(one), VECTOR_BYTES) for one in arrays]
            _launch_rmsnorm(call, inputs, call.view(d_x), call.view(d_weight), eps)
        else:
            clear(call, call.view(d_weight))
    return d_x.owner, d_weight.owner


def _launch_rmsnorm(
    call: Call, inputs: Sequence[View], d_x: View, d_weight: View, eps: float
) -> None:
    x, weight, d_y, *residual = inputs
    rows, cols = math.prod(x.shape[:-1]), x.shape[-1]
    team = rmsnorm_team(cols, x.dtype, weight.dtype, call.card)
    options = macro_options(ELEMENT=x.dtype, WEIGHT=weight.dtype, RESIDUAL=len(residual))
    kernel = call.kernel(RMSNORM, *team.options, *options)
    threads, teams_in_block = kernel["kThreads"], kernel["kRows"]

    # One wave of blocks, since each team costs a row of partial sums. A cluster must find its room
    # among neighbouring SMs, which come in pairs, so larger ones leave some unused.
    room = call.card.multiprocessors * (_RMSNORM_THREADS // threads)
    wave = (room if team.blocks <= 2 else room * 7 // 8) // team.blocks
    multiple = max(VECTOR_BYTES // x.dtype.size // teams_in_block, 1) if team.ragged else 1
    needed = -(-rows // (teams_in_block * multiple))
    clusters = multiple * max(min(needed, wave // multiple), 1)

    shape = 1, clusters * teams_in_block, cols
    parts = call.scratch(shape, FLOAT32, "the partial sums") if d_weight.size else None
    arguments = x, weight, d_y, residual[0] if residual else None, d_x, parts, rows, cols, eps
    kernel.launch(clusters * team.blocks, *arguments)
    if parts:
        sum_rows(call, parts, d_weight)


def sum_rows(call: Call, parts: View, total: View) -> None:
    """Sum (batches, rows, cols) over its rows, without atomics. Neither array has gaps."""
    batches, rows, cols = parts.shape
    fewer = -(-rows // _TERMS)
    sums = total if fewer == 1 else call.scratch((batches, fewer, cols), parts.dtype)
    kernel = call.kernel(SUM_ROWS, ELEMENT=parts.dtype, OUTPUT=sums.dtype)
    kernel.launch_over(sums.size, parts, sums, batches, rows, cols, fewer)
    if fewer > 1:
        sum_rows(call, sums, total)
