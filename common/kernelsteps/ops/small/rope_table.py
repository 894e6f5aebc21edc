"""Rotary position embedding from tables of cosines and sines."""

from typing import Any

from kernelsteps.ops.small import rope
from kernelsteps.primitives.copy import STRIDED_FIELDS, contiguous, strided
from kernelsteps.primitives.fakes import like
from kernelsteps.primitives.floats import describe_floats
from kernelsteps.primitives.public import public_operator
from kernelsteps.primitives.rung import Rung
from kernelsteps.runtime.arrays import require_together
from kernelsteps.runtime.call import Call, calling
from kernelsteps.runtime.dtypes import INT32
from kernelsteps.runtime.spec import macro_options
from kernelsteps.runtime.structs import Struct
from kernelsteps.runtime.views import View

_ME = "rope_table"
_STRIDES = "batch_stride head_stride token_stride stride position_stride"
_LAYOUT = Struct("Layout", {"batches heads length dim": "int64", _STRIDES: "int64"})
_TABLE = Struct("Table", STRIDED_FIELDS)
ROPE_TABLE = Rung(
    "step1_fp32_gemm/extras/6_rope_table.cu", "angles from a table", structs=(_LAYOUT, _TABLE)
)


@public_operator(like("x"))
def rope_table(
    x: Any, cos: Any, sin: Any, positions: Any = None, *, style: str = "neox", stream: object = None
) -> Any:
    """`rope` with any angles: a token takes the row of `cos` and `sin` that its position names.

    x is ([batch, [heads,]] length, head_dim). The tables are ([batch,] rows, columns), of one type
    of float. They have a column for each pair, and if those are fewer than head_dim / 2, only the
    first 2 * columns elements are turned. Or they have one for each element, as transformers' do.
    A position that is no row gives NaN.

    >>> import numpy as np, kernelsteps as ks
    >>> cos, sin = np.float32([[1], [0]]), np.float32([[0], [1]])  # no turn, and a quarter of one
    >>> ks.rope_table(np.float32([[1, 2, 3, 4]]), cos, sin, np.int32([1])).tolist()
    [[-2.0, 1.0, 3.0, 4.0]]
    """
    array = rope.describe_heads(_ME, x, style)
    tables = [
        describe_floats(_ME, n, t, ("rows", "columns")) for n, t in (("cos", cos), ("sin", sin))
    ]
    require_together(_ME, array, *tables)
    given = [] if positions is None else [rope.describe_positions(_ME, array, positions)]
    _require_tables(array.view.shape, tables[0].view, tables[1].view, bool(given))
    with calling(_ME, [array, *tables, *given], stream=stream) as call:
        result = call.new(array.view.shape, array.view.dtype)
        if array.view.size:
            where = contiguous(call, call.view(given[0])) if given else None
            views = [call.view(table) for table in tables]
            _launch(call, call.view(array), call.view(result), views, where, style == "interleaved")
    return result.owner


def _require_tables(x: tuple[int, ...], cos: View, sin: View, has_positions: bool) -> None:
    if cos.dtype != sin.dtype:
        raise TypeError(f"{_ME}: cos is {cos.dtype} and sin is {sin.dtype}: convert one of them")
    if cos.shape != sin.shape:
        raise ValueError(f"{_ME}: cos is {cos.shape} and sin is {sin.shape}, but they must agree")
    *batch, rows, cols = cos.shape
    if len(x) > 4:
        reason = "x may have at most four axes"
    elif tuple(batch) not in ((), (1,), x[:-2][:1]):
        reason = "the tables may have only one more axis, which is x's first"
    elif cols != x[-1] and 2 * cols > x[-1]:
        reason = f"the tables need {x[-1]} columns, or at most {x[-1] // 2}"
    elif rows < x[-2] and not has_positions:
        reason = "without positions the tables need a row for each token"
    else:
        return
    raise ValueError(f"{_ME}: x is {x} and cos is {cos.shape}, but {reason}")


def _launch(
    call: Call, x: View, y: View, tables: list[View], positions: View | None, interleaved: bool
) -> None:
    batches, heads = (*x.shape[:-2], 1, 1)[:2]
    strides = *(*x.strides[:-2], 0, 0)[:2], *x.strides[-2:]
    position_stride = x.shape[-2] if positions and positions.size > x.shape[-2] else 0
    layout = _LAYOUT.pack(batches, heads, *x.shape[-2:], *strides, position_stride)
    cos, sin = (strided(one.broadcast((batches, *one.shape[-2:])), _TABLE) for one in tables)
    types = macro_options(TABLE=tables[0].dtype, POSITION=positions.dtype if positions else INT32)
    kernel = call.kernel(ROPE_TABLE, *types, ELEMENT=x.dtype, INTERLEAVED=interleaved)
    kernel.launch_over(x.size // 2, x, y, positions, layout, cos, sin)
