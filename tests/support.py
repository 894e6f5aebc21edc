"""Cards, inputs and comparisons that several test files share."""

import numpy as np
import pytest
from hypothesis import strategies as st

from kernelsteps.ops.gemm.ladder import LADDER, RACED_TYPES, named, usual_result
from kernelsteps.ops.gemm.product import Product
from kernelsteps.runtime import backends, dtypes, nvrtc
from kernelsteps.runtime.cards import Card
from kernelsteps.runtime.errors import SetupError
from kernelsteps.runtime.views import View

V100 = Card("V100", 70, 80, 96 * 1024, 6 << 20)
T4 = Card("T4", 75, 40, 64 * 1024, 4 << 20)
A100 = Card("A100", 80, 108, 163 * 1024, 40 << 20)
H100 = Card("H100", 90, 132, 227 * 1024, 50 << 20)
RTX5090 = Card("RTX 5090", 120, 170, 99 * 1024, 96 << 20)

TYPES = ["float32", "float16", "bfloat16", "int8"]
RUNGS_AND_TYPES = [(r.name, t.name) for r in LADDER for t in r.types if t in RACED_TYPES]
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


def compiler_of(major):
    """This CUDA release's NVRTC, or else skip: 13's is not installed beside a CuPy for CUDA 12."""
    try:
        return nvrtc.find((major,))
    except SetupError as error:
        pytest.skip(str(error))


def numpy_type(name):
    return dtypes.parse("test", name).numpy


def sum_type(name):
    return np.int32 if name == "int8" else np.float32


def small_integers(shape, dtype, seed=0):
    """Values whose products and sums are exact in every type, so that results can be equal."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(numpy_type(dtype))


def normal(shape, dtype, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(numpy_type(dtype))


def _within(x, margin, index):
    whole = np.full([2 * length + margin for length in x.shape], 99, x.dtype)
    part = whole[tuple(map(index, x.shape))]
    part[...] = x
    return part


# Each gives a copy of an array with other strides.
STORAGES = {
    "rows": lambda x: x.copy(),
    "columns": lambda x: np.asfortranarray(x.copy()),
    "margins": lambda x: _within(x, 1, lambda length: slice(1, length + 1)),
    "every other": lambda x: _within(x, 0, lambda length: slice(0, None, 2)),
    "reversed": lambda x: np.flip(np.flip(x).copy()),
}
storages = st.sampled_from(list(STORAGES)).map(STORAGES.get)


def imagined_product(m, n, k, dtype=dtypes.FLOAT16):
    """Of row-major matrices that have no memory, for asking what dispatch would do."""
    a, b = View.contiguous(0, (m, k), dtype), View.contiguous(0, (k, n), dtype)
    return Product(a, b.transposed(), View.contiguous(0, (m, n), usual_result(dtype)))


def kernel_names(launches):
    return [launch.kernel.name for launch in launches]


def exact(a, b):
    return np.asarray(a, np.float64) @ np.asarray(b, np.float64)


def assert_refused(function, arguments, error, text):
    """With a message in the function's name, and with every NumPy array as it was."""
    values = [v for one in arguments.values() for v in (one if isinstance(one, list) else [one])]
    arrays = [(one, one.tobytes()) for one in values if isinstance(one, np.ndarray)]
    with pytest.raises(error) as caught:
        function(**arguments)
    assert str(caught.value).startswith(f"{function.__qualname__.partition('.')[0]}: ")
    assert text in str(caught.value)
    assert all(array.tobytes() == before for array, before in arrays)


def assert_equal(result, expected):
    """Equal to `expected` once that is rounded to the result's type."""
    expected = np.asarray(expected)
    assert result.shape == expected.shape
    rounded = expected.astype(result.dtype).astype(np.float64)
    np.testing.assert_array_equal(result.astype(np.float64), rounded)
