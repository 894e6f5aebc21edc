"""The tile sizes of the two fast W4A16 rungs, and which suits a shape.

The rules and constants come from timings of some 140 variants on nine layers, on an H100.
"""

import functools
import math
from dataclasses import dataclass

from kernelsteps.ops.linear.layer import MmaTiling, Shape, Tiling, in_one_wave
from kernelsteps.runtime.cards import Card


@dataclass(frozen=True)
class WgmmaTiling(Tiling):
    """A variant of w4a16_wgmma."""

    depth: int
    blocks: int
    split: int
    efficiency: float  # its speed on a large product, against the best tile's

    def _waves(self, shape: Shape, card: Card) -> int:
        # A cluster needs SMs that are close together, and clusters of four leave some over.
        at_once = card.multiprocessors * self.blocks * (0.9 if self.split == 4 else 1)
        return math.ceil(self.tiles(shape) * self.split / at_once)

    def suits(self, shape: Shape, card: Card) -> bool:
        """K is divided only to fill one wave, and only into parts of 512 or more."""
        return self.split == 1 or (self._waves(shape, card) == 1 and shape[2] >= 512 * self.split)

    def cost(self, shape: Shape, card: Card) -> float:
        """Roughly, clock cycles. A block that is alone on its SM is no faster than one of two."""
        area = self.tokens * self.rows
        multiplying = shape[2] / self.split * area / 2048 / self.efficiency
        adding = 0.3 * area * (self.split > 1)
        return self._waves(shape, card) * self.blocks * (multiplying + adding)


# From the most blocks to the fewest.
MMA = (
    *(
        MmaTiling(8, *sizes)
        for sizes in ((16, 16, 1), (32, 16, 1), (32, 8, 2), (32, 8, 3), (64, 8, 2))
    ),
    *(MmaTiling(16, *sizes) for sizes in ((16, 16, 1), (32, 16, 1), (32, 8, 2))),
)
WGMMA = tuple(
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


for_mma = functools.partial(in_one_wave, MMA)


@functools.lru_cache(maxsize=1024)
def for_wgmma(shape: Shape, card: Card) -> WgmmaTiling:
    """The one expected to be fastest, of those that take enough tokens at a time."""
    possible = (one for one in WGMMA if one.tokens >= min(shape[0], 64) and one.suits(shape, card))
    return min(possible, key=lambda tiling: tiling.cost(shape, card))
