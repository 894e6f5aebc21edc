"""Split-K: the parts of K run as a batch of products, and a second kernel adds them up."""

from dataclasses import replace

from kernelsteps.ops.gemm import launch as gemm_launch
from kernelsteps.ops.gemm.ladder import SUM_TYPES, GemmRung
from kernelsteps.ops.gemm.other_kernels import GEMV_ROWS, SUM_PARTS
from kernelsteps.ops.gemm.product import FUSED, Product
from kernelsteps.primitives.copy import copy_matrices
from kernelsteps.runtime.call import Call
from kernelsteps.runtime.dtypes import DType
from kernelsteps.runtime.spec import macro_options
from kernelsteps.runtime.views import MAX_EXTENT, View

STEP_BYTES = 128  # of K, that the tensor-core rungs take at a time
_SECOND_LAUNCH = 8  # what it costs, in such steps


def part_length(k: int, dtype: DType, parts: int) -> int:
    """The K of each, for at most so many parts: whole steps if it can be, or else whole chunks."""
    unit = (STEP_BYTES if k * dtype.size >= STEP_BYTES * parts else 16) // dtype.size
    return max(-(-k // (parts * unit)), 1) * unit


def evenest(k: int, dtype: DType, most: int) -> int:
    """Up to `most` parts. A shorter last part takes a launch of its own, so fewer may be better."""

    def steps(parts: int) -> float:
        length = part_length(k, dtype, parts)
        rest = k % length
        return (length + rest) * dtype.size / STEP_BYTES + (_SECOND_LAUNCH if rest else 0)

    return min(range(1, max(most, 1) + 1), key=steps)


def run(call: Call, rung: GemmRung, product: Product, stages: int | None, parts: int) -> None:
    """With one part, this still gives a fused epilogue to a rung that has none."""
    dtype, k = product.a.dtype, product.a.shape[-1]
    length = part_length(k, dtype, parts) if parts > 1 else k
    whole = k // length if length else 0
    count = whole + 1 if whole * length < k or not whole else whole
    sums = call.scratch((count, *product.c.shape), SUM_TYPES[dtype], "the parts' sums")
    first = View(sums.pointer, sums.shape[1:], sums.strides[1:], sums.dtype)

    if whole:
        a, b = (_sliced(view, whole, length) for view in (product.a, product.b))
        gemm_launch.run(call, rung, Product(a, b, sums.narrowed(0, 0, whole)), stages)
    if count > whole:
        last = first._replace(pointer=sums.narrowed(0, whole, 1).pointer)
        rest = product.along_k(whole * length, k)
        gemm_launch.run(call, rung, Product(rest.a, rest.b, last), stages)
    _add_up(call, product, first, sums.strides[0], count)


def _sliced(view: View, count: int, length: int) -> View:
    """The first parts of K along a new first axis."""
    shape = count, *view.shape[:-1], length
    return view._replace(shape=shape, strides=(length * view.strides[-1], *view.strides))


def _add_up(call: Call, product: Product, first: View, apart: int, count: int) -> None:
    c = result = product.c
    if not gemm_launch.usable(GEMV_ROWS, c, written=True):
        result = call.scratch(c.shape, c.dtype)
        if product.beta:
            copy_matrices(call, c, result)
    # The sums ride along as b, which `pieces` cuts as it cuts c so long as it keeps all the rows.
    product = replace(product, b=first, c=result).with_readable_bias(call)
    fused = FUSED[first.dtype]
    options = *macro_options(ELEMENT=product.a.dtype, OUTPUT=c.dtype), *product.options
    kernel = call.kernel(SUM_PARTS, *options, structs=(gemm_launch.MATRIX, fused))
    for piece in product.pieces(MAX_EXTENT, MAX_EXTENT):
        sums, out = gemm_launch.matrix(piece.b), gemm_launch.matrix(piece.c)
        kernel.launch_over(piece.c.size, sums, apart, count, out, piece.packed(fused))
    if result is not c:
        copy_matrices(call, result, c)
