"""w4a16_persistent: how a product is divided among the SMs, and its launch.

The cost formula's constants were fitted to timings on an H200, whose SMs are an H100's.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from kernelsteps.ops.linear.layer import LinearOperands, Shape, hopper_rung, tiles_map
from kernelsteps.quant.encoding import Encoding
from kernelsteps.quant.ggml import Q4_0
from kernelsteps.quant.tiles import PACKED, PACKED_K, PACKED_ROWS
from kernelsteps.runtime.call import Call
from kernelsteps.runtime.cards import Card
from kernelsteps.runtime.clusters import clusters_at_once
from kernelsteps.runtime.dtypes import BFLOAT16, FLOAT16, DType
from kernelsteps.runtime.spec import macro_options
from kernelsteps.runtime.structs import Struct
from kernelsteps.runtime.views import View

_SCHEDULE = Struct(
    "Schedule", {"M N y_stride token_tiles tiles groups larger split steps longer": "int32"}
)
_MAPS = Struct("Maps", {"W x last_x y": "TensorMap"})
PERSISTENT = hopper_rung(
    "common/kernels/w4a16_persistent.cu",
    "tiles of several sizes give every SM the same work",
    types={FLOAT16: 90, BFLOAT16: 90},
    constants=("kDepth", "kBoxTokens"),
    structs=(_SCHEDULE, _MAPS),
)

TOKENS = range(32, 257, 16)  # that a tile may have. The kernel has a variant for each
ROW_MULTIPLE = 8  # TMA writes y, whose rows must be whole chunks of 16 bytes
_GROUP_ROWS = 64  # of the weights, for one warpgroup
_LAUNCH_TOKENS = 8192  # with more at once, too few blocks would find each other's x in L2
_SPLITS = 2, 3, 4, 8  # the sizes of the clusters that may divide K
_LEAST_PART = 4 * PACKED_K  # of K for a block of a cluster: the deepest stage


def most_groups(tokens: int) -> int:
    """How many warpgroups have registers for a tile of so many tokens."""
    return 3 if tokens <= 192 else 2


class Division(NamedTuple):
    """One launch. It cuts so many rows of the weights into `row_tiles`, and K into `split`."""

    rows: int
    row_tiles: int
    tokens: int  # of a tile
    split: int = 1

    @property
    def groups(self) -> tuple[int, int]:
        """How many groups of rows a tile has, and how many of the row tiles have one more."""
        return divmod(-(-self.rows // _GROUP_ROWS), self.row_tiles)


@dataclass(frozen=True)
class Planner:
    """It divides the products of M tokens and K columns, in one format, on one card."""

    m: int
    k: int
    decoding: int  # nanoseconds for a warpgroup to decode 64 columns
    tile_bytes: int
    card: Card

    def nanoseconds(self, division: Division) -> float:
        """Roughly, those of the busiest SM."""
        (groups, larger), tokens, split = division.groups, division.tokens, division.split
        token_tiles, sms = -(-self.m // tokens), self.card.multiprocessors
        waves = math.ceil(token_tiles * division.row_tiles / sms)
        larger_waves = math.ceil(token_tiles * larger / sms)

        # For 64 of K. The tensor cores hide only a part of the decoding, and with one group, none.
        each = max(1.27 * tokens, self.decoding + 0.82 * tokens)
        alone = 1.17 * (self.decoding + tokens)
        step = larger_waves * (groups + 1) * each
        step += (waves - larger_waves) * max(groups * each, alone)
        steps = self.k / PACKED_K
        weight_bytes = division.rows / PACKED_ROWS * steps * self.tile_bytes
        reading = 1e9 * weight_bytes / (0.9 * self.card.bandwidth)
        adding = 14 * tokens * (groups + (larger > 0)) * (1 - 1 / split)
        return 3200 + max(step * steps / split, reading) + adding

    def _token_sizes(self) -> dict[int, int]:
        """For each number of tiles that can cover the tokens, the smallest size that does."""
        return {-(-self.m // tokens): tokens for tokens in reversed(TOKENS)}

    def divisions(self, rows: int) -> Iterator[Division]:
        """The ways to take so many rows in one launch."""
        groups, sms = -(-rows // _GROUP_ROWS), self.card.multiprocessors
        for token_tiles, tokens in self._token_sizes().items():
            fewest = -(-groups // most_groups(tokens))
            waves = math.ceil(fewest * token_tiles / sms)
            yield Division(rows, fewest, tokens)
            yield Division(rows, min(groups, waves * sms // token_tiles), tokens)  # full waves
            for split in _SPLITS:  # one wave, of the smallest tiles that allow it
                room = clusters_at_once(split, self.card) // token_tiles
                if room >= fewest and self.k >= _LEAST_PART * split:
                    groups_a_tile = math.ceil(groups / room)
                    yield Division(rows, math.ceil(groups / groups_a_tile), tokens, split)

    def _whole_waves(self, rows: int) -> Iterator[Division]:
        """Launches of large, equal tiles that stop before the last wave, which would be ragged."""
        sms = self.card.multiprocessors
        for token_tiles, tokens in self._token_sizes().items():
            if tokens < min(self.m, 128):
                continue
            for groups in range(2, most_groups(tokens) + 1):
                waves = rows // (groups * _GROUP_ROWS) * token_tiles // sms
                row_tiles = waves * sms // token_tiles
                if 0 < (taken := row_tiles * groups * _GROUP_ROWS) < rows:
                    yield Division(taken, row_tiles, tokens)

    def plan(self, n: int) -> tuple[Division, ...]:
        """The fastest way to take N rows: one launch, or whole waves and then the rows left."""

        def fastest(rows: int) -> Division:
            return min(self.divisions(rows), key=self.nanoseconds)

        plans = (fastest(n),), *((head, fastest(n - head.rows)) for head in self._whole_waves(n))
        return min(plans, key=lambda plan: sum(map(self.nanoseconds, plan)))


@functools.lru_cache(maxsize=1024)
def plan(shape: Shape, dtype: DType, form: Encoding, card: Card) -> tuple[Division, ...]:
    """The launches for a product, which take the rows of the weights in order."""
    m, n, k = shape
    decoding = 50 if form == Q4_0 and dtype == FLOAT16 else 75 if form.tile == PACKED else 100
    return Planner(m, k, decoding, form.tile.nbytes, card).plan(n)


def run(call: Call, layer: LinearOperands, form: Encoding, weights: View) -> None:
    """The product with these tiles, whose rows are a multiple of ROW_MULTIPLE."""
    for piece in layer.slices(_LAUNCH_TOKENS):
        shape, first = (*piece.y.shape, piece.x.shape[1]), 0
        for division in plan(shape, piece.y.dtype, form, call.card):
            bands = weights.narrowed(0, first // PACKED_ROWS, -(-division.rows // PACKED_ROWS))
            _launch(call, piece.columns(first, division.rows), form, bands, division)
            first += division.rows


def _launch(
    call: Call, layer: LinearOperands, form: Encoding, weights: View, division: Division
) -> None:
    (m, k), (n, row_tiles, tokens, split), dtype = layer.x.shape, division, layer.y.dtype
    macros = {"TOKENS": tokens, "GROUPS": most_groups(tokens), "ELEMENT": dtype}
    kernel = call.kernel(PERSISTENT, *form.tile_decoder(dtype), *macro_options(**macros))
    token_tiles, depth = -(-m // tokens), kernel["kDepth"]
    tiles, steps = token_tiles * row_tiles, divmod(-(-k // (depth * PACKED_K)), split)
    sizes = m, n, layer.y.strides[0], token_tiles, tiles
    schedule = _SCHEDULE.pack(*sizes, *division.groups, split, *steps)
    x, y = (matrix.broadcast((1, *matrix.shape)) for matrix in (layer.x, layer.y))
    maps = _MAPS.pack(
        tiles_map(call, weights, (_GROUP_ROWS // PACKED_ROWS, depth)),
        call.tensor_map(x, tokens),
        call.tensor_map(x, m - (token_tiles - 1) * tokens),
        call.tensor_map(y, kernel["kBoxTokens"]),
    )
    blocks = tiles * split if split > 1 else min(tiles, call.card.multiprocessors)
    kernel.launch(blocks, schedule, layer.bias, layer.y, maps, cluster=split)
