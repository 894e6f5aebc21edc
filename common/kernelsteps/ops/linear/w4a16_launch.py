"""Run one W4A16 rung, or expand the weights for a GEMM rung."""

from kernelsteps.ops.gemm import dispatch as gemm_dispatch
from kernelsteps.ops.gemm.product import Product
from kernelsteps.ops.linear.layer import LinearOperands, LinearRung, tiles_map, word_option
from kernelsteps.ops.linear.w4a16_ladder import WARP
from kernelsteps.quant.encoding import Encoding
from kernelsteps.quant.tiles import PACKED_ROWS
from kernelsteps.runtime.call import Call
from kernelsteps.runtime.dtypes import DType
from kernelsteps.runtime.views import View

EXPANDED_BYTES = 1 << 27  # the most weights that exist as floats at one time


def run(call: Call, rung: LinearRung, layer: LinearOperands, form: Encoding, weights: View) -> None:
    """`weights` are tiles for a packed rung, and blocks for any other."""
    (m, n), k = layer.y.shape, layer.x.shape[1]
    options = *form.decoder(layer.x.dtype), f"-DELEMENT={layer.x.dtype.c_name}"
    options += rung.options((m, n, k), call.card)
    if rung is WARP:
        options += (word_option(weights, form, k),)
    kernel = call.kernel(rung.file, rung.name, options, rung.constants)
    threads, rows, tokens, shared_bytes, depth, split = (*kernel.constants.values(), 0, 1, 1)[:6]

    for piece in layer.pieces(tokens):
        x, y = piece.x, piece.y
        operands: tuple[object, object] = x, weights
        if rung.hopper_only:
            operands = (
                call.tensor_map(x.broadcast((1, *x.shape)), tokens),
                tiles_map(call, weights, (rows // PACKED_ROWS, depth)),
            )
        grid = -(-n // rows), -(-x.shape[0] // tokens), split
        arguments = *operands, layer.bias, y, x.shape[0], n, k
        dependent = rung.packed and call.card.sm >= 90
        call.launch(kernel, grid, (threads,), arguments, shared_bytes, dependent)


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
