"""Cards, inputs and comparisons that several test files share."""

import numpy as np
import pytest

from kernelsteps.ops.gemm_ladder import LADDER, named
from kernelsteps.runtime import backends, dtypes
from kernelsteps.runtime.cards import Card

V100 = Card("V100", 70, 80, 96 * 1024, 6 << 20)
T4 = Card("T4", 75, 40, 64 * 1024, 4 << 20)
A100 = Card("A100", 80, 108, 163 * 1024, 40 << 20)
H100 = Card("H100", 90, 132, 227 * 1024, 50 << 20)
RTX5090 = Card("RTX 5090", 120, 170, 99 * 1024, 96 << 20)

TYPES = ["float32", "float16", "bfloat16", "int8"]
RUNGS_AND_TYPES = [(rung.name, dtype.name) for rung in LADDER for dtype in rung.types]
# bfloat16 shares every line with float16, so the tests of shapes and layouts leave it out.
RUNGS = [pair for pair in RUNGS_AND_TYPES if pair[1] != "bfloat16"]


def card():
    return backends.card()


def simulated():
    return backends.backend() == "sim"


def torch_device():
    return "cpu" if simulated() else "cuda"


def require(kernel, dtype):
    """Skip unless this card runs the rung, or with `kernel` None any rung, on this type."""
    candidates = [named("test", kernel)] if kernel else LADDER
    if all(rung.refuses(dtypes.parse("test", dtype), card()) for rung in candidates):
        pytest.skip(f"{card().name} does not run {kernel or 'any rung'} on {dtype}")


def numpy_type(name):
    return dtypes.parse("test", name).numpy


def sum_type(name):
    return np.int32 if name == "int8" else np.float32


def small_integers(shape, dtype, seed=0):
    """Values whose products and sums are exact in every type, so that results can be equal."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(numpy_type(dtype))


def exact(a, b):
    return np.asarray(a, np.float64) @ np.asarray(b, np.float64)


def assert_equal(result, expected):
    """Equal to `expected` once that is rounded to the result's type."""
    expected = np.asarray(expected)
    assert result.shape == expected.shape
    rounded = expected.astype(result.dtype).astype(np.float64)
    np.testing.assert_array_equal(result.astype(np.float64), rounded)
