import numpy as np
import pytest
import torch

import kernelsteps as ks
from kernelsteps.runtime import dtypes
from tests.support import assert_equal, numpy_type, small_integers, torch_device

every_type = pytest.mark.parametrize("dtype", [dtype.name for dtype in dtypes.ALL])


@every_type
def test_fill(dtype):
    x = np.zeros(1000, numpy_type(dtype))
    assert ks.fill(x, -7) is x
    assert_equal(x, np.full(1000, -7))


@pytest.mark.parametrize("part", [np.s_[::2, 1], np.s_[::-1, :, 1:3], np.s_[1:2], np.s_[:0]])
def test_fill_leaves_the_rest_of_a_view_alone(part):
    x = np.zeros((5, 4, 70), np.float32)
    expected = x.copy()
    expected[part] = 2.5
    ks.fill(x[part], 2.5)
    assert_equal(x, expected)


@every_type
def test_arange(dtype):
    result = ks.arange(100, dtype=dtype)
    assert result.dtype == numpy_type(dtype)
    assert_equal(result, np.arange(100))


def test_arange_defaults_and_like():
    assert ks.arange(0).shape == (0,)
    assert ks.arange(257).dtype == np.int32
    for device in ("cpu", torch_device()):
        result = ks.arange(257, like=torch.empty(3, device=device))
        assert torch.equal(result, torch.arange(257, dtype=torch.int32, device=device))


@every_type
@pytest.mark.parametrize(
    "shapes", [((777,), (777,)), ((3, 1, 5), (4, 1)), ((), ()), ((0, 3), (3,))]
)
def test_mul(dtype, shapes):
    a, b = (np.asarray(small_integers(s, dtype, seed)) for seed, s in enumerate(shapes))
    assert_equal(ks.mul(a, b), a.astype("f8") * b.astype("f8"))


def test_mul_of_views_and_of_torch_bfloat16():
    a = small_integers((70, 70), "float32")
    assert_equal(ks.mul(a.T, a[::-1]), a.T * a[::-1])
    x = torch.tensor([0, 1, 2], dtype=torch.bfloat16, device=torch_device())
    assert ks.mul(x, x).tolist() == [0, 1, 4]


@pytest.mark.gpu
def test_more_elements_than_32_bits_count():
    x = torch.zeros(2**32 + 64, dtype=torch.int8, device="cuda")
    assert ks.fill(x, 3)[-1] == 3


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: ks.fill(np.zeros(3, "i1"), 300), ValueError, "from -128 to 127"),
        (lambda: ks.fill(np.zeros(3, "i4"), 0.5), ValueError, "whole numbers"),
        (lambda: ks.fill(np.zeros(3, "i4"), float("nan")), ValueError, "whole numbers"),
        (lambda: ks.fill(np.zeros(3), "1"), TypeError, "must be a real number"),
        (lambda: ks.fill(np.zeros(3, bool), 1), TypeError, "x is bool"),
        (lambda: ks.fill(np.broadcast_to(np.zeros(1), 3), 1), ValueError, "read-only"),
        (lambda: ks.arange(-1), ValueError, "must not be negative"),
        (lambda: ks.arange(2.5), TypeError, "must be an integer"),
        (lambda: ks.arange(200, dtype="int8"), ValueError, "the last value is 199"),
        (lambda: ks.mul(np.ones(3), np.ones(4)), ValueError, r"a is \(3,\) and b is \(4,\)"),
        (lambda: ks.mul(np.ones(3), np.ones(3, "f4")), TypeError, "float64 and b is float32"),
        (lambda: ks.mul(np.ones(3), 2), TypeError, "b is a scalar"),
    ],
)
def test_refused(call, error, text):
    with pytest.raises(error, match=text):
        call()
