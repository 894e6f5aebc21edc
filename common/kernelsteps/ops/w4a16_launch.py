"""Run one W4A16 rung, or expand the weights for a GEMM rung."""

import math
from dataclasses import dataclass

from kernelsteps.ops import formats, gemm_ladder, gemm_launch
from kernelsteps.ops.copy import copy
from kernelsteps.ops.formats import BLOCK_SIZE, PACKED_BYTES, PACKED_ROWS, Format
from kernelsteps.ops.w4a16_ladder import WARP, LinearRung
from kernelsteps.runtime.call import MAX_GRID, Call
from kernelsteps.runtime.dtypes import INT32
from kernelsteps.runtime.views import View

EXPANDED_BYTES = 1 << 27  # the most weights that exist as floats at one time
_WORDS = {16: "uint4", 8: "uint2", 4: "uint32_t", 2: "uint16_t"}


@dataclass(frozen=True)
class Layer:
    """All but the weights. Each is row-major and aligned."""

    x: View  # (M, K)
    bias: View | None  # (N,)
    y: View  # (M, N)


def run(call: Call, rung: LinearRung, layer: Layer, form: Format, weights: View) -> None:
    """`weights` are tiles for a packed rung, and blocks for any other."""
    (m, n), k = layer.y.shape, layer.x.shape[1]
    options = rung.options(layer.x.dtype, form, (m, n, k), call.card)
    if rung is WARP:
        word = _WORDS[math.gcd(16, weights.pointer, k // BLOCK_SIZE * form.block_bytes)]
        options += (f"-DWORD={word}",)
    kernel = call.kernel(rung.file, rung.name, options, rung.constants)
    threads, rows, tokens, shared_bytes, split, depth = (*kernel.constants.values(), 0, 1, 1)[:6]

    most = MAX_GRID[1] * tokens
    for first in range(0, m, most):
        x, y = layer.x.narrowed(0, first, most), layer.y.narrowed(0, first, most)
        operands: tuple[object, object] = x, weights
        if rung.hopper_only:
            words = View.contiguous(weights.pointer, (*weights.shape[:2], PACKED_BYTES // 4), INT32)
            operands = (
                call.tensor_map(x.broadcast((1, *x.shape)), tokens),
                call.plain_tensor_map(words, (rows // PACKED_ROWS, depth, words.shape[2])),
            )
        grid = -(-n // rows), -(-x.shape[0] // tokens), split
        arguments = *operands, layer.bias, y, x.shape[0], n, k
        dependent = rung.packed and call.card.sm >= 90
        call.launch(kernel, grid, (threads,), arguments, shared_bytes, dependent)


def dense(call: Call, layer: Layer, weights: View, first: int = 0) -> None:
    """The columns of y from `first` on that these rows of weights give."""
    rung = gemm_ladder.choose("linear", layer.x.dtype, call.card)
    y = layer.y.narrowed(1, first, weights.shape[0])
    if layer.bias:
        copy(call, layer.bias.narrowed(0, first, weights.shape[0]).broadcast(y.shape), y)
    gemm_launch.run(call, rung, gemm_launch.Product(layer.x, weights, y, 1, int(bool(layer.bias))))


def expanded(call: Call, layer: Layer, form: Format, blocks: View) -> None:
    """Dequantize the weights, a slab of rows at a time, and multiply each as a dense matrix."""
    n, k = blocks.shape[0], layer.x.shape[1]
    rows = min(n, max(EXPANDED_BYTES // (k * layer.x.dtype.size) // 256, 1) * 256)
    slab = call.scratch((rows, k), layer.x.dtype)
    for first in range(0, n, rows):
        part = slab.narrowed(0, 0, n - first)
        formats.dequantize(call, form, blocks.narrowed(0, first, rows), part)
        dense(call, layer, part, first)
