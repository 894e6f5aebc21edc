"""Logic, shifts and bit fields. NumPy, like PTX, lets a shift be longer than its word."""

import numpy as np

from kernelsteps.sim.arrays import UNSIGNED, Array, join
from kernelsteps.sim.exec.decoder import OpcodeDecoder, instruction
from kernelsteps.sim.exec.step import Action
from kernelsteps.sim.ptx.types import B32, PRED, S32, U32

_WORDS = ("b16", "b32", "b64")
_FIELDS = ("u32", "u64", "s32", "s64")
_LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def _ones(count: Array, dtype: np.dtype[np.generic]) -> Array:
    return (np.ones(1, dtype) << count.astype(dtype)) - 1


def bit_length(x: Array) -> Array:
    """Of an unsigned number."""
    for distance in (1, 2, 4, 8, 16, 32):
        x = x | x >> distance
    return np.bitwise_count(x).astype(np.uint32)


@instruction("integer", "and or xor")
def _logic(decoder: OpcodeDecoder) -> Action:
    kind = decoder.type((*_WORDS, "pred"))
    if kind is PRED and decoder.mnemonic != "xor":
        _, a, b = decoder.expect(3)
        decoder.note_choice(a, b, decoder.mnemonic == "and")
        decoder.note_choice(b, a, decoder.mnemonic == "and")
    return decoder.compute(_LOGIC[decoder.mnemonic], kind, kind, kind)


@instruction("integer", "not cnot")
def _not(decoder: OpcodeDecoder) -> Action:
    kind = decoder.type((*_WORDS, "pred"))
    if decoder.mnemonic == "not":
        return decoder.compute(np.invert, kind, kind)
    return decoder.compute(lambda a: (a == 0).astype(kind.element), kind, kind)


@instruction("integer", "lop3")
def _lop3(decoder: OpcodeDecoder) -> Action:
    """Bit 4a + 2b + c of the table is the result for those three bits."""

    def lookup(a: Array, b: Array, c: Array, table: Array) -> Array:
        result = np.zeros((1, 1), np.uint32)
        for row in range(8):
            if table.item() >> row & 1:
                term = (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
                result = result | term
        return result

    return decoder.compute(lookup, decoder.type(["b32"]), B32, B32, B32, B32)


@instruction("integer", "shl shr")
def _shift(decoder: OpcodeDecoder) -> Action:
    kind = decoder.type((*_WORDS, *_FIELDS, "u16", "s16"))
    shift = np.left_shift if decoder.mnemonic == "shl" else np.right_shift
    if isinstance(count := decoder.operands[-1], int):
        fixed, decoder.operands = min(count % 2**32, kind.bits), decoder.operands[:-1]
        return decoder.compute(lambda a: shift(a, fixed), kind, kind)
    return decoder.compute(
        lambda a, n: shift(a, np.minimum(n, kind.bits).astype(kind.element)), kind, kind, U32
    )


@instruction("integer", "shf")
def _funnel(decoder: OpcodeDecoder) -> Action:
    left, clamp = decoder.need("l", "r") == "l", decoder.need("clamp", "wrap") == "clamp"

    def funnel(low: Array, high: Array, count: Array) -> Array:
        both, count = join([low, high], UNSIGNED[8]), np.minimum(count, 32) if clamp else count & 31
        return (both << count >> 32 if left else both >> count).astype(np.uint32)

    return decoder.compute(funnel, decoder.type(["b32"]), B32, B32, U32)


@instruction("integer", "prmt")
def _permute(decoder: OpcodeDecoder) -> Action:
    """Each nibble picks one of eight bytes. Its top bit asks for that byte's sign instead."""

    def permute(low: Array, high: Array, selector: Array) -> Array:
        signs, picked = (selector & 0x8888).any(), []
        for place in range(4):
            nibble = selector >> 4 * place
            shift = (nibble & 7) << 3  # NumPy gives 0 for a shift of 32 or more, which drops a word
            byte = (low >> shift | high >> (shift ^ 32)) & 255
            if signs:
                byte = np.where(nibble & 8, (byte >> 7) * 255, byte)
            picked.append(byte << 8 * place)
        return picked[0] | picked[1] | picked[2] | picked[3]

    return decoder.compute(permute, decoder.type(["b32"]), B32, B32, B32)


@instruction("integer", "popc clz")
def _count(decoder: OpcodeDecoder) -> Action:
    kind = decoder.type(("b32", "b64"))
    if decoder.mnemonic == "clz":
        return decoder.compute(lambda a: kind.bits - bit_length(a), U32, kind)
    return decoder.compute(lambda a: np.bitwise_count(a).astype(np.uint32), U32, kind)


@instruction("integer", "bfind")
def _find(decoder: OpcodeDecoder) -> Action:
    as_shift, kind = decoder.take("shiftamt"), decoder.type(_FIELDS)

    def find(a: Array) -> Array:
        length = bit_length(np.where(a < 0, ~a, a).view(UNSIGNED[kind.size]))
        return np.where(length > 0, kind.bits - length, length - 1) if as_shift else length - 1

    return decoder.compute(find, U32, kind)


@instruction("integer", "brev")
def _reverse(decoder: OpcodeDecoder) -> Action:
    kind = decoder.type(("b32", "b64"))
    table = np.packbits(np.unpackbits(np.arange(256, dtype=np.uint8)), bitorder="little")
    return decoder.compute(
        lambda a: table[a.byteswap()[..., None].view(np.uint8)].view(kind.element)[..., 0],
        kind,
        kind,
    )


@instruction("integer", "bfe")
def _extract(decoder: OpcodeDecoder) -> Action:
    kind = decoder.type(_FIELDS)

    def extract(a: Array, start: Array, length: Array) -> Array:
        start, length = (np.minimum(x & 255, kind.bits).astype(a.dtype) for x in (start, length))
        spare = kind.bits - length
        return a >> start << spare >> spare

    return decoder.compute(extract, kind, kind, U32, U32)


@instruction("integer", "bfi")
def _insert(decoder: OpcodeDecoder) -> Action:
    kind = decoder.type(("b32", "b64"))

    def insert(field: Array, into: Array, start: Array, length: Array) -> Array:
        mask = _ones(length & 255, kind.element) << (start & 255)
        return into & ~mask | field << (start & 255) & mask

    return decoder.compute(insert, kind, kind, kind, U32, U32)


@instruction("integer", "bmsk szext")
def _field(decoder: OpcodeDecoder) -> Action:
    kept = 31 if decoder.need("clamp", "wrap") == "wrap" else 2**32 - 1
    kind = decoder.type(("b32", "u32", "s32"))

    def extend(a: Array, length: Array) -> Array:
        spare = (32 - np.minimum(length & kept, 32)).astype(a.dtype)
        return a << spare >> spare

    if decoder.mnemonic == "szext":
        return decoder.compute(extend, kind, kind, U32)
    return decoder.compute(lambda a, n: _ones(n & kept, a.dtype) << (a & kept), kind, U32, U32)


@instruction("integer", "fns")
def _nth_set(decoder: OpcodeDecoder) -> Action:
    """The place of the nth set bit, counted from `base`: upwards, or downwards if n is negative."""

    def nth(mask: Array, base: Array, n: Array) -> Array:
        found, seen = np.full((1, 1), -1, np.int32), np.zeros((1, 1), np.int32)
        for distance in range(32):
            place = base.view(np.int32) + distance * np.sign(n)
            bit = mask >> place.view(np.uint32) & 1 != 0
            seen = seen + bit
            found = np.where(bit & (seen == np.maximum(np.abs(n), 1)), place, found)
        return found

    return decoder.compute(nth, decoder.type(["b32"]), B32, U32, S32)
