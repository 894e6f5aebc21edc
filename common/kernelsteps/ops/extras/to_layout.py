"""ks.to_layout."""

from typing import Any

from kernelsteps.ops import enums
from kernelsteps.ops.enums import Layout
from kernelsteps.ops.gemm import fakes
from kernelsteps.ops.gemm.blocked import (
    BLOCK_MATRIX,
    convert,
    new_result,
    operand,
    require_matrices,
)
from kernelsteps.ops.gemm.other_kernels import EVERY_TYPE
from kernelsteps.primitives.copy import copy_matrices
from kernelsteps.primitives.fakes import require
from kernelsteps.primitives.floats import require_type
from kernelsteps.primitives.public import public_operator
from kernelsteps.runtime import dtypes
from kernelsteps.runtime.call import calling


def _fake(A: Any, layout: str, **given: Any) -> Any:
    require(A.ndim >= 2)
    return fakes.matrices(A, A.shape, given["dtype"] or A.dtype, layout)


@public_operator(_fake)
def to_layout(
    A: Any,
    layout: Layout | str,
    *,
    dtype: object = None,
    device_id: int | None = None,
    stream: object = None,
    kernel: str | None = None,
) -> Any:
    """A copy of the matrices A, stored in this layout. Shapes and values stay as they are.

    ROW_MAJOR and COLUMN_MAJOR give a plain array with those strides. ZN and NZ give a
    BlockedMatrix, which the GEMM functions take, and which this function turns back. Both are
    blocks of 16 x 16: in ZN the blocks go row by row and each is column-major, and in NZ they go
    column by column and each is row-major. `dtype` converts floats to another type of float.

    >>> import numpy as np, kernelsteps as ks
    >>> A = np.arange(6, dtype=np.float32).reshape(2, 3)
    >>> blocked = ks.to_layout(A, ks.Layout.ZN)
    >>> blocked.data.shape, blocked.data.ravel()[[0, 1, 2, 16]].tolist()
    ((1, 1, 16, 16), [0.0, 3.0, 0.0, 1.0])
    >>> np.array_equal(ks.to_layout(blocked, ks.Layout.ROW_MAJOR), A)
    True
    """
    me = "to_layout"
    source, wanted = operand(me, "A", A), enums.layout(me, "layout", layout)
    require_matrices(me, source)
    require_type(me, "A", source.dtype, EVERY_TYPE)
    output = source.dtype if dtype is None else dtypes.parse(me, dtype)
    if output != source.dtype and not (
        output in dtypes.FLOATS and source.dtype in (*dtypes.FLOATS, *dtypes.FP8)
    ):
        raise TypeError(
            f"{me}: dtype is {output} and A is {source.dtype}, but only floats convert, and only "
            f"to {dtypes.listed(dtypes.FLOATS)}"
        )
    if kernel not in (None, BLOCK_MATRIX.name):
        raise ValueError(f"{me}: kernel is {kernel!r}, but there is only {BLOCK_MATRIX.name}")

    with calling(me, [source.array], stream=stream, device_id=device_id) as call:
        result = new_result(call, source.shape, output, wanted)
        matrices = source.read(call)
        if result.blocks and output == source.dtype:
            convert(call, matrices, call.view(result.array), result.blocks, to_blocks=True)
        else:
            with result.writing(call) as plain:
                copy_matrices(call, matrices, plain)
    return result.value
