"""Run one GEMM rung on any operands: copy those that it cannot use in place, then launch."""

import struct
from collections.abc import Sequence
from dataclasses import replace

from kernelsteps.ops.gemm.ladder import SUM_TYPES, GemmRung, Signature
from kernelsteps.ops.gemm.product import Product
from kernelsteps.primitives.copy import copy_matrices
from kernelsteps.runtime.call import MAX_GRID, Call
from kernelsteps.runtime.dtypes import FLOAT32, DType
from kernelsteps.runtime.kernel import Kernel
from kernelsteps.runtime.views import View


def run(call: Call, rung: GemmRung, product: Product, stages: int | None = None) -> None:
    """Compute the product with this rung, which must have an epilogue for what it asks."""
    if not product.c.size:
        return
    product = product.folded()
    if product.alpha == 0:  # not even a NaN in A or B counts
        product = product.along_k(0, 0)
    dense = rung.signature is Signature.POINTERS
    if not (dense or rung.single_stores) and wants_transposing(rung, product.c):
        product = product.transposed()

    a, b, c = product.a, product.b, product.c
    dtype, (m, n), k = a.dtype, c.shape[-2:], a.shape[-1]
    if dense or k == 0:  # a dense rung has no pitch to hide padding in, and TMA needs some K
        n, k = _padded(rung, n, dtype) if dense else n, _padded(rung, k, dtype)
    a_layouts, b_layouts = rung.layouts(dtype)
    a, a_along_k = _operand(call, rung, a, (m, k), a_layouts)
    b, b_along_k = _operand(call, rung, b, (n, k), b_layouts)

    converts = rung.epilogue or (rung.fused and dtype != FLOAT32) or rung.single_stores
    output = c.dtype if converts or c.dtype == dtype else SUM_TYPES[dtype]
    in_place = c.dtype == output and c.shape[-1] == n and usable(rung, c, written=True)
    result = c if in_place else _staged(call, rung, c, (m, n), output, read=product.beta != 0)
    product = replace(product, a=a, b=b, c=result).with_readable_bias(call)

    along_k = a_along_k, b_along_k
    tiling = rung.tiling(product.workload, call.card, dtype)
    options = (*rung.options(dtype, output, along_k, tiling, stages), *product.options)
    kernel = call.kernel(rung.file, rung.name, options, rung.geometry.expressions)

    # A grid's y and z stop at 65535, so taller products and longer stacks go in several launches.
    most_rows = MAX_GRID[1] * kernel.constants[rung.geometry.tile[0]]
    for piece in product.pieces(1 if dense else MAX_GRID[2], most_rows):
        _launch(call, rung, kernel, piece, along_k)

    if not in_place:
        copy_matrices(call, result, c)


def wants_transposing(rung: GemmRung, c: View) -> bool:
    """Whether C is column-major, and so best made as the row-major result of B^T * A^T."""
    return not usable(rung, c) and usable(rung, c.transposed())


def reads_in_place(rung: GemmRung, product: Product) -> bool:
    """Whether neither operand would have to be copied."""
    pairs = zip((product.a, product.b), rung.layouts(product.a.dtype), strict=True)
    return all(any(usable(rung, v if k else v.transposed()) for k in ks) for v, ks in pairs)


def _padded(rung: GemmRung, length: int, dtype: DType) -> int:
    unit = max(rung.alignment // dtype.size, 1)
    return max(1, -(-length // unit)) * unit


def usable(rung: GemmRung, view: View, written: bool = False) -> bool:
    """Whether the rung can take this memory as row-major matrices."""
    alignment = 1 if written and rung.single_stores else rung.alignment
    unit = max(alignment // view.dtype.size, 1)
    rows, cols = view.shape[-2:]
    pitch = view.strides[-2] if rows > 1 else cols
    batch = zip(view.shape[:-2], view.strides[:-2], strict=True)
    return (
        (view.strides[-1] == 1 or cols == 1)
        and (pitch == cols if rung.signature is Signature.POINTERS else pitch >= cols)
        and view.pointer % alignment == cols % unit == pitch % unit == 0
        and all(length == 1 or (step >= 0 and step % unit == 0) for length, step in batch)
    )


def _operand(
    call: Call, rung: GemmRung, view: View, shape: tuple[int, int], layouts: Sequence[bool]
) -> tuple[View, bool]:
    """An input of this shape, (rows, K), that the rung can read, and whether K is contiguous."""
    for along_k in layouts:
        if view.shape[-2:] == shape and usable(rung, view if along_k else view.transposed()):
            return view, along_k
    if layouts[0]:
        return _staged(call, rung, view, shape, view.dtype, read=True), True
    turned = _staged(call, rung, view.transposed(), (shape[1], shape[0]), view.dtype, read=True)
    return turned.transposed(), False


def _staged(
    call: Call, rung: GemmRung, view: View, shape: tuple[int, int], dtype: DType, read: bool
) -> View:
    """Aligned matrices of this shape to stand in for the view's, with their contents if `read`."""
    distinct = view.without_repeats(len(view.shape) - 2)  # a repeated matrix is copied once
    padded = call.scratch((*distinct.shape[:-2], shape[0], _padded(rung, shape[1], dtype)), dtype)
    if read:
        copy_matrices(call, distinct, padded)
    return padded.broadcast((*view.shape[:-2], *padded.shape[-2:])).narrowed(-1, 0, shape[1])


def stored(rung: GemmRung, stack: View, as_is: bool) -> View:
    """The stack as row-major matrices, with valid strides also for its axes of length 1."""
    stack = stack if as_is else stack.transposed()
    batches, rows, cols = stack.shape
    pitch = stack.strides[1] if rows > 1 else _padded(rung, cols, stack.dtype)
    return stack._replace(strides=(stack.strides[0] if batches > 1 else 0, pitch, 1))


def matrix(stack: View) -> bytes:
    """A Matrix argument: see matrix.cuh."""
    return struct.pack("<Qqqiii4x", stack.pointer, stack.strides[1], stack.strides[0], *stack.shape)


def _epilogue(rung: GemmRung, product: Product) -> Sequence[object]:
    """The kernel's last arguments."""
    if product.scales:
        return [product.scales.packed()]
    if rung.fused or product.is_fused:
        return [product.packed_fused()]
    return [product.packed_blend()] if rung.epilogue else [product.alpha, product.beta]


def _launch(
    call: Call, rung: GemmRung, kernel: Kernel, product: Product, along_k: tuple[bool, bool]
) -> None:
    geometry, value = rung.geometry, kernel.constants.__getitem__
    (batches, m, n), k = product.c.shape, product.a.shape[-1]
    a, b = stored(rung, product.a, along_k[0]), stored(rung, product.b, along_k[1])
    c = stored(rung, product.c, True)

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
        operands = matrix(a), matrix(b), matrix(c)
    else:
        boxes = zip((a, b, c), map(value, geometry.box_rows), strict=False)
        operands = *(call.tensor_map(*box) for box in boxes), matrix(c), k

    call.launch(
        kernel,
        grid,
        tuple(map(value, geometry.block)),
        (*operands, *_epilogue(rung, product)),
        value(geometry.shared_bytes),
        rung.dependent and call.card.sm >= 90,
    )
