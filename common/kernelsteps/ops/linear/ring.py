"""w4a16_ring, the kernel for few tokens on Hopper: its share of the rows, and its launch."""

import math
from typing import NamedTuple

from kernelsteps.ops.linear.layer import LinearOperands, Shape, hopper_rung, tiles_map
from kernelsteps.quant.encoding import Encoding
from kernelsteps.quant.tiles import PACKED, PACKED_ROWS
from kernelsteps.runtime.call import Call
from kernelsteps.runtime.cards import Card
from kernelsteps.runtime.dtypes import BFLOAT16, FLOAT16
from kernelsteps.runtime.spec import macro_options
from kernelsteps.runtime.views import View

RING = hopper_rung(
    "common/kernels/w4a16_ring.cu",
    "each warp has a ring that TMA fills, so that a block can take many rows",
    types={FLOAT16: 90, BFLOAT16: 90},
)
MOST_TOKENS = 16
# A block has registers for so many bands of 16 rows, and room for two stages of this size.
_MOST_BANDS, _STAGE_BYTES = 7, 6 * 1024
_SPILLING = ("nf4", "fp4", "q4_1", "q5_0")  # with 16 tokens, these have registers for one fewer
_LONG_K = 8192  # below it, Q4_0 and NF4 are decoded too quickly to make up for a cluster's adding


class RingTiling(NamedTuple):
    """A variant of the kernel."""

    tokens: int
    rows: int
    split: int

    @property
    def options(self) -> tuple[str, ...]:
        """What the kernel is compiled with."""
        return macro_options(TOKENS=self.tokens, ROWS=self.rows, SPLIT=self.split)


def tiling_for(shape: Shape, form: Encoding, card: Card) -> RingTiling:
    """The fewest blocks that share the bands of 16 rows evenly among the SMs.

    Every block reads x, so where each would get few rows, pairs of blocks divide K instead.
    """
    m, n, k = shape
    by_registers = _MOST_BANDS - (m > 8 and form.name in _SPILLING)
    most_bands = min(by_registers, _STAGE_BYTES // form.tile.nbytes)
    bands = n / PACKED_ROWS / card.multiprocessors  # for each SM
    split = 2 if bands <= 2 and (k >= _LONG_K or form.tile != PACKED) else 1
    own = math.ceil(split * bands / math.ceil(bands / most_bands))
    return RingTiling(8 if m <= 8 else MOST_TOKENS, PACKED_ROWS * max(own, 2), split)


def run(call: Call, layer: LinearOperands, form: Encoding, weights: View) -> None:
    """The product of at most MOST_TOKENS tokens with these tiles."""
    (m, n), k, dtype = layer.y.shape, layer.x.shape[1], layer.y.dtype
    tiling = tiling_for((m, n, k), form, call.card)
    kernel = call.kernel(RING, *form.tile_decoder(dtype), *tiling.options, ELEMENT=dtype)
    x_map = call.tensor_map(layer.x.broadcast((1, m, k)), m)
    weights_map = tiles_map(call, weights, (tiling.rows // PACKED_ROWS, 1))
    grid = -(-n // tiling.rows), 1, tiling.split
    kernel.launch(grid, x_map, weights_map, layer.bias, layer.y, m, n, k)
