"""Floating-point arithmetic. An approximate instruction gets the accurate result."""

from collections.abc import Callable

import numpy as np

from kernelsteps.sim.arrays import UNSIGNED, Array
from kernelsteps.sim.exec import rounding
from kernelsteps.sim.exec.decoder import OpcodeDecoder, instruction
from kernelsteps.sim.exec.rounding import MODES
from kernelsteps.sim.exec.step import Action
from kernelsteps.sim.ptx.types import F32, PRED, Type

FLOATS = ("f16", "f16x2", "bf16", "bf16x2", "f32", "f64")
Function = Callable[..., Array]


def clamped(x: Array) -> Array:
    """What .sat does: between 0 and 1, and 0 for a NaN."""
    return np.where(x > 0, np.minimum(x, x.dtype.type(1)), x.dtype.type(0))


def rectified(x: Array) -> Array:
    """What .relu does: 0 for whatever is negative. A NaN stays."""
    return np.where(x <= 0, x.dtype.type(0), x)


def _finished(decoder: OpcodeDecoder, function: Function, kind: Type, inputs: int) -> Action:
    """With what .ftz, .sat and .relu ask for."""
    flush, limit = decoder.take("ftz"), decoder.take("sat", "relu")

    def adjusted(*values: Array) -> Array:
        result = function(*map(rounding.flushed, values)) if flush else function(*values)
        result = rounding.flushed(result) if flush else result
        return {"sat": clamped, "relu": rectified}[limit](result) if limit else result

    return decoder.compute(adjusted if flush or limit else function, kind, *[kind] * inputs)


@instruction("float", "add sub mul")
def _arithmetic(decoder: OpcodeDecoder) -> Action:
    mode, kind = decoder.take(*MODES) or "rn", decoder.type(FLOATS)
    decoder.step.flops = kind.count
    if mode == "rn":  # NumPy's 16-bit types go through float32, which is wide enough to do no harm
        plain = {"add": np.add, "sub": np.subtract, "mul": np.multiply}[decoder.mnemonic]
        return _finished(decoder, plain, kind, 2)
    one = np.ones((1, 1), kind.element)
    zero = one * (0.0 if mode == "rm" else -0.0)  # the one that changes no sum in this mode
    forms: dict[str, Function] = {
        "add": lambda a, b: rounding.fma(a, one, b, kind, mode),
        "sub": lambda a, b: rounding.fma(a, one, -b, kind, mode),
        "mul": lambda a, b: rounding.fma(a, b, zero, kind, mode),
    }
    return _finished(decoder, forms[decoder.mnemonic], kind, 2)


@instruction("float", "fma mad")
def _fma(decoder: OpcodeDecoder) -> Action:
    mode, kind = decoder.need(*MODES), decoder.type(FLOATS)
    decoder.step.flops = 2 * kind.count
    if (mode, kind) == ("rn", F32):
        return _finished(decoder, rounding.fma_f32, kind, 3)
    return _finished(decoder, lambda a, b, c: rounding.fma(a, b, c, kind, mode), kind, 3)


@instruction("float", "div rcp sqrt")
def _divide(decoder: OpcodeDecoder) -> Action:
    mode, kind = decoder.need(*MODES, "approx", "full"), decoder.type(("f32", "f64"))
    mode, one = mode if mode in MODES else "rn", np.ones((1, 1), kind.element)

    def divide(a: Array, b: Array) -> Array:
        if mode == "rn":
            return a / b
        if kind is F32:  # a float64 quotient is a float32 only if it is exact, and so is a root
            return rounding.rounded(a.astype(np.float64) / b, kind, mode)
        quotient = a / b
        rest, tail = rounding.fma_f64(-quotient, b, a)
        rest = np.where(b == 0, 0, np.where(rest == 0, tail, rest))
        return rounding.directed(quotient, rest * np.sign(b), mode)

    def root(a: Array) -> Array:
        if mode == "rn":
            return np.sqrt(a)
        if kind is F32:
            return rounding.rounded(np.sqrt(a, dtype=np.float64), kind, mode)
        rest, tail = rounding.fma_f64(-np.sqrt(a), np.sqrt(a), a)
        return rounding.directed(np.sqrt(a), np.where(rest == 0, tail, rest), mode)

    if decoder.mnemonic == "div":
        return _finished(decoder, divide, kind, 2)
    return _finished(
        decoder, root if decoder.mnemonic == "sqrt" else lambda a: divide(one, a), kind, 1
    )


_APPROXIMATE: dict[str, Function] = {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sin": np.sin,
    "cos": np.cos,
    "lg2": np.log2,
    "ex2": np.exp2,
    "tanh": np.tanh,
}


@instruction("float", " ".join(_APPROXIMATE))
def _approximate(decoder: OpcodeDecoder) -> Action:
    decoder.need("approx")
    function, kind = _APPROXIMATE[decoder.mnemonic], decoder.type(FLOATS)
    return _finished(decoder, lambda x: function(x.astype(np.float64)).astype(x.dtype), kind, 1)


@instruction("float", "abs neg")
def _sign(decoder: OpcodeDecoder) -> Action:
    function = np.abs if decoder.mnemonic == "abs" else np.negative
    return _finished(decoder, function, decoder.type(FLOATS), 1)


@instruction("float", "copysign")
def _copysign(decoder: OpcodeDecoder) -> Action:
    kind = decoder.type(("f32", "f64"))
    return decoder.compute(lambda sign, size: np.copysign(size, sign), kind, kind, kind)


@instruction("float", "min max")
def _extreme(decoder: OpcodeDecoder) -> Action:
    least, keeps_nan, kind = decoder.mnemonic == "min", decoder.take("NaN"), decoder.type(FLOATS)
    pick = (np.minimum if least else np.maximum) if keeps_nan else np.fmin if least else np.fmax
    bits, tie = UNSIGNED[kind.element.itemsize], np.bitwise_or if least else np.bitwise_and

    def extreme(a: Array, b: Array) -> Array:  # -0 counts as less than +0
        return np.where(a == b, tie(a.view(bits), b.view(bits)).view(a.dtype), pick(a, b))

    return _finished(decoder, extreme, kind, 2)


_CLASSES: dict[str, Function] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda x: x == x,
    "notanumber": np.isnan,
    "normal": lambda x: np.isfinite(x) & (rounding.flushed(x) == x),
    "subnormal": lambda x: np.isfinite(x) & (rounding.flushed(x) != x),
}


@instruction("float", "testp")
def _test(decoder: OpcodeDecoder) -> Action:
    return decoder.compute(_CLASSES[decoder.need(*_CLASSES)], PRED, decoder.type(("f32", "f64")))
