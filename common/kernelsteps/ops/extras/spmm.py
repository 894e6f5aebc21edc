"""ks.spmm_coo."""

from collections.abc import Sequence
from typing import Any

from kernelsteps.primitives import scalars
from kernelsteps.primitives.copy import contiguous, copy
from kernelsteps.primitives.fakes import require
from kernelsteps.primitives.fill import zeros
from kernelsteps.primitives.first_bad import FirstBad
from kernelsteps.primitives.floats import as_float32, describe_floats, describe_scales, result_type
from kernelsteps.primitives.public import public_operator
from kernelsteps.primitives.rung import Rung, find
from kernelsteps.quant.from_parts import checked_shape
from kernelsteps.runtime.arrays import Array, describe, require_together
from kernelsteps.runtime.call import calling
from kernelsteps.runtime.dtypes import FLOAT32, INT8, INT32, INT64
from kernelsteps.runtime.views import MAX_EXTENT

SPMM_COO = Rung(
    "step5_w4a8_compensation/extras/7_spmm_coo.cu",
    "a run of entries, and an atomic add when the row changes",
    constants=("kRun",),
)
_NAME = "spmm_coo"


def _fake(values: Any, shape: Sequence[int], B: Any, **given: Any) -> Any:
    require(B.ndim == 2)
    k, n = (B.mT if given["trans_b"] else B).shape
    require(shape[0] >= 0 and shape[1] == k)
    return values.new_empty((shape[0], n), dtype=given["dtype"])


@public_operator(_fake)
def spmm_coo(
    rows: Any,
    cols: Any,
    values: Any,
    shape: Sequence[int],
    B: Any,
    *,
    trans_b: bool = False,
    scales: Any = None,
    dtype: object = None,
    kernel: str | None = None,
    check: bool = True,
    stream: object = None,
    device_id: int | None = None,
) -> Any:
    """A @ op(B) * scales, where A has `shape`, (M, K), and holds `values` at `rows` and `cols`.

    The indices are int32 or int64, in any order, and repeated entries add. `values` are float16,
    bfloat16 or float32, and so is the result, (M, N), unless `dtype` says otherwise. op(B) is
    (K, N), of that type or int8. `scales` has a float for each of its columns.

    Sums are float32, and are added atomically, so their last bits may differ from run to run. An
    index outside `shape` raises ValueError. That check waits for the GPU. With `check=False`, and
    while a graph is captured, such an entry is skipped.

    >>> import numpy as np, kernelsteps as ks
    >>> rows, cols, values = np.int32([1, 1]), np.int32([0, 2]), np.float16([2, 10])
    >>> ks.spmm_coo(rows, cols, values, (2, 3), np.int8([[1], [2], [3]])).tolist()
    [[0.0], [32.0]]
    """
    entries, dense = _entries(rows, cols, values), describe(_NAME, "B", B)
    element, turned = entries[2].view.dtype, scalars.flag(_NAME, "trans_b", trans_b)
    if dense.view.dtype not in (element, INT8):
        raise TypeError(
            f"{_NAME}: values are {element} and B is {dense.view.dtype}, but B must be of that "
            "type, or int8"
        )
    m, n, k = _sizes(checked_shape(_NAME, "shape", shape), dense.view.shape, turned)
    factors = describe_scales(_NAME, "scales", scales, (1, n), "column of the result")
    read = [*entries, dense, *filter(None, [factors])]
    require_together(_NAME, *read)
    output = result_type(_NAME, dtype, element)
    rung = SPMM_COO if kernel is None else find(_NAME, kernel, [SPMM_COO])

    with calling(_NAME, read, stream=stream, device_id=device_id) as call:
        index, count = entries[0].view.dtype, entries[0].view.size
        compiled = call.kernel(rung, ELEMENT=element, INDEX=index, DENSE=dense.view.dtype)
        b = call.view(dense).transposed() if turned else call.view(dense)
        sums, first_bad = zeros(call, (m, n), FLOAT32), FirstBad(call, check)
        lists = [contiguous(call, call.view(one)) for one in entries]
        floats = as_float32(call, call.view(factors)) if factors else None
        runs = -(-count // compiled["kRun"])
        grid = runs * max(compiled.blocks(n), 1)  # with no columns, it still checks
        compiled.launch(grid, *lists, count, b, *b.strides, floats, sums, m, n, k, first_bad.view)
        copy(call, sums, call.view(result := call.new((m, n), output)))
        entry = first_bad.index()
    if entry is not None:
        place = int(rows[entry]), int(cols[entry])
        raise ValueError(f"{_NAME}: entry {entry} is at {place}, outside the shape {(m, k)}")
    return result.owner


def _entries(rows: Any, cols: Any, values: Any) -> list[Array]:
    entries = [describe(_NAME, "rows", rows), describe(_NAME, "cols", cols)]
    first, second = (one.view.dtype for one in entries)
    if first != second or first not in (INT32, INT64):
        raise TypeError(
            f"{_NAME}: rows are {first} and cols are {second}, but must both be int32 or int64"
        )
    entries.append(describe_floats(_NAME, "values", values))
    shapes = [one.view.shape for one in entries]
    if len(set(shapes)) > 1 or len(shapes[0]) != 1:
        raise ValueError(
            f"{_NAME}: rows, cols and values are {', '.join(map(str, shapes))}, but must be "
            "vectors of one length"
        )
    return entries


def _sizes(a: tuple[int, ...], b: tuple[int, ...], turned: bool) -> tuple[int, int, int]:
    if len(a) != 2 or len(b) != 2 or max(*a, *b) > MAX_EXTENT:
        raise ValueError(
            f"{_NAME}: shape is {a} and B is {b}, but both must be matrices, with at most "
            f"{MAX_EXTENT} rows or columns"
        )
    k, n = b[::-1] if turned else b
    if a[1] != k:
        raise ValueError(
            f"{_NAME}: shape is {a} and B is {b}, but the sparse matrix's columns must equal B's "
            + ("columns, since trans_b is set" if turned else "rows")
        )
    return a[0], n, k
