"""Run a product with quantized weights: on a rung that reads them, or expanded for a GEMM rung."""

from collections.abc import Iterator
from dataclasses import replace

from kernelsteps.ops.gemm import dispatch as gemm_dispatch
from kernelsteps.ops.gemm import launch as gemm_launch
from kernelsteps.ops.gemm.ladder import GemmRung
from kernelsteps.ops.gemm.product import Product, Scales
from kernelsteps.ops.linear import persistent, ring
from kernelsteps.ops.linear.layer import LinearOperands, LinearRung, tiles_map
from kernelsteps.ops.linear.w4a8_ladder import PACK_TOKENS
from kernelsteps.primitives.copy import copy_matrices
from kernelsteps.quant import narrow
from kernelsteps.quant.ggml import Q8_1
from kernelsteps.quant.tensor import QuantizedTensor
from kernelsteps.quant.tiles import PACKED_K, PACKED_ROWS, decoder_options
from kernelsteps.runtime.arrays import Array
from kernelsteps.runtime.call import Call
from kernelsteps.runtime.dtypes import INT8, UINT8, DType
from kernelsteps.runtime.views import View

EXPANDED_BYTES = 1 << 27  # the most weights that exist as floats at one time
_BESIDE_THE_LADDER = {ring.RING: ring.run, persistent.PERSISTENT: persistent.run}


def run(
    call: Call, rung: LinearRung, layer: LinearOperands, w: QuantizedTensor, stored: Array
) -> None:
    """A W4A16 or W4A8 rung. It gets the weights, and 8-bit activations, in the form it reads."""
    (m, n), k, dtype = layer.y.shape, w.shape[1], layer.y.dtype
    weights = w._tiles(call, stored) if rung.packed else w._blocks(call, stored)
    if own_launch := _BESIDE_THE_LADDER.get(rung):
        own_launch(call, layer, w._form, weights)
        return
    options = *rung.options((m, n, k), call.card), *rung.word_options(weights, w._form, k)
    if rung.eight_bits:
        kernel = call.kernel(rung, *options, OUTPUT=dtype)
    elif rung.packed and not w._form.tile.in_lessons:
        decoder = decoder_options(w._form.tile.decoder)  # an earlier rung knew only Q4_0's tile
        kernel = call.kernel(rung.of_this_version(), *decoder, *options, ELEMENT=dtype)
    else:
        kernel = call.kernel(rung, *w._form.decoder(dtype), *options, ELEMENT=dtype)
    rows, tokens = kernel["kRows"], kernel["kTokens"]
    split = kernel["kSplit"] if "kSplit" in rung.constants else 1  # blocks that divide K

    for piece in layer.pieces(tokens):
        x, count = piece.x, piece.y.shape[0]
        grid = -(-n // rows), -(-count // tokens), split
        if rung.eight_bits:
            x = _token_tiles(call, x, grid[1] * tokens, k) if rung.packed else _q8_1(call, x, k)
        operands: tuple[object, object] = x, weights
        if rung.tensor_maps:
            if rung.eight_bits:
                x_map = tiles_map(call, x, (2 * kernel["kDepth"], x.shape[1] // grid[1]))
            else:
                x_map = call.tensor_map(x.broadcast((1, *x.shape)), tokens)
            operands = x_map, tiles_map(call, weights, (rows // PACKED_ROWS, kernel["kDepth"]))
        kernel.launch(grid, *operands, layer.bias, piece.y, count, n, k)


def _q8_1(call: Call, x: View, k: int) -> View:
    if x.dtype == UINT8:
        return x
    blocks = call.scratch(Q8_1.storage_shape("linear", (x.shape[0], k)), UINT8)
    Q8_1.encode(call, x, blocks, None)
    return blocks


def _token_tiles(call: Call, x: View, tokens: int, k: int) -> View:
    """Padded to so many tokens."""
    kernel = call.kernel(PACK_TOKENS, SOURCE="Q8_1" if x.dtype == UINT8 else x.dtype)
    down, across = 2 * -(-k // PACKED_K), tokens // kernel["kTileTokens"]
    shape = down, across, kernel["sizeof(TokenTile)"]
    tiles = call.scratch(shape, UINT8, "the activations' tiles")
    kernel.launch(across * kernel.blocks(down), x, tiles, x.shape[0], k, across)
    return tiles


def dense(call: Call, layer: LinearOperands, weights: View, first: int = 0) -> None:
    """The columns of y from `first` on that these rows of weights give."""
    own = layer.columns(first, weights.shape[0])
    bias = own.bias and own.bias.broadcast(own.y.shape)
    gemm_dispatch.run("linear", call, Product(own.x, weights, own.y, bias=bias))


def _slabs(call: Call, n: int, k: int, dtype: DType) -> Iterator[tuple[int, View]]:
    """For N x K weights: each slab's first row, and room for it. All share that memory."""
    count = -(-n // (max(EXPANDED_BYTES // max(k * dtype.size, 1) // 256, 1) * 256))
    rows = min(n, -(-n // (256 * count)) * 256)  # equal ones: a thin last slab would leave SMs idle
    room = call.scratch((rows, k), dtype, "the widened weights")
    for first in range(0, n, rows):
        yield first, room.narrowed(0, 0, n - first)


def expanded(call: Call, layer: LinearOperands, w: QuantizedTensor, stored: Array) -> None:
    """Dequantize the weights, a slab of rows at a time, and multiply each as a dense matrix."""
    n, k = layer.y.shape[1], layer.x.shape[1]
    decode = w._decoding(call, stored)
    for first, slab in _slabs(call, n, k, layer.x.dtype):
        decode(slab, first)
        dense(call, layer, slab, first)


def scaled(call: Call, rung: GemmRung, product: Product, scales: Scales, bits: int) -> None:
    """`quantized_gemm` on a GEMM rung. Weights narrower than A are widened, a slab at a time.

    `b` is (N, K) int8 with any strides, or the bytes that `narrow.store` has made of that.
    """
    a, b, k = product.a, product.b, product.a.shape[1]
    if bits == 8 and a.dtype == INT8:
        b = b._replace(dtype=INT8).narrowed(1, 0, k)
    if b.dtype == a.dtype:
        gemm_launch.run(call, rung, replace(product, b=b, scales=scales))
        return
    is_stored = b.dtype == UINT8
    padded_k = b.shape[1] * 8 // bits if is_stored else k
    for first, slab in _slabs(call, b.shape[0], padded_k, a.dtype):
        rows, c = b.narrowed(0, first, slab.shape[0]), product.c.narrowed(1, first, slab.shape[0])
        if is_stored:
            narrow.widen(call, bits, rows, slab)
        else:
            copy_matrices(call, rows, slab)
        part = Product(a, slab.narrowed(1, 0, k), c, scales=scales.starting_at(0, first))
        gemm_launch.run(call, rung, part)
