"""The W4A8 ladder: every rung, declared once, its tile sizes, and the choice among them."""

import functools
import math

from kernelsteps.ops.linear.layer import (
    LinearRung,
    MmaTiling,
    Shape,
    Tiling,
    hopper_rung,
    in_one_wave,
    packed_rung,
)
from kernelsteps.primitives.floats import FLOAT_TYPES
from kernelsteps.primitives.rung import Rung
from kernelsteps.runtime.cards import Card
from kernelsteps.runtime.dtypes import FLOAT32

_STAGE = "step5_w4a8_compensation"

# From the most blocks to the fewest.
_MMA_TILINGS = (
    *(MmaTiling(8, *sizes) for sizes in ((16, 16, 2), (32, 16, 2), (64, 8, 2))),
    *(MmaTiling(16, *sizes) for sizes in ((16, 16, 1), (32, 16, 1), (32, 8, 2), (64, 8, 2))),
    MmaTiling(32, 32, 8, 2),
)
# The cycles that an SM spends on 16 rows x 8 tokens of one block, from timings on an H100.
_MMA_CYCLES = 6.7
_WGMMA_CYCLES = {Tiling(128, 128): 4.8, Tiling(64, 128): 5.4}


def _cost(tiling: Tiling, cycles: float, shape: Shape, card: Card) -> float:
    """The busiest SM's time for each block of K."""
    turns = math.ceil(tiling.tiles(shape) / card.multiprocessors)
    return turns * tiling.tokens * tiling.rows / (16 * 8) * cycles


def _for_wgmma(shape: Shape, card: Card) -> Tiling:
    return min(_WGMMA_CYCLES, key=lambda one: _cost(one, _WGMMA_CYCLES[one], shape, card))


PACK_TOKENS = Rung(
    f"{_STAGE}/3_pack_tokens.cu",
    "activations in the tensor cores' order",
    per_block="kThreads / kTileTokens",
    constants=("kTileTokens", "sizeof(TokenTile)"),
    dependent=True,
)
_plain_rung = functools.partial(LinearRung, eight_bits=True)
LADDER = NAIVE, DP4A, MMA, WGMMA = (
    _plain_rung(f"{_STAGE}/1_w4a8_naive.cu", "integer sums, and the compensation term"),
    _plain_rung(f"{_STAGE}/2_w4a8_dp4a.cu", "four products in one instruction", copies_words=True),
    packed_rung(
        f"{_STAGE}/4_w4a8_mma.cu",
        "int8 tensor cores, a block at a time",
        types=dict.fromkeys(FLOAT_TYPES, 75),  # a rung's types are those of its result
        eight_bits=True,
        tilings=_MMA_TILINGS,
        tiling=functools.partial(in_one_wave, _MMA_TILINGS),
    ),
    hopper_rung(
        "step7_pipeline/3_hopper_w4a16/2_w4a8_wgmma.cu",
        "wgmma leaves the warps free to apply the scales, for many tokens",
        types=dict.fromkeys(FLOAT_TYPES, 90),
        eight_bits=True,
        constants=("kRows", "kTokens", "kDepth"),
        tilings=tuple(_WGMMA_CYCLES),
        tiling=_for_wgmma,
    ),
)


def choose(shape: Shape, packed: bool, card: Card) -> LinearRung:
    """The fastest rung."""
    tokens = shape[0]
    if MMA.refuses(FLOAT32, card) or (not packed and tokens <= 2):  # not worth repacking for
        return DP4A
    if WGMMA.refuses(FLOAT32, card) or tokens <= _MMA_TILINGS[-1].tokens:
        return MMA
    large = _for_wgmma(shape, card)
    with_mma = _cost(_MMA_TILINGS[-1], _MMA_CYCLES, shape, card)
    return WGMMA if _cost(large, _WGMMA_CYCLES[large], shape, card) < with_mma else MMA
