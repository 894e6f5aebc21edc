"""The sizes and values that show the classic mistakes. `verify`, `benchmark` and `check` use them.

This needs only NumPy, so that an exercise is checked without waiting for torch.
"""

import enum
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from kernelsteps.sim.arrays import Array

Shape = tuple[int, ...]

# In each table, the loop's length has an odd and an even number of tiles, for every tile of 8 to
# 128 that the format allows. Each axis that a kernel may tile passes 128 somewhere.

# M, N and K. One element; inside a tile; ragged; aligned but off the grid; tall; a long K.
PRODUCTS = ((1, 1, 1), (35, 79, 19), (131, 141, 35), (144, 272, 48), (259, 12, 250), (5, 7, 523))
# Tokens, N and K, for weights in blocks of 32.
LAYERS = ((1, 1, 32), (3, 13, 96), (11, 77, 416), (133, 9, 64), (17, 264, 256), (2, 40, 4640))
# Batch, heads of K, queries and keys. Decoding; more queries than keys; whole tiles; many keys.
ATTENTION = (
    (1, 1, 1, 1),
    (2, 2, 35, 79),
    (1, 1, 70, 33),
    (1, 1, 131, 256),
    (2, 1, 1, 131),
    (1, 1, 9, 523),
)
# Rows and their length, which ends beyond the 1024 threads of a block with four elements each.
ROWS = ((1, 1), (3, 32), (131, 256), (2, 1031), (3, 4139))
# For an axis of which nothing is known: its lengths, and those of the other axes meanwhile.
LONG_AXIS = (1031, 259)
SHORT_AXES = (3, 5, 2, 7)
TOKENS_PER_SEQUENCE = 17  # on average, in a batch of packed or paged sequences

FAR = 5000.0  # a score whose exponential fits no type, and which lies beyond a mask of -1000
_FAR_PRODUCT = 200.0  # the same for a score that is a sum, whose rounding errors grow with it
_LARGE = 128.0  # its exponential overflows float32, and some of its squares float16
_BEYOND_FLOAT16 = 2.0**20
_RISE = 300.0  # from the first score to the last. The exponential of a third of it overflows
_BLOCK = 32
_SEVERAL_TILES = 256


class Values(enum.Enum):
    """A kind of input. Its value is the words for it in a verdict."""

    ORDINARY = "ordinary values"
    LARGE = "large values"
    VERY_NEGATIVE = "very negative values"
    GROWING = "growing values"
    PEAKS = "peaks at the ends"
    ZERO_BLOCKS = "blocks of zeros"


FOR_SCORES = (Values.LARGE, Values.VERY_NEGATIVE, Values.GROWING, Values.PEAKS)
FOR_SUMS = (Values.LARGE, Values.ZERO_BLOCKS)
FOR_ANYTHING = (Values.LARGE, Values.VERY_NEGATIVE, Values.PEAKS, Values.ZERO_BLOCKS)
_FOR_TAILS = (Values.VERY_NEGATIVE, Values.PEAKS)  # they show a tail that is padded, or skipped


class Pattern(NamedTuple):
    """Turns ordinary values x into `x * scale + shift`. Both broadcast to the shape of x."""

    scale: Array | float = 1.0
    shift: Array | float = 0.0

    def applied(self, x: Array) -> Array:
        """In the type of x."""
        return np.asarray(x * self.scale + self.shift, x.dtype)


def _zero_blocks(shape: Shape) -> Pattern:
    """Every third block of a row is zeros, and so is the whole of the second row."""
    *leading, length = shape
    rows = np.arange(math.prod(leading))[:, None]
    kept = ((rows + np.arange(-(-length // _BLOCK))) % 3 != 0) & (rows != 1)
    return Pattern(kept.repeat(_BLOCK, 1)[:, :length].reshape(*leading, length))


def _peaks(length: int) -> Array:
    """The first element towers over all before the last, and the last over the first."""
    heights = np.zeros(length)
    heights[:1], heights[-1:] = _RISE / 2, _RISE
    return heights


def for_array(values: Values, shape: Shape) -> Pattern:
    """For an array whose rows lie along its last axis."""
    match values:
        case Values.LARGE:
            return Pattern(scale=_LARGE)
        case Values.VERY_NEGATIVE:
            return Pattern(shift=-FAR)
        case Values.GROWING:
            return Pattern(shift=np.linspace(0, _RISE, shape[-1]))
        case Values.PEAKS:  # every other row is reversed
            rows = np.arange(math.prod(shape[:-1])).reshape(*shape[:-1], 1)
            return Pattern(shift=np.where(rows % 2, _peaks(shape[-1])[::-1], _peaks(shape[-1])))
        case Values.ZERO_BLOCKS:
            return _zero_blocks(shape)
    return Pattern()


def for_product(values: Values, left: Shape, right: Shape, wide: bool) -> list[Pattern]:
    """For two operands. `wide` says that the left one and the result have float32's range."""
    if values is Values.LARGE:
        room = 2.0 ** (12 - max(left[-1], 1).bit_length() // 2)  # the result must fit float16
        return [Pattern(scale=_BEYOND_FLOAT16 if wide else min(_LARGE, room)), Pattern()]
    return [for_array(values, left), for_array(values, right)]


def for_attention(values: Values, keys: Shape, dim: int, scale: float) -> list[Pattern]:
    """For Q and K, whose products are multiplied by `scale`. K's last axes are `keys` and `dim`.

    The first element of each head moves the scores, and the others keep them apart by ordinary
    amounts. So many keys still count, and a sound kernel loses no accuracy.
    """
    moves = {
        Values.LARGE: np.full(keys, _FAR_PRODUCT),
        Values.VERY_NEGATIVE: np.full(keys, -_FAR_PRODUCT),
        Values.GROWING: np.linspace(0, _RISE, math.prod(keys)).reshape(keys),
        Values.PEAKS: _peaks(math.prod(keys)).reshape(keys),
    }
    if values not in moves or not scale:
        return [Pattern(), Pattern()]
    first, query = np.arange(dim) == 0, 16.0
    return [
        Pattern(~first, first * query),
        Pattern(~first, first * moves[values][..., None] / (query * scale)),
    ]


def for_hard_values(values: Values, lengths: Sequence[int]) -> int:
    """Of shapes whose loops are this long, the index of the one that gets these values.

    That is the shortest with several tiles, or for a tail the longest, which is ragged.
    """
    if values in _FOR_TAILS:
        return lengths.index(max(lengths))
    enough = [length for length in lengths if length >= _SEVERAL_TILES]
    return lengths.index(min(enough, default=max(lengths)))


def around(tile: int) -> tuple[int, int, int]:
    """Lengths of two whole tiles, of three with a short last one, and of just over four."""
    return 2 * tile, 3 * tile - 1, 4 * tile + 1


def _rounded_up(size: int, multiple: int) -> int:
    """To an odd multiple, so that a size which was ragged stays ragged for any larger tile."""
    return size if size % multiple == 0 else (-(-size // multiple) | 1) * multiple


def fitted(shapes: Iterable[Shape], multiples: Sequence[int]) -> list[Shape]:
    """The shapes, with each axis rounded up to its multiple, and no two alike.

    Where rounding leaves an axis without two or three of its multiples, a small shape adds them.
    """
    found = [tuple(map(_rounded_up, shape, multiples)) for shape in shapes]
    for axis, multiple in enumerate(multiples):
        for count in (2, 3) if multiple > 1 else ():
            if all(shape[axis] != count * multiple for shape in found):
                found.insert(1, (*found[0][:axis], count * multiple, *found[0][axis + 1 :]))
    return list(dict.fromkeys(found))


def listed(words: Sequence[str]) -> str:
    """As "a, b and c"."""
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))
