"""Run one W4A8 rung, after putting the activations into the form that it reads."""

from kernelsteps.ops.linear.layer import LinearOperands, LinearRung, tiles_map
from kernelsteps.ops.linear.w4a8_ladder import PACK_TOKENS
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
    kernel = call.kernel(PACK_TOKENS, SOURCE="Q8_1" if x.dtype == UINT8 else x.dtype)
    down, across = 2 * -(-k // PACKED_K), tokens // kernel["kTileTokens"]
    shape = down, across, kernel["sizeof(TokenTile)"]
    tiles = call.scratch(shape, UINT8, "the activations' tiles")
    kernel.launch(across * kernel.blocks(down), x, tiles, x.shape[0], k, across)
    return tiles


def run(call: Call, rung: LinearRung, layer: LinearOperands, weights: View, k: int) -> None:
    """`weights` are Q4_0: tiles for a packed rung, and blocks for any other."""
    m, n = layer.y.shape
    options = *rung.options((m, n, k), call.card), *rung.word_options(weights, Q4_0, k)
    kernel = call.kernel(rung, *options, OUTPUT=layer.y.dtype)
    rows, tokens = kernel["kRows"], kernel["kTokens"]
    for piece in layer.pieces(tokens):
        count = piece.y.shape[0]
        grid = -(-n // rows), -(-count // tokens)
        x = _tiles(call, piece.x, grid[1] * tokens, k) if rung.packed else _blocks(call, piece.x, k)
        operands: tuple[object, object] = x, weights
        if rung.tensor_maps:
            operands = (
                tiles_map(call, x, (2 * kernel["kDepth"], x.shape[1] // grid[1])),
                tiles_map(call, weights, (rows // PACKED_ROWS, kernel["kDepth"])),
            )
        kernel.launch(grid, *operands, layer.bias, piece.y, count, n, k)
