"""Integer arithmetic."""

from collections.abc import Callable

import numpy as np

from kernelsteps.sim.arrays import UNSIGNED, Array, split
from kernelsteps.sim.exec.batch import Batch
from kernelsteps.sim.exec.decoder import OpcodeDecoder, instruction
from kernelsteps.sim.exec.registers import reader, writer
from kernelsteps.sim.exec.step import Action
from kernelsteps.sim.ptx.parser import Variable
from kernelsteps.sim.ptx.types import S32, TYPES, U32, Type

_INTEGERS = ("u16", "u32", "u64", "s16", "s32", "s64")
_PACKED = (*_INTEGERS, "u16x2", "s16x2")
_CARRY = Variable("the carry flag", "reg", "pred", 1, 1)


def _wider(kind: Type) -> Type:
    return TYPES[f"{kind.name[0]}{2 * kind.bits}"]


def _saturated(wide: Array) -> Array:
    return wide.clip(-(2**31), 2**31 - 1).astype(np.int32)


def _high(a: Array, b: Array) -> Array:
    """The upper half of a product."""
    if a.itemsize < 8:
        wide = np.dtype(f"{a.dtype.kind}{2 * a.itemsize}")
        return (a.astype(wide) * b >> 8 * a.itemsize).astype(a.dtype)
    x, y = a.view(np.uint64), b.view(np.uint64)
    (x1, x0), (y1, y0) = divmod(x, 2**32), divmod(y, 2**32)
    middle = x1 * y0 + (x0 * y0 >> 32)
    high = x1 * y1 + (middle >> 32) + (x0 * y1 + (middle & 0xFFFFFFFF) >> 32)
    return (high - y * (a < 0) - x * (b < 0)).view(a.dtype)


def _with_carry(
    decoder: OpcodeDecoder, kind: Type, terms: Callable[..., tuple[Array, Array]]
) -> Action:
    """The instructions that chain words into a longer number."""
    target, *sources = decoder.expect(3, 4)
    inputs, write = [decoder.read(one, kind) for one in sources], decoder.write(target, kind)
    takes, subtracts = decoder.mnemonic.endswith("c"), decoder.mnemonic.startswith("sub")
    carry = reader(decoder.source(_CARRY), 1, np.dtype(bool)) if takes else None
    set_carry = writer(decoder.destination(_CARRY)) if decoder.take("cc") else None

    def run(batch: Batch) -> None:
        a, b = (x.view(UNSIGNED[kind.size]) for x in terms(*(read(batch) for read in inputs)))
        extra = carry(batch) if carry else False
        first = a - b if subtracts else a + b
        result = first - extra if subtracts else first + extra
        write(batch, result)
        if set_carry:
            set_carry(
                batch, (a < b) | (result > first) if subtracts else (first < a) | (result < first)
            )

    return run


@instruction("integer", "add sub addc subc")
def _add(decoder: OpcodeDecoder) -> Action:
    kind, function = decoder.type(_PACKED), np.add if "add" in decoder.mnemonic else np.subtract
    if "cc" in decoder.modifiers or decoder.mnemonic.endswith("c"):
        return _with_carry(decoder, kind, lambda a, b: (a, b))
    if decoder.take("sat"):
        return decoder.compute(
            lambda a, b: _saturated(function(a, b, dtype="i8")), kind, kind, kind
        )
    return decoder.compute(function, kind, kind, kind)


@instruction("integer", "mul mad madc mul24 mad24")
def _multiply(decoder: OpcodeDecoder) -> Action:
    half, kind = decoder.need("lo", "hi", "wide"), decoder.type(_INTEGERS)
    result = _wider(kind) if half == "wide" else kind

    def wide(a: Array, b: Array) -> Array:
        return a.astype(result.element) * b.astype(result.element)

    def short(a: Array, b: Array) -> Array:
        whole = (a << 8 >> 8).astype(np.int64) * (b << 8 >> 8)
        return (whole >> 16 * (half == "hi")).astype(kind.element)

    products: dict[str, Callable[..., Array]] = {"lo": np.multiply, "hi": _high, "wide": wide}
    product = short if decoder.mnemonic.endswith("24") else products[half]
    if "cc" in decoder.modifiers or decoder.mnemonic == "madc":
        return _with_carry(decoder, kind, lambda a, b, c: (product(a, b), c))
    if decoder.mnemonic.startswith("mul"):
        return decoder.compute(product, result, kind, kind)
    return decoder.compute(lambda a, b, c: product(a, b) + c, result, kind, kind, result)


@instruction("integer", "div rem")
def _divide(decoder: OpcodeDecoder) -> Action:
    kind = decoder.type(_INTEGERS)

    def divide(a: Array, b: Array) -> Array:
        rest = np.fmod(a, b)  # C rounds the quotient towards zero
        result = rest if decoder.mnemonic == "rem" else (a - rest) // b
        return result if b.all() else np.where(b == 0, ~kind.element.type(0), result)

    return decoder.compute(divide, kind, kind, kind)


@instruction("integer", "abs neg")
def _sign(decoder: OpcodeDecoder) -> Action:
    kind = decoder.type(("s16", "s32", "s64"))
    return decoder.compute(np.abs if decoder.mnemonic == "abs" else np.negative, kind, kind)


@instruction("integer", "min max")
def _extreme(decoder: OpcodeDecoder) -> Action:
    kind, function = decoder.type(_PACKED), np.minimum if decoder.mnemonic == "min" else np.maximum
    if decoder.take("relu"):
        return decoder.compute(lambda a, b: np.maximum(function(a, b), 0), kind, kind, kind)
    return decoder.compute(function, kind, kind, kind)


@instruction("integer", "sad")
def _sad(decoder: OpcodeDecoder) -> Action:
    kind = decoder.type(_INTEGERS)
    return decoder.compute(
        lambda a, b, c: np.where(a < b, b - a, a - b) + c, kind, kind, kind, kind
    )


def _parts(word: Array, size: int) -> Array:
    """A word's bytes or halves, signed if it is."""
    return split(word, np.dtype(f"{word.dtype.kind}{size}")).astype(np.int32)


@instruction("integer", "dp4a dp2a")
def _dot(decoder: OpcodeDecoder) -> Action:
    count = int(decoder.mnemonic[2])
    first = 2 if count == 2 and decoder.need("lo", "hi") == "hi" else 0
    decoder.step.flops = 2 * count

    def dot(a: Array, b: Array, c: Array) -> Array:
        products = _parts(a, 4 // count) * _parts(b, 1)[..., first : first + count]
        return sum((products[..., index] for index in range(count)), c)

    return decoder.compute(
        dot, S32, decoder.type(("u32", "s32")), decoder.type(("u32", "s32")), S32
    )


_SIMD: dict[str, Callable[[Array, Array], Array]] = {
    "vadd": np.add,
    "vsub": np.subtract,
    "vmin": np.minimum,
    "vmax": np.maximum,
    "vabsdiff": lambda a, b: np.abs(a - b),
    "vavrg": lambda a, b: a + b + (a + b >= 0) >> 1,
}


@instruction("integer", " ".join(f"{name}{count}" for name in _SIMD for count in (2, 4)))
def _simd(decoder: OpcodeDecoder) -> Action:
    """On a word's bytes or halves, as __vsub4 and its relatives are."""
    function, size = _SIMD[decoder.mnemonic[:-1]], 4 // int(decoder.mnemonic[-1])
    result, left, right = (decoder.type(("u32", "s32")) for _ in range(3))
    part, then = np.dtype(f"{result.element.kind}{size}"), decoder.take("sat", "add")

    def simd(a: Array, b: Array, c: Array) -> Array:
        parts = function(_parts(a, size), _parts(b, size))
        if then == "add":
            return parts.sum(-1).astype(np.uint32) + c
        if then == "sat":
            parts = parts.clip(np.iinfo(part).min, np.iinfo(part).max)
        return parts.astype(part, order="C").view(np.uint32)[..., 0]

    return decoder.compute(simd, result, left, right, U32)
