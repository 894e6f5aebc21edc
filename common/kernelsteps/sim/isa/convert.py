"""cvt, between any two numeric types."""

from collections.abc import Callable

import numpy as np

from kernelsteps.sim.arrays import Array
from kernelsteps.sim.exec import rounding
from kernelsteps.sim.exec.decoder import OpcodeDecoder, instruction
from kernelsteps.sim.exec.rounding import MODES, TO_INTEGER
from kernelsteps.sim.exec.step import Action
from kernelsteps.sim.isa.floats import clamped, rectified
from kernelsteps.sim.ptx.types import B32, F32, S32, Type

Conversion = Callable[[Array], Array]


def _clipped(x: Array, result: Type) -> Array:
    own, other = np.iinfo(x.dtype), np.iinfo(result.element)
    return x.clip(max(own.min, other.min), min(own.max, other.max)).astype(result.element)


def _float_to_integer(result: Type, mode: str, source: Type) -> Conversion:
    limits = np.iinfo(result.element)
    top_bit = np.array(1 << result.bits - 1).astype(result.element)
    for_nan = top_bit if 64 in (result.bits, source.bits) else result.element.type(0)

    def convert(x: Array) -> Array:
        whole = TO_INTEGER[mode](x.astype(np.float64))
        inside = np.maximum(whole, limits.min).astype(result.element)
        return np.where(whole >= limits.max, limits.max, np.where(whole == whole, inside, for_nan))

    return convert


def _integer_to_float(result: Type, mode: str, source: Type) -> Conversion:
    def convert(x: Array) -> Array:
        if mode == "rn" and result.bits >= 32:
            return x.astype(result.element)
        if source.bits < 64:
            return rounding.rounded(x.astype(np.float64), result, mode)
        high, low = ((x >> 32).astype(np.float64), (x & 0xFFFFFFFF).astype(np.float64))
        converted = rounding.fma(high, np.full((1, 1), 2.0**32), low, result, mode)
        return np.where(x == 0, result.element.type(0), converted)

    return convert


def _float_to_float(decoder: OpcodeDecoder, result: Type, source: Type) -> Conversion:
    if whole := decoder.take(*(f"{mode}i" for mode in MODES)):
        return lambda x: TO_INTEGER[whole[:2]](x.astype(np.float64)).astype(result.element)
    mode, saturate = decoder.take(*MODES, "rna") or "rn", bool(decoder.take("satfinite"))
    if result.name != "tf32" and (result.bits > source.bits or result is source):
        return lambda x: x.astype(np.float32 if x.itemsize == 1 else x.dtype).astype(result.element)
    return lambda x: rounding.rounded(x, result, mode, saturate)


def _pack(decoder: OpcodeDecoder) -> Action:
    """Two integers, saturated and put side by side, below what is left of a third."""
    decoder.need("sat")
    part = decoder.type(("u8", "s8", "u16", "s16"))
    inputs = [decoder.type(["s32"]), S32, *([decoder.type(["b32"])] if part.size == 1 else [])]

    def pack(high: Array, low: Array, rest: Array | int = 0) -> Array:
        high, low = (_clipped(x, part).view(f"u{part.size}").astype("u4") for x in (high, low))
        return rest << 16 | high << part.bits | low

    return decoder.compute(pack, B32, *inputs)


@instruction("convert", "cvt")
def _convert(decoder: OpcodeDecoder) -> Action:
    if decoder.take("pack"):
        return _pack(decoder)
    result, source = decoder.type(), decoder.type()
    flush, limit = decoder.take("ftz"), decoder.take("sat", "relu")
    stages: list[Conversion] = [rounding.flushed] if flush and source is F32 else []
    if source.is_float and result.is_float:
        stages.append(_float_to_float(decoder, result, source))
    elif source.is_float:
        mode = decoder.need(*(f"{mode}i" for mode in MODES))[:2]
        stages.append(_float_to_integer(result, mode, source))
    elif result.is_float:
        stages.append(_integer_to_float(result, decoder.need(*MODES), source))
    else:
        stages.append(lambda x: _clipped(x, result) if limit else x.astype(result.element))
    if flush and result is F32:
        stages.append(rounding.flushed)
    if limit and result.is_float:
        stages.append(clamped if limit == "sat" else rectified)

    def convert(x: Array) -> Array:
        for stage in stages:
            x = stage(x)
        return x

    def pair(high: Array, low: Array) -> Array:
        return convert(np.stack(np.broadcast_arrays(low, high), axis=-1))

    if result.count > source.count:
        return decoder.compute(pair, result, source, source)
    return decoder.compute(convert, result, source)
