"""Run one GEMM rung on any operands: copy those that it cannot use in place, then launch."""

import itertools
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kernelsteps.ops.copy import copy_matrices
from kernelsteps.ops.gemm_ladder import SUM_TYPES, GemmRung, Signature
from kernelsteps.ops.gemm_tilings import Workload
from kernelsteps.runtime.call import MAX_GRID, Call
from kernelsteps.runtime.dtypes import DType
from kernelsteps.runtime.kernel import Kernel
from kernelsteps.runtime.views import View, collapse, stacks

MAX_EXTENT = 2**31 - 2**12  # kernels count rows and columns in int, and look a few tiles ahead


class Scales(NamedTuple):
    """Contiguous float32, for each row of a result and for each column. None stands for ones."""

    rows: View | None
    cols: View | None

    def starting_at(self, top: int, left: int) -> "Scales":
        """Those of the part of the result that has this corner."""
        pairs = zip(self, (top, left), strict=True)
        return Scales(*(view and view.narrowed(0, first, view.size) for view, first in pairs))

    def packed(self) -> bytes:
        """A Scales argument: see epilogue.cuh."""
        lists = ((view.pointer, view.size) if view else (0, 0) for view in self)
        return b"".join(struct.pack("<Qi4x", *one) for one in lists)


@dataclass(frozen=True)
class Product:
    """c = alpha * a * b^T + beta * c, for views with the same batch axes."""

    a: View  # (..., M, K)
    b: View  # (..., N, K)
    c: View  # (..., M, N)
    alpha: float = 1
    beta: float = 0
    scales: Scales | None = None  # in place of those two, for a rung with an epilogue


def run(call: Call, rung: GemmRung, product: Product, stages: int | None = None) -> None:
    """Compute the product with this rung."""
    if not product.c.size:
        return
    a, b, c = _fold_batches(product.a, product.b, product.c)
    if product.alpha == 0:  # not even a NaN in A or B counts
        a, b = a.narrowed(-1, 0, 0), b.narrowed(-1, 0, 0)
    dense, scales = rung.signature is Signature.POINTERS, product.scales
    if not dense and not _usable(rung, c) and _usable(rung, c.transposed()):
        a, b, c = b, a, c.transposed()  # a column-major C is the row-major result of B^T * A^T
        scales = scales and Scales(scales.cols, scales.rows)

    dtype, (m, n), k = a.dtype, c.shape[-2:], a.shape[-1]
    if dense or k == 0:  # a dense rung has no pitch to hide padding in, and TMA needs some K
        n, k = _padded(rung, n, dtype) if dense else n, _padded(rung, k, dtype)
    a_layouts, b_layouts = rung.layouts(dtype)
    a, a_along_k = _operand(call, rung, a, (m, k), a_layouts)
    b, b_along_k = _operand(call, rung, b, (n, k), b_layouts)

    output = c.dtype if c.dtype == dtype or scales else SUM_TYPES[dtype]
    in_place = c.dtype == output and c.shape[-1] == n and _usable(rung, c)
    result = c if in_place else _staged(call, rung, c, (m, n), output, read=product.beta != 0)

    pitches = (max(view.strides[-2:]) * dtype.size for view in (a, b))
    work = Workload(
        math.prod(c.shape[:-2]), m, n, k * dtype.size, not any(p % 128 for p in pitches)
    )
    along_k = a_along_k, b_along_k
    tiling = rung.tiling(work, call.card)
    options = rung.options(dtype, output, along_k, tiling, stages, scaled=bool(scales))
    kernel = call.kernel(rung.file, rung.name, options, rung.geometry.expressions)

    # A grid's y and z stop at 65535, so taller products and longer stacks go in several launches.
    most_batches = 1 if dense else MAX_GRID[2]
    most_rows = MAX_GRID[1] * kernel.constants[rung.geometry.tile[0]]
    for stack in stacks(a, b, result):
        starts = range(0, stack[0].shape[0], most_batches), range(0, m, most_rows)
        for first, top in itertools.product(*starts):
            a, b, part = (view.narrowed(0, first, most_batches) for view in stack)
            a, part = a.narrowed(1, top, most_rows), part.narrowed(1, top, most_rows)
            piece = Product(
                a, b, part, product.alpha, product.beta, scales and scales.starting_at(top, 0)
            )
            _launch(call, rung, kernel, piece, along_k)

    if not in_place:
        copy_matrices(call, result, c)


def _fold_batches(a: View, b: View, c: View) -> tuple[View, View, View]:
    """Many matrices times one are a single taller product, if their rows are evenly spaced."""
    if len(c.shape) == 2 or any(collapse(b.leading(2))[0].strides):
        return a, b, c
    a_rows, c_rows = collapse(a.leading(1), c.leading(1))
    if len(c_rows.shape) != 1 or c_rows.size > MAX_EXTENT or a_rows.strides == (0,):
        return a, b, c

    def with_rows(view: View, rows: View) -> View:
        shape, strides = (*rows.shape, view.shape[-1]), (*rows.strides, view.strides[-1])
        return view._replace(shape=shape, strides=strides)

    one_b = b._replace(shape=b.shape[-2:], strides=b.strides[-2:])
    return with_rows(a, a_rows), one_b, with_rows(c, c_rows)


def _padded(rung: GemmRung, length: int, dtype: DType) -> int:
    unit = rung.alignment // dtype.size
    return max(1, -(-length // unit)) * unit


def _usable(rung: GemmRung, view: View) -> bool:
    """Whether the rung can take this memory as row-major matrices."""
    unit = rung.alignment // view.dtype.size
    rows, cols = view.shape[-2:]
    pitch = view.strides[-2] if rows > 1 else cols
    batch = zip(view.shape[:-2], view.strides[:-2], strict=True)
    return (
        (view.strides[-1] == 1 or cols == 1)
        and (pitch == cols if rung.signature is Signature.POINTERS else pitch >= cols)
        and view.pointer % rung.alignment == cols % unit == pitch % unit == 0
        and all(length == 1 or (step >= 0 and step % unit == 0) for length, step in batch)
    )


def _operand(
    call: Call, rung: GemmRung, view: View, shape: tuple[int, int], layouts: Sequence[bool]
) -> tuple[View, bool]:
    """An input of this shape, (rows, K), that the rung can read, and whether K is contiguous."""
    for along_k in layouts:
        if view.shape[-2:] == shape and _usable(rung, view if along_k else view.transposed()):
            return view, along_k
    if layouts[0]:
        return _staged(call, rung, view, shape, view.dtype, read=True), True
    stored = _staged(call, rung, view.transposed(), (shape[1], shape[0]), view.dtype, read=True)
    return stored.transposed(), False


def _staged(
    call: Call, rung: GemmRung, view: View, shape: tuple[int, int], dtype: DType, read: bool
) -> View:
    """Aligned matrices of this shape to stand in for the view's, with their contents if `read`."""
    distinct = view
    for axis in range(len(view.shape) - 2):
        if view.strides[axis] == 0:
            distinct = distinct.narrowed(axis, 0, 1)  # a repeated matrix is copied once
    padded = call.scratch((*distinct.shape[:-2], shape[0], _padded(rung, shape[1], dtype)), dtype)
    if read:
        copy_matrices(call, distinct, padded)
    return padded.broadcast((*view.shape[:-2], *padded.shape[-2:])).narrowed(-1, 0, shape[1])


def _stored(rung: GemmRung, stack: View, as_is: bool) -> View:
    """The stack as row-major matrices, with valid strides also for its axes of length 1."""
    stack = stack if as_is else stack.transposed()
    batches, rows, cols = stack.shape
    pitch = stack.strides[1] if rows > 1 else _padded(rung, cols, stack.dtype)
    return stack._replace(strides=(stack.strides[0] if batches > 1 else 0, pitch, 1))


def _matrix(stack: View) -> bytes:
    """A Matrix argument: see matrix.cuh."""
    return struct.pack("<Qqqiii4x", stack.pointer, stack.strides[1], stack.strides[0], *stack.shape)


def _epilogue(rung: GemmRung, product: Product) -> Sequence[object]:
    """The kernel's last arguments."""
    if product.scales:
        return [product.scales.packed()]
    if not rung.epilogue:
        return product.alpha, product.beta
    with np.errstate(over="ignore"):
        blend = np.array([product.alpha, product.beta], SUM_TYPES[product.a.dtype].numpy)
    return [blend.tobytes()]


def _launch(
    call: Call, rung: GemmRung, kernel: Kernel, product: Product, along_k: tuple[bool, bool]
) -> None:
    geometry, value = rung.geometry, kernel.constants.__getitem__
    (batches, m, n), k = product.c.shape, product.a.shape[-1]
    a, b = _stored(rung, product.a, along_k[0]), _stored(rung, product.b, along_k[1])
    c = _stored(rung, product.c, True)

    tile_m, tile_n = map(value, geometry.tile)
    cluster = value(geometry.cluster)
    across, down = -(-n // tile_n), -(-m // (tile_m * cluster))
    grid: tuple[int, ...] = (across, down, batches)
    if rung.persistent:
        grid = (min(across * down * batches, call.card.multiprocessors // cluster) * cluster,)

    operands: Sequence[object]
    if rung.signature is Signature.POINTERS:
        operands = a, b, c, m, n, k
    elif rung.signature is Signature.MATRICES:
        operands = _matrix(a), _matrix(b), _matrix(c)
    else:
        boxes = zip((a, b, c), map(value, geometry.box_rows), strict=False)
        operands = *(call.tensor_map(*box) for box in boxes), _matrix(c), k

    call.launch(
        kernel,
        grid,
        tuple(map(value, geometry.block)),
        (*operands, *_epilogue(rung, product)),
        value(geometry.shared_bytes),
        rung.dependent,
    )
