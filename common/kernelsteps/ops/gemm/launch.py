"""Run one GEMM rung on any operands: copy those that it cannot use in place, then launch."""

from collections.abc import Sequence
from dataclasses import replace

from kernelsteps.ops.gemm import any_shape, plans, stream_k
from kernelsteps.ops.gemm.ladder import SUM_TYPES, GemmRung, Signature
from kernelsteps.ops.gemm.product import BLEND, FUSED, Product
from kernelsteps.ops.gemm.tilings import TilingProblem
from kernelsteps.primitives.copy import copy_matrices
from kernelsteps.runtime.call import MAX_GRID, BoundKernel, Call
from kernelsteps.runtime.dtypes import FLOAT32, DType
from kernelsteps.runtime.structs import Struct
from kernelsteps.runtime.views import MAX_EXTENT, View

MATRIX = Struct(
    "Matrix<Output>",
    {"data": "pointer", "pitch batch_stride": "int64", "batches rows cols": "int32"},
)


def run(call: Call, rung: GemmRung, product: Product, stages: int | None = None) -> None:
    """Compute the product with this rung, which must have an epilogue for what it asks."""
    if not product.c.size:
        return
    product = product.folded()
    if product.alpha == 0:  # not even a NaN in A or B counts
        product = product.along_k(0, 0)
    dense = rung.signature is Signature.POINTERS
    column_major = not usable(rung, product.c) and usable(rung, product.c.transposed())
    if column_major and not (dense or rung.single_stores):  # B^T * A^T gives it row-major
        product = product.transposed()

    a, b, c = product.a, product.b, product.c
    dtype, (m, n), k = a.dtype, c.shape[-2:], a.shape[-1]
    if dense:  # it has no pitch to hide padding in
        n = _padded(rung, n, dtype)
    if dense or k == 0:  # and TMA needs some K
        k = _padded(rung, k, dtype)
    a_layouts, b_layouts = rung.layouts(dtype)
    a, a_along_k = _operand(call, rung, a, (m, k), a_layouts)
    b, b_along_k = _operand(call, rung, b, (n, k), b_layouts)

    converts = rung.epilogue or (rung.fused and dtype != FLOAT32) or rung.single_stores
    output = c.dtype if converts or c.dtype == dtype else SUM_TYPES[dtype]
    in_place = c.dtype == output and c.shape[-1] == n and usable(rung, c, written=True)
    result = c if in_place else _staged(call, rung, c, (m, n), output, read=product.beta != 0)
    product = replace(product, a=a, b=b, c=result).with_readable_bias(call)

    along_k = a_along_k, b_along_k
    if rung.signature is Signature.PLAN:
        _launch_planned(call, rung, product, along_k)
    else:
        _launch(call, rung, product, along_k, stages)
    if not in_place:
        copy_matrices(call, result, c)


def _launch(
    call: Call, rung: GemmRung, product: Product, along_k: tuple[bool, bool], stages: int | None
) -> None:
    dtype, dense = product.a.dtype, rung.signature is Signature.POINTERS
    tiling = rung.tiling(product.workload, call.card, dtype)
    options = (*rung.options(dtype, product.c.dtype, along_k, tiling, stages), *product.options)
    epilogue = _epilogue(rung, product)
    structs = (MATRIX, epilogue) if epilogue else (MATRIX,)
    kernel = call.kernel(rung, *options, structs=() if dense else structs)

    # A grid's y and z stop at 65535, so taller products and longer stacks go in several launches.
    most_rows = MAX_GRID[1] * kernel[rung.tile[0]]
    for piece in product.pieces(1 if dense else MAX_GRID[2], most_rows):
        last = [piece.packed(epilogue)] if epilogue else [piece.alpha, piece.beta]
        grid = _grid(call, rung, kernel, piece.c)
        operands = [*_operands(call, rung, kernel, piece, along_k)]
        if rung.signature is Signature.STREAM_K:
            grid, operands[-1] = _shared_out(call, rung, kernel, piece.workload)
        kernel.launch(grid, *operands, *last)


def _shared_out(
    call: Call, rung: GemmRung, kernel: BoundKernel, work: TilingProblem
) -> tuple[tuple[int], bytes]:
    """The grid and the StreamK, for a rung that shares its last wave wherever it can."""
    (m, n), cluster = (kernel[size] for size in rung.tile), kernel[rung.cluster]
    schedule = plans.Schedule(m, n, cluster_m=cluster, last_wave=plans.EVENLY)
    sharing = plans.planned(schedule, work, call.card).sharing
    return (sharing.workers * cluster,), stream_k.argument(call, sharing, cluster * m, n)


def _launch_planned(
    call: Call, rung: GemmRung, product: Product, along_k: tuple[bool, bool]
) -> None:
    dtype, scales = product.a.dtype, product.scales
    epilogue = scales.struct if scales else FUSED[SUM_TYPES[dtype]]
    adds_matrix = product.beta != 0 or (product.bias and all(product.bias.strides[-2:]))
    transposable = dtype.size == product.c.dtype.size == 2 and not (adds_matrix or scales)
    kinds = plans.Operands(*along_k, transposable, scaled=scales is not None)
    for piece in product.pieces(MAX_GRID[2], MAX_EXTENT):
        if rung.schedule:
            plan = plans.planned(rung.schedule, piece.workload, call.card)
        else:
            plan = plans.best(piece.workload, kinds, call.card)
        in_kernel = (along_k[1], along_k[0]) if plan.schedule.swapped else along_k
        options = *rung.options(dtype, piece.c.dtype, in_kernel, plan.schedule), *product.options
        kernel = call.kernel(rung, *options, structs=(MATRIX, epilogue))
        a, b = stored(rung, piece.a, along_k[0]), stored(rung, piece.b, along_k[1])
        c = stored(rung, piece.c, True)
        operands = (a, along_k[0]), (b, along_k[1])
        any_shape.launch(call, kernel, plan, operands, c, (matrix(c), piece.packed(epilogue)))


def reads_in_place(rung: GemmRung, product: Product) -> bool:
    """Whether neither operand would have to be copied."""
    pairs = zip((product.a, product.b), rung.layouts(product.a.dtype), strict=True)
    return all(layout_of(rung, [view], layouts) is not None for view, layouts in pairs)


def layout_of(rung: GemmRung, views: Sequence[View], layouts: Sequence[bool]) -> bool | None:
    """The first of these values of "K is contiguous" with which it can read all the views."""
    for along_k in layouts:
        if all(usable(rung, view if along_k else view.transposed()) for view in views):
            return along_k
    return None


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
    if view.shape[-2:] == shape and (along_k := layout_of(rung, [view], layouts)) is not None:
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
    """As a kernel's argument."""
    return MATRIX.pack(stack.pointer, stack.strides[1], stack.strides[0], *stack.shape)


def _epilogue(rung: GemmRung, product: Product) -> Struct | None:
    """The kernel's last parameter, unless it ends with a plain alpha and beta."""
    sums = SUM_TYPES[product.a.dtype]
    if product.scales:
        return product.scales.struct
    if rung.fused or product.is_fused:
        return FUSED[sums]
    return BLEND[sums] if rung.epilogue else None


def _grid(call: Call, rung: GemmRung, kernel: BoundKernel, c: View) -> tuple[int, ...]:
    (batches, m, n), cluster = c.shape, kernel[rung.cluster]
    down, across = -(-m // (kernel[rung.tile[0]] * cluster)), -(-n // kernel[rung.tile[1]])
    if rung.persistent:
        return (min(across * down * batches, call.card.multiprocessors // cluster) * cluster,)
    return across, down, batches


def _operands(
    call: Call, rung: GemmRung, kernel: BoundKernel, product: Product, along_k: tuple[bool, bool]
) -> Sequence[object]:
    """The kernel's arguments before its epilogue."""
    a, b = stored(rung, product.a, along_k[0]), stored(rung, product.b, along_k[1])
    c, k = stored(rung, product.c, True), product.a.shape[-1]
    if rung.signature is Signature.POINTERS:
        return a, b, c, *c.shape[1:], k
    if rung.signature is Signature.MATRICES:
        return matrix(a), matrix(b), matrix(c)
    boxes = zip((a, b, c), rung.box_rows, strict=False)
    return *(call.tensor_map(stack, kernel[rows]) for stack, rows in boxes), matrix(c), k
