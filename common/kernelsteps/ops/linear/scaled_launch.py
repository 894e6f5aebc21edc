"""Run a product of narrow weights with a scale for each row and each column, on any rung."""

from dataclasses import dataclass

from kernelsteps.ops.gemm import launch as gemm_launch
from kernelsteps.ops.gemm.ladder import GemmRung
from kernelsteps.ops.gemm.product import Product, Scales
from kernelsteps.ops.linear.layer import LinearOperands, LinearRung
from kernelsteps.ops.linear.w4a16_launch import slab_rows
from kernelsteps.primitives.copy import contiguous, copy_matrices
from kernelsteps.quant import narrow
from kernelsteps.runtime.call import Call
from kernelsteps.runtime.views import View


@dataclass(frozen=True)
class Scaled:
    """All but the weights."""

    a: View  # (M, K)
    c: View  # (M, N)
    scales: Scales


def few_rows(call: Call, rung: LinearRung, product: Scaled, bits: int, stored: View) -> None:
    """On stored weights, as they are."""
    a, c, (m, n), k = product.a, product.c, product.c.shape, product.a.shape[1]
    chunks = -(-k * a.dtype.size // 16)
    if chunks * 16 == k * a.dtype.size:
        x = contiguous(call, a, 16)
    else:
        copy_matrices(call, a, x := call.scratch((m, chunks * 16 // a.dtype.size), a.dtype))
    y = c if c.is_contiguous else call.scratch(c.shape, c.dtype)

    tiling = rung.options((m, n, k), call.card)
    kernel = call.kernel(rung, *tiling, ELEMENT=a.dtype, OUTPUT=c.dtype, BITS=bits)
    top, w_chunks = 0, stored.shape[1] // 16
    for piece in LinearOperands(x, None, y).pieces(kernel["kTokens"]):
        count, scales = piece.y.shape[0], product.scales.starting_at(top, 0).packed()
        grid = -(-n // kernel["kRows"]), -(-count // kernel["kTokens"])
        kernel.launch(grid, piece.x, stored, piece.y, count, n, chunks, w_chunks, scales)
        top += count
    if y is not c:
        copy_matrices(call, y, c)


def _columns(call: Call, rung: GemmRung, product: Scaled, weights: View, first: int) -> None:
    """The columns of C from `first` on that these rows of weights give."""
    c, scales = product.c.narrowed(1, first, weights.shape[0]), product.scales.starting_at(0, first)
    gemm_launch.run(call, rung, Product(product.a, weights, c, scales=scales))


def from_stored(call: Call, rung: GemmRung, product: Scaled, bits: int, stored: View) -> None:
    """On stored weights, which are widened a slab at a time if they have to be."""
    (n, row_bytes), k, dtype = stored.shape, product.a.shape[1], product.a.dtype
    rows = slab_rows(n, row_bytes * 8 // bits, dtype)
    room = narrow.room_for(call, bits, (rows, row_bytes), dtype)
    rows = rows if room else n
    for first in range(0, n, rows):
        wide = narrow.widened(call, bits, stored.narrowed(0, first, rows), k, room)
        _columns(call, rung, product, wide, first)


def from_plain(call: Call, rung: GemmRung, product: Scaled, weights: View) -> None:
    """On int8 weights of (N, K), with any strides."""
    (n, k), dtype = weights.shape, product.a.dtype
    if dtype == weights.dtype:
        _columns(call, rung, product, weights, 0)
        return
    slab = call.scratch((slab_rows(n, k, dtype), k), dtype)
    for first in range(0, n, slab.shape[0]):
        wide = slab.narrowed(0, 0, n - first)
        copy_matrices(call, weights.narrowed(0, first, slab.shape[0]), wide)
        _columns(call, rung, product, wide, first)
