"""Run one W4A16 rung, or expand the weights for a GEMM rung."""

from kernelsteps.ops.gemm import dispatch as gemm_dispatch
from kernelsteps.ops.gemm.product import Product
from kernelsteps.ops.linear.layer import LinearOperands, LinearRung, tiles_map
from kernelsteps.quant.encoding import Encoding
from kernelsteps.quant.tiles import PACKED_ROWS
from kernelsteps.runtime.call import Call
from kernelsteps.runtime.dtypes import DType
from kernelsteps.runtime.views import View

EXPANDED_BYTES = 1 << 27  # the most weights that exist as floats at one time


def run(call: Call, rung: LinearRung, layer: LinearOperands, form: Encoding, weights: View) -> None:
    """`weights` are tiles for a packed rung, and blocks for any other."""
    (m, n), k = layer.y.shape, layer.x.shape[1]
    options = *rung.options((m, n, k), call.card), *rung.word_options(weights, form, k)
    kernel = call.kernel(rung, *form.decoder(layer.x.dtype), *options, ELEMENT=layer.x.dtype)
    rows, tokens = kernel["kRows"], kernel["kTokens"]
    split = kernel["kSplit"] if "kSplit" in rung.constants else 1  # blocks that divide K
    for piece in layer.pieces(tokens):
        x, count = piece.x, piece.x.shape[0]
        operands: tuple[object, object] = x, weights
        if rung.tensor_maps:
            operands = (
                call.tensor_map(x.broadcast((1, *x.shape)), tokens),
                tiles_map(call, weights, (rows // PACKED_ROWS, kernel["kDepth"])),
            )
        grid = -(-n // rows), -(-count // tokens), split
        kernel.launch(grid, *operands, layer.bias, piece.y, count, n, k)


def dense(call: Call, layer: LinearOperands, weights: View, first: int = 0) -> None:
    """The columns of y from `first` on that these rows of weights give."""
    y = layer.y.narrowed(1, first, weights.shape[0])
    bias = layer.bias and layer.bias.narrowed(0, first, weights.shape[0]).broadcast(y.shape)
    gemm_dispatch.run("linear", call, Product(layer.x, weights, y, bias=bias))


def slab_rows(n: int, k: int, dtype: DType) -> int:
    """How many rows of N x K weights to expand at a time."""
    return min(n, max(EXPANDED_BYTES // max(k * dtype.size, 1) // 256, 1) * 256)


def expanded(call: Call, layer: LinearOperands, form: Encoding, blocks: View) -> None:
    """Dequantize the weights, a slab of rows at a time, and multiply each as a dense matrix."""
    n, k = layer.y.shape[1], layer.x.shape[1]
    rows = slab_rows(n, k, layer.x.dtype)
    slab = call.scratch((rows, k), layer.x.dtype)
    for first in range(0, n, rows):
        part = slab.narrowed(0, 0, n - first)
        form.decode(call, blocks, (n, k), part, first)
        dense(call, layer, part, first)
