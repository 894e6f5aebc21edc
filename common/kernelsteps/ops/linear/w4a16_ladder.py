"""The W4A16 ladder: every rung, declared once, its tile sizes, and the choice among them.

The tiles' rules and constants come from timings of some 140 variants on nine layers, on an H100.
"""

import functools
import math
from dataclasses import dataclass, replace

from kernelsteps.ops.linear import persistent, ring
from kernelsteps.ops.linear.layer import (
    LinearRung,
    MmaTiling,
    Shape,
    Tiling,
    hopper_rung,
    in_one_wave,
    packed_rung,
)
from kernelsteps.quant.encoding import Encoding
from kernelsteps.quant.ggml import Q4_0
from kernelsteps.quant.tiles import PACKED_ROWS
from kernelsteps.runtime.cards import Card
from kernelsteps.runtime.clusters import clusters_at_once
from kernelsteps.runtime.dtypes import BFLOAT16, FLOAT16, DType


@dataclass(frozen=True)
class WgmmaTiling(Tiling):
    """A variant of w4a16_wgmma."""

    depth: int
    blocks: int
    split: int
    efficiency: float  # its speed on a large product, against the best tile's

    def _waves(self, shape: Shape, card: Card) -> int:
        return math.ceil(self.tiles(shape) / (self.blocks * clusters_at_once(self.split, card)))

    def suits(self, shape: Shape, card: Card) -> bool:
        """K is divided only to fill one wave, and only into parts of 512 or more."""
        return self.split == 1 or (self._waves(shape, card) == 1 and shape[2] >= 512 * self.split)

    def cost(self, shape: Shape, card: Card, decoding: int = 0) -> float:
        """Roughly, clock cycles. A block that is alone on its SM is no faster than one of two."""
        area = self.tokens * self.rows
        multiplying = shape[2] / self.split * (area / self.efficiency + decoding * self.rows) / 2048
        adding = 0.3 * area * (self.split > 1)
        return self._waves(shape, card) * self.blocks * (multiplying + adding)


# From the most blocks to the fewest.
_MMA_TILINGS = (
    *(
        MmaTiling(8, *sizes)
        for sizes in ((16, 16, 1), (32, 16, 1), (32, 8, 2), (32, 8, 3), (64, 8, 2))
    ),
    *(MmaTiling(16, *sizes) for sizes in ((16, 16, 1), (32, 16, 1), (32, 8, 2))),
)
_WGMMA_TILINGS = tuple(
    WgmmaTiling(tokens, rows, depth, blocks, split, efficiency)
    for tokens, rows, depth, blocks, efficiency in (
        (16, 64, 2, 2, 0.2),
        (32, 64, 2, 2, 0.35),
        (64, 64, 2, 2, 0.6),
        (128, 128, 2, 1, 0.9),
        (128, 192, 1, 1, 0.95),
        (128, 256, 1, 1, 1.0),
        (256, 128, 1, 1, 0.99),
    )
    for split in (1, 2, 4)
)


@functools.lru_cache(maxsize=1024)
def _for_wgmma(shape: Shape, card: Card, decoding: int = 0) -> WgmmaTiling:
    """The one expected to be fastest, of those that take enough tokens at a time.

    `decoding` is what a weight costs to decode beyond one of Q4_0, in products with one token.
    """
    tokens = min(shape[0], 64)
    possible = (one for one in _WGMMA_TILINGS if one.tokens >= tokens and one.suits(shape, card))
    return min(possible, key=lambda tiling: tiling.cost(shape, card, decoding))


_STAGE = "step4_quant_w4a16"
LADDER = NAIVE, WARP, MMA, WGMMA = (
    LinearRung(
        f"{_STAGE}/3_w4a16_naive.cu", "one thread per output decodes the weights as it goes"
    ),
    LinearRung(f"{_STAGE}/4_w4a16_warp.cu", "a warp per row, with wide loads", copies_words=True),
    packed_rung(
        f"{_STAGE}/6_w4a16_mma.cu",
        "repacked weights, decoded by a bit trick for tensor cores",
        types={FLOAT16: 75, BFLOAT16: 80},
        tilings=_MMA_TILINGS,
        tiling=functools.partial(in_one_wave, _MMA_TILINGS),
    ),
    hopper_rung(
        "step7_pipeline/3_hopper_w4a16/1_w4a16_wgmma.cu",
        "wgmma takes the weights from registers, for many tokens",
        types={FLOAT16: 90, BFLOAT16: 90},
        constants=("kRows", "kTokens", "kDepth", "kSplit"),
        tilings=_WGMMA_TILINGS,
        tiling=_for_wgmma,
    ),
)
# The other formats take more instructions to decode, so it pays to use each weight for more tokens.
_WGMMA_FOR_OTHERS = replace(WGMMA, tiling=functools.partial(_for_wgmma, decoding=40))


def choose(
    shape: Shape, dtype: DType, form: Encoding, packed: bool, card: Card
) -> LinearRung | None:
    """The fastest rung, or kernel beside them. With None, expanding the weights is faster."""
    tokens, n, k = shape
    by_warps = not WARP.refuses_format(form, (n, k))
    if MMA.refuses(dtype, card) or MMA.refuses_format(form, (n, k)):
        return WARP if by_warps and tokens <= 4 else None
    if by_warps and not packed and tokens <= 2:  # repacking would take longer than the product
        return WARP
    if WGMMA.refuses(dtype, card):
        return MMA if tokens <= 64 else None
    if tokens <= ring.MOST_TOKENS:
        # The ring takes longer to start, so it loses on small layers.
        few_rows = n <= PACKED_ROWS * card.multiprocessors
        small = form == Q4_0 and tokens <= 8 and n * k <= 4096 * 4096
        return MMA if few_rows or small else ring.RING
    if n % persistent.ROW_MULTIPLE == 0:
        return persistent.PERSISTENT
    return WGMMA if form.tile.in_lessons else _WGMMA_FOR_OTHERS
