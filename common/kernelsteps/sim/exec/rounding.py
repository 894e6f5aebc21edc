"""Floating-point arithmetic with one rounding, in any format and any direction.

A mode is PTX's: rn (to nearest, ties to even), rna (ties away from zero), rz, rm (down) or rp (up).
"""

import math
from collections.abc import Callable
from fractions import Fraction

import ml_dtypes
import numpy as np

from kernelsteps.sim.arrays import Array
from kernelsteps.sim.ptx.types import Type

MODES = ("rn", "rz", "rm", "rp")
TO_INTEGER: dict[str, Callable[[Array], Array]] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": lambda x: np.trunc(x + np.copysign(0.5, x)),
}
_F32, _F64 = np.dtype(np.float32), np.dtype(np.float64)


def flushed(x: Array) -> Array:
    """With zeros in place of subnormal numbers."""
    tiny = np.abs(x) < ml_dtypes.finfo(x.dtype).smallest_normal
    return np.where(tiny, x * x.dtype.type(0), x) if tiny.any() else x


def rounded(x: Array, kind: Type, mode: str = "rn", saturate: bool = False) -> Array:
    """To a narrower type. With `saturate`, the largest finite number stands in for infinity."""
    direct = x.dtype == _F32 or kind.element.char in "ef"  # ml_dtypes would round a double twice
    if direct and mode == "rn" and not saturate and kind.name != "tf32":
        return x.astype(kind.element)
    info, x = ml_dtypes.finfo(kind.element), x.astype(_F64)
    fraction_bits = 10 if kind.name == "tf32" else info.nmant
    step = np.maximum(np.frexp(x)[1] - 1, info.minexp) - fraction_bits
    result = np.ldexp(TO_INTEGER[mode](np.ldexp(x, -step)), step)
    largest = (2 - 2**-10) * 2.0**127 if kind.name == "tf32" else float(info.max)
    inwards = {"rz": True, "rm": x > 0, "rp": x < 0}.get(mode, False) & np.isfinite(x)
    beyond = np.copysign(np.where(inwards | saturate, largest, np.inf), x)
    return np.where(np.abs(result) > largest, beyond, result).astype(kind.element)


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum, and exactly what it lacks (Knuth)."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _two_product(a: Array, b: Array) -> tuple[Array, Array]:
    """The same for a product, from its factors' halves (Dekker)."""
    high_a, high_b = ((big := x * (2.0**27 + 1)) - (big - x) for x in (a, b))
    low_a, low_b, product = a - high_a, b - high_b, a * b
    return product, high_a * high_b - product + high_a * low_b + low_a * high_b + low_a * low_b


def _odd_sum(a: Array, b: Array) -> Array:
    """An inexact sum gets an odd last bit, so that a second rounding cannot take it for a tie."""
    total, error = _two_sum(a, b)
    if not error.any():
        return total
    nudge = (np.abs(error) > 0) & (total.view(np.uint64) & np.uint64(1) == 0)
    return np.where(nudge, np.nextafter(total, np.copysign(np.inf, error)), total)


def fma_f32(a: Array, b: Array, c: Array) -> Array:
    """The most frequent instruction of all. The product is exact in float64."""
    product = a.astype(_F64) * b.astype(_F64)
    total = product + c
    result = total.astype(_F32)
    tail = total.view(np.int64) & 0x0FFFFFFF  # zero in every tie
    if np.count_nonzero(tail) < tail.size and ((tail == 0) & (total != result)).any():
        return _odd_sum(product, c.astype(_F64)).astype(_F32)
    return result


def _exact_fma(a: float, b: float, c: float) -> tuple[float, int]:
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        nearest = float(exact) if exact else a * b + c
    except OverflowError:
        nearest = math.inf if exact > 0 else -math.inf
    return nearest, (exact > nearest) - (exact < nearest)


def fma_f64(a: Array, b: Array, c: Array) -> tuple[Array, Array]:
    """The nearest result, and a number with the sign of what it lacks (Boldo and Melquiond)."""
    product, product_error = _two_product(a, b)
    total, total_error = _two_sum(c, product)
    rest = _odd_sum(total_error, product_error)
    result = np.where(np.abs(rest) > 0, total + rest, total)
    error = (total - result) + rest
    # Near the ends of the range those steps overflow or underflow. Fractions do not.
    unsafe = ~np.isfinite(rest) | ((np.abs(product) < 1e-250) & (a != 0) & (b != 0))
    if unsafe.any():
        a, b, c, unsafe = np.broadcast_arrays(a, b, c, unsafe)
        factors = np.isfinite(a) & np.isfinite(b)
        result = np.where(factors & np.isinf(c), c, result)
        for index in zip(*np.nonzero(unsafe & factors & np.isfinite(c)), strict=True):
            result[index], error[index] = _exact_fma(*(float(x[index]) for x in (a, b, c)))
    return result, error


def directed(nearest: Array, error: Array, mode: str) -> Array:
    """A float64 result in this mode, from the nearest one and the sign of what that lacks."""
    if mode == "rn":
        return nearest
    up = (error > 0) & (nearest < 0 if mode == "rz" else mode == "rp")
    down = (error < 0) & (nearest > 0 if mode == "rz" else mode == "rm")
    return np.where(up | down, np.nextafter(nearest, np.where(up, np.inf, -np.inf)), nearest)


def fma(a: Array, b: Array, c: Array, kind: Type, mode: str) -> Array:
    """a * b + c."""
    if mode == "rm":  # the mirror image of rp, which also gives x - x its negative zero
        return -fma(-a, b, -c, kind, "rp")
    if kind.element == _F64:
        return directed(*fma_f64(a, b, c), mode)
    return rounded(_odd_sum(a.astype(_F64) * b.astype(_F64), c.astype(_F64)), kind, mode)
