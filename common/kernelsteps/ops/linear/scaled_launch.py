"""Run `quantized_gemm` on the two kernels that read its stored weights as they are.

The product's `b` is (N, K) int8, or the bytes that `narrow.store` has made of that.
"""

from collections.abc import Iterator

from kernelsteps.ops.gemm import launch as gemm_launch
from kernelsteps.ops.gemm.other_kernels import TUNABLE
from kernelsteps.ops.gemm.product import Product, Scales
from kernelsteps.ops.linear.layer import LinearOperands, LinearRung
from kernelsteps.primitives.copy import contiguous, copy_matrices
from kernelsteps.quant import narrow
from kernelsteps.runtime.call import Call
from kernelsteps.runtime.dtypes import INT8, UINT8
from kernelsteps.runtime.views import View


def few_rows(call: Call, rung: LinearRung, product: Product, scales: Scales, bits: int) -> None:
    """On gemm_few_rows."""
    a, c, (m, n), k = product.a, product.c, product.c.shape, product.a.shape[1]
    weights = _stored(call, product, bits)
    x = _padded(call, a) if k * a.dtype.size % 16 else contiguous(call, a, 16)
    y = c if c.is_contiguous else call.scratch(c.shape, c.dtype)

    tiling = rung.options((m, n, k), call.card)
    kernel = call.kernel(rung, *tiling, ELEMENT=a.dtype, OUTPUT=c.dtype, BITS=bits)
    chunks = x.shape[1] * x.dtype.size // 16, weights.shape[1] // 16
    for piece, own_scales in _pieces(x, y, scales, kernel["kTokens"]):
        count = piece.y.shape[0]
        grid = -(-n // kernel["kRows"]), -(-count // kernel["kTokens"])
        kernel.launch(grid, piece.x, weights, piece.y, count, n, *chunks, own_scales)
    if y is not c:
        copy_matrices(call, y, c)


def by_wgmma(call: Call, rung: LinearRung, product: Product, scales: Scales, bits: int) -> None:
    """On scaled_wgmma, for which K may not be 0."""
    a, c, (m, n), k = product.a, product.c, product.c.shape, product.a.shape[1]
    weights = _stored(call, product, bits)
    x = a if gemm_launch.usable(TUNABLE, a) else _padded(call, a)  # TMA can skip gaps between rows
    y = c if c.is_contiguous and c.pointer % 16 == 0 else call.scratch(c.shape, c.dtype)

    tiling = rung.options((m, n, k), call.card)
    kernel = call.kernel(rung, *tiling, ELEMENT=a.dtype, OUTPUT=c.dtype, BITS=bits)
    rows, tokens, width = kernel["kRows"], kernel["kTokens"], kernel["kWeightBytes"]
    w_map = call.encoded_map(weights.broadcast((1, *weights.shape)), (1, rows, width), width)
    for piece, own_scales in _pieces(x, y, scales, tokens):
        count = piece.y.shape[0]
        stack = piece.x.broadcast((1, *piece.x.shape))
        x_maps = (call.tensor_map(stack, box) for box in (tokens, count % tokens or tokens))
        grid = -(-n // rows), -(-count // tokens), kernel["kSplit"]
        kernel.launch(grid, *x_maps, w_map, piece.y, count, n, k, own_scales)
    if y is not c:
        copy_matrices(call, y, c)


def _stored(call: Call, product: Product, bits: int) -> View:
    if product.b.dtype != INT8:
        return product.b
    stored = call.scratch(narrow.stored_shape(bits, *product.b.shape), UINT8)
    narrow.store(call, bits, product.b, stored)
    return stored


def _padded(call: Call, a: View) -> View:
    """A copy whose rows are whole chunks of 16 bytes."""
    (m, k), unit = a.shape, 16 // a.dtype.size
    copy_matrices(call, a, padded := call.scratch((m, -(-k // unit) * unit), a.dtype))
    return padded


def _pieces(
    x: View, y: View, scales: Scales, tokens: int
) -> Iterator[tuple[LinearOperands, bytes]]:
    """The rows that each launch takes, with their scales as the kernel's argument."""
    top = 0
    for piece in LinearOperands(x, None, y).pieces(tokens):
        yield piece, scales.starting_at(top, 0).packed()
        top += piece.y.shape[0]
