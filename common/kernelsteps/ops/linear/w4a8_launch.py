"""Run one W4A8 rung, after putting the activations into the form that it reads."""

from kernelsteps.ops.linear.layer import LinearOperands, LinearRung, tiles_map, word_option
from kernelsteps.ops.linear.w4a8_ladder import DP4A, PACK_TOKENS
from kernelsteps.quant.ggml import Q4_0, Q8_1
from kernelsteps.quant.tiles import PACKED_K, PACKED_ROWS
from kernelsteps.runtime.call import Call
from kernelsteps.runtime.dtypes import UINT8
from kernelsteps.runtime.views import View


def _blocks(call: Call, x: View, k: int) -> View:
    if x.dtype == UINT8:
        return x
    blocks = call.scratch(Q8_1.storage_shape("linear", (x.shape[0], k)), UINT8)
    Q8_1.encode(call, x, blocks, None)
    return blocks


def _tiles(call: Call, x: View, tokens: int, k: int) -> View:
    """Padded to so many tokens."""
    options = (f"-DSOURCE={'Q8_1' if x.dtype == UINT8 else x.dtype.c_name}",)
    constants = "kThreads", "kTileTokens", "sizeof(TokenTile)"
    kernel = call.kernel(PACK_TOKENS.file, PACK_TOKENS.name, options, constants)
    threads, each, tile_bytes = kernel.constants.values()
    steps = -(-k // PACKED_K)
    tiles = call.scratch((2 * steps, tokens // each, tile_bytes), UINT8, "the activations' tiles")
    grid = (tokens // each * -(-2 * steps // (threads // each)),)
    arguments = x, tiles, x.shape[0], k, tokens // each
    call.launch(kernel, grid, (threads,), arguments, dependent=call.card.sm >= 90)
    return tiles


def run(call: Call, rung: LinearRung, layer: LinearOperands, weights: View, k: int) -> None:
    """`weights` are Q4_0: tiles for a packed rung, and blocks for any other."""
    m, n = layer.y.shape
    options = f"-DOUTPUT={layer.y.dtype.c_name}", *rung.options((m, n, k), call.card)
    if rung is DP4A:
        options += (word_option(weights, Q4_0, k),)
    kernel = call.kernel(rung.file, rung.name, options, rung.constants)
    threads, rows, tokens, shared_bytes, depth = (*kernel.constants.values(), 0, 1)[:5]
    for piece in layer.pieces(tokens):
        count = piece.y.shape[0]
        grid = -(-n // rows), -(-count // tokens)
        x = _tiles(call, piece.x, grid[1] * tokens, k) if rung.packed else _blocks(call, piece.x, k)
        operands: tuple[object, object] = x, weights
        if rung.hopper_only:
            operands = (
                tiles_map(call, x, (2 * depth, x.shape[1] // grid[1])),
                tiles_map(call, weights, (rows // PACKED_ROWS, depth)),
            )
        arguments = *operands, layer.bias, piece.y, count, n, k
        call.launch(
            kernel, grid, (threads,), arguments, shared_bytes, rung.packed and call.card.sm >= 90
        )
