"""Softmax and RMSNorm, which reduce each row to a number and then scale the row by it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kernelsteps.primitives.copy import contiguous
from kernelsteps.primitives.fakes import like
from kernelsteps.primitives.floats import FLOAT_TYPES, VECTOR_BYTES, describe_floats
from kernelsteps.primitives.public import public_operator
from kernelsteps.primitives.rung import Rung, find
from kernelsteps.primitives.scalars import number
from kernelsteps.runtime.arrays import require_together
from kernelsteps.runtime.call import MAX_THREADS, Call, calling
from kernelsteps.runtime.cards import Card
from kernelsteps.runtime.dtypes import BFLOAT16, FLOAT32, DType
from kernelsteps.runtime.spec import macro_options
from kernelsteps.runtime.views import View, collapse

MOST_BLOCKS = 8  # in a cluster


@dataclass(frozen=True)
class Team:
    """How a row is spread over threads: see row.cuh."""

    threads: int
    vectors: int  # for each thread
    ragged: bool
    long_rows: bool
    blocks: int = 1

    @property
    def options(self) -> tuple[str, ...]:
        sizes = macro_options(TEAM=self.threads, CLUSTER=self.blocks, VECTORS=self.vectors)
        return sizes + macro_options(RAGGED=self.ragged, LONG_ROWS=self.long_rows)


def most_vectors(dtype: DType, card: Card) -> int:
    """That fit a thread's 64 registers. After Hopper, the assembler keeps bfloat16 unpacked."""
    return 6 if dtype == BFLOAT16 and card.sm > 90 else 8


def team_for(cols: int, dtype: DType, card: Card) -> Team:
    """The smallest team that holds a row of this length.

    Four vectors a thread keep memory busy. Large teams take more, to leave room on the SM for a
    second block, which loads while the first one computes.
    """
    vectors, rest = divmod(cols * dtype.size, VECTOR_BYTES)
    for threads in (4, 8, 16, 32, 64, 128, 256, 512, MAX_THREADS):
        if vectors <= threads * (4 if threads < 512 else most_vectors(dtype, card)):
            return Team(threads, max(1, -(-vectors // threads)), rest > 0, long_rows=False)
    return Team(MAX_THREADS, 4, rest > 0, long_rows=True)


def cluster_for(cols: int, dtype: DType, card: Card) -> Team:
    """The same over several blocks. Small ones are best, since more of them share an SM."""
    vectors, rest = divmod(cols * dtype.size, VECTOR_BYTES)
    for threads in (256, 512, MAX_THREADS):
        for blocks in (2, 4, MOST_BLOCKS):
            each = max(1, -(-vectors // (blocks * threads)))
            if each <= most_vectors(dtype, card):
                return Team(blocks * threads, each, rest > 0, long_rows=False, blocks=blocks)
    return Team(MOST_BLOCKS * MAX_THREADS, 4, rest > 0, long_rows=True, blocks=MOST_BLOCKS)


@dataclass(frozen=True, kw_only=True, eq=False)
class RowRung(Rung):
    """A kernel that gives each row a team of threads."""

    per_block: str = "kRows"
    team: Callable[[int, DType, Card], Team] | None = team_for  # None if that is always a warp


SOFTMAX_LADDER = SOFTMAX_WARP, SOFTMAX_BLOCK, SOFTMAX_CLUSTER = (
    RowRung("step1_fp32_gemm/6_softmax_warp.cu", "a warp per row", team=None),
    RowRung("step2_tiled/5_softmax_block.cu", "the row in a block's registers"),
    RowRung(
        "step7_pipeline/4_fast_attention/4_softmax_cluster.cu",
        "a long row in a cluster's registers",
        types=dict.fromkeys(FLOAT_TYPES, 90),
        team=cluster_for,
    ),
)
RMSNORM = RowRung("step2_tiled/extras/1_rmsnorm.cu", "one block reduction")
ADD_RMSNORM = RowRung("step2_tiled/extras/3_add_rmsnorm.cu", "the residual's sum too")


def _softmax_rung(x: View, card: Card) -> RowRung:
    too_long = team_for(x.shape[-1], x.dtype, card).long_rows
    if too_long and not SOFTMAX_CLUSTER.refuses(x.dtype, card):
        return SOFTMAX_CLUSTER
    return SOFTMAX_BLOCK


def _with_pitch(call: Call, x: View) -> tuple[View, int]:
    """x or its copy, with evenly spaced rows that are aligned as the result's; and that spacing."""
    cols = x.shape[-1]
    match collapse(x.leading(1))[0].strides or (cols,):
        case (pitch,) if x.strides[-1] == 1 and x.pointer % VECTOR_BYTES == 0:
            if (pitch - cols) * x.dtype.size % VECTOR_BYTES == 0:
                return x, pitch
    return contiguous(call, x, VECTOR_BYTES), cols


def _launch(
    call: Call, rung: RowRung, x: View, y: View, more: tuple[object, ...] = (), *options: str
) -> None:
    if not x.size:
        return
    rows, cols = math.prod(x.shape[:-1]), x.shape[-1]
    if rung.team is None:
        call.kernel(rung, ELEMENT=x.dtype).launch_over(rows, contiguous(call, x), y, rows, cols)
        return
    x, pitch = _with_pitch(call, x)
    team = rung.team(cols, x.dtype, call.card)
    kernel = call.kernel(rung, *options, *team.options, ELEMENT=x.dtype)
    kernel.launch(kernel.blocks(rows) * team.blocks, x, y, rows, cols, pitch, *more)


@public_operator(like("x"))
def softmax(x: Any, *, kernel: str | None = None, stream: object = None) -> Any:
    """exp(x) / sum(exp(x)) along the last axis, for float32, float16 or bfloat16.

    No finite value overflows. An entry of -inf gives 0, even in a row that has nothing else.
    `kernel` forces one of `ks.rungs("softmax")`.

    >>> import numpy as np, kernelsteps as ks
    >>> ks.softmax(np.float32([1000, -np.inf, 1000])).tolist()
    [0.5, 0.0, 0.5]
    """
    array = describe_floats("softmax", "x", x, ("columns",))
    forced = None if kernel is None else find("softmax", kernel, SOFTMAX_LADDER)
    with calling("softmax", [array], stream=stream) as call:
        rung = forced or _softmax_rung(array.view, call.card)
        rung.require("softmax", array.view.dtype, call.card)
        result = call.new(array.view.shape, array.view.dtype)
        _launch(call, rung, call.view(array), call.view(result))
    return result.owner


@public_operator(like("x"))
def rmsnorm(x: Any, weight: Any, eps: float = 1e-6, *, stream: object = None) -> Any:
    """x / sqrt(mean(x²) + eps) * weight along the last axis, for float32, float16 or bfloat16.

    `weight` has an element for each column, of x's type or float32. The result has x's type.

    >>> import numpy as np, kernelsteps as ks
    >>> ks.rmsnorm(np.float16([[3, -3], [500, 500]]), np.float16([1, 2])).tolist()
    [[1.0, -2.0], [1.0, 2.0]]
    """
    return _normalize(RMSNORM, x, [], weight, eps, stream)[0]


@public_operator(like("x", "x"), results=2)
def add_rmsnorm(
    x: Any, residual: Any, weight: Any, eps: float = 1e-6, *, stream: object = None
) -> tuple[Any, Any]:
    """`rmsnorm` of x + residual, and that sum, from one kernel. The two have one shape and type.

    The sum is normalized as a float32, before it is rounded.

    >>> import numpy as np, kernelsteps as ks
    >>> x, residual = np.float16([[1, -1]]), np.float16([[2, -2]])
    >>> [one.tolist() for one in ks.add_rmsnorm(x, residual, np.float16([1, 2]))]
    [[[1.0, -2.0]], [[3.0, -3.0]]]
    """
    normalized, total = _normalize(ADD_RMSNORM, x, [residual], weight, eps, stream)
    return normalized, total


def _normalize(
    rung: RowRung, x: Any, residuals: list[Any], weight: Any, eps: float, stream: object
) -> list[Any]:
    me = rung.name
    array = describe_floats(me, "x", x, ("columns",))
    weights = describe_floats(me, "weight", weight)
    others = [describe_floats(me, "residual", one) for one in residuals]
    require_together(me, array, weights, *others)
    shape, dtype, weight_type = array.view.shape, array.view.dtype, weights.view.dtype
    if weights.view.shape != shape[-1:]:
        raise ValueError(
            f"{me}: x is {shape} and weight is {weights.view.shape}, but weight must be "
            f"{shape[-1:]}, with an element for each column"
        )
    if weight_type not in (dtype, FLOAT32):
        raise TypeError(
            f"{me}: x is {dtype} and weight is {weight_type}, but weight must be of x's type, "
            "or float32"
        )
    for other in (one.view for one in others):
        if (other.shape, other.dtype) != (shape, dtype):
            raise (ValueError if other.shape != shape else TypeError)(
                f"{me}: x is {dtype} of {shape} and residual is {other.dtype} of {other.shape}, "
                "but they must agree"
            )
    eps = number(me, "eps", eps, FLOAT32)
    if not 0 <= eps < math.inf:
        raise ValueError(f"{me}: eps is {eps}, but must be finite and not negative")
    with calling(me, [array, weights, *others], stream=stream) as call:
        results = [call.new(shape, dtype) for _ in range(1 + len(others))]
        aligned = [contiguous(call, call.view(one), VECTOR_BYTES) for one in (weights, *others)]
        more = aligned[0], eps, *aligned[1:], *map(call.view, results[1:])
        option = f"-DWEIGHT={weight_type.c_name}"
        _launch(call, rung, call.view(array), call.view(results[0]), more, option)
    return [result.owner for result in results]
