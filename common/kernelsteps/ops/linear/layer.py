"""What the ladders of a linear layer share: its operands, its kind of rung, and its tilings."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from kernelsteps.primitives.rung import Rung
from kernelsteps.quant.encoding import Encoding
from kernelsteps.runtime.call import MAX_GRID, Call
from kernelsteps.runtime.cards import Card
from kernelsteps.runtime.dtypes import INT32, INT64
from kernelsteps.runtime.spec import macro_options
from kernelsteps.runtime.views import View

Shape = tuple[int, ...]  # M, N, K
_WORDS = {16: "uint4", 8: "uint2", 4: "uint32_t", 2: "uint16_t", 1: "uint8_t"}


@dataclass(frozen=True)
class LinearOperands:
    """All but the weights. Each is row-major and aligned."""

    x: View  # (M, K), or the bytes of so many rows of Q8_1
    bias: View | None  # (N,)
    y: View  # (M, N)

    def pieces(self, tokens: int) -> Iterator["LinearOperands"]:
        """One for each launch, if a block takes so many tokens. A grid's y stops at 65535."""
        return self.slices(MAX_GRID[1] * tokens)

    def slices(self, most: int) -> Iterator["LinearOperands"]:
        """Its tokens, at most so many at a time."""
        for first in range(0, self.y.shape[0], most):
            x, y = self.x.narrowed(0, first, most), self.y.narrowed(0, first, most)
            yield replace(self, x=x, y=y)

    def columns(self, first: int, count: int) -> "LinearOperands":
        """For these rows of the weights alone. The rows of its y have gaps between them."""
        bias = self.bias and self.bias.narrowed(0, first, count)
        return replace(self, bias=bias, y=self.y.narrowed(1, first, count))


@dataclass(frozen=True)
class Tiling:
    """A variant of a rung: the tokens and the rows of weights that one block takes."""

    tokens: int
    rows: int

    @property
    def macros(self) -> dict[str, int]:
        """What the kernel is compiled with: every field that is a whole number."""
        return {name.upper(): value for name, value in vars(self).items() if isinstance(value, int)}

    def tiles(self, shape: Shape) -> int:
        """How many it takes to cover the result."""
        return math.ceil(shape[0] / self.tokens) * math.ceil(shape[1] / self.rows)


@dataclass(frozen=True)
class MmaTiling(Tiling):
    """Of a rung whose warps divide K."""

    warps: int
    blocks: int  # that an SM holds


def in_one_wave(tilings: Sequence[MmaTiling], shape: Shape, card: Card) -> MmaTiling:
    """The first with tokens enough whose blocks all run at once: a second wave wastes time."""
    tokens = next((one.tokens for one in tilings if one.tokens >= shape[0]), tilings[-1].tokens)
    fitting = [tiling for tiling in tilings if tiling.tokens == tokens]
    at_once = (one for one in fitting if one.tiles(shape) <= one.blocks * card.multiprocessors)
    return next(at_once, fitting[-1])


@dataclass(frozen=True, kw_only=True, eq=False)
class LinearRung(Rung):
    """A rung of y = x * W^T + bias."""

    constants: tuple[str, ...] = ("kRows", "kTokens")  # of a block
    eight_bits: bool = False  # whether it reads activations in Q8_1
    packed: bool = False  # whether it reads repacked tiles
    tensor_maps: bool = False  # whether it takes those, for x and W
    copies_words: bool = False  # whether it has WORD
    tilings: Sequence[Tiling] = ()
    tiling: Callable[[Shape, Card], Tiling] | None = None  # picks one of those

    def options(self, shape: Shape, card: Card) -> tuple[str, ...]:
        """The compiler options for the tiling that suits this shape."""
        return macro_options(**self.tiling(shape, card).macros) if self.tiling else ()

    def word_options(self, blocks: View, form: Encoding, k: int) -> tuple[str, ...]:
        """If it copies runs of blocks: the widest type on which all of their rows start."""
        if not self.copies_words:
            return ()
        (row_bytes,) = form.storage_shape("linear", (k,))
        return (f"-DWORD={_WORDS[math.gcd(16, blocks.pointer, row_bytes)]}",)

    def refuses_format(self, form: Encoding, shape: Shape) -> str | None:
        """Why it cannot take N x K weights in this format, if it cannot."""
        needed = form.refuses_tiles(shape) if self.packed else form.refuses_plain_rungs()
        return needed and f"{self.name} takes {needed}"


packed_rung = functools.partial(LinearRung, packed=True, dependent=True)
hopper_rung = functools.partial(
    packed_rung, hopper_only=True, tensor_maps=True, shared_bytes="sizeof(Shared)"
)


def tiles_map(call: Call, tiles: View, box: tuple[int, int]) -> bytes:
    """A TensorMap argument for a grid of tiles, of which one copy brings `box`, unswizzled."""
    word = INT32 if tiles.shape[2] <= 256 * INT32.size else INT64  # a box's side ends at 256
    words = View.contiguous(tiles.pointer, (*tiles.shape[:2], tiles.shape[2] // word.size), word)
    return call.encoded_map(words, (*box, words.shape[2]))
