"""The int8 format, the product with outliers, ks.int8_matmul and ks.spmm_coo."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kernelsteps as ks
from tests.support import normal, torch_device


def integers(shape, seed=0):
    return np.random.default_rng(seed).integers(-128, 128, shape, np.int8)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("shape", [(2, 3, 77), (3, 1100), (4,), (0, 4), (3, 0)])
def test_rows(shape, dtype):
    q, x = ks.quantize(normal(shape, dtype), "int8"), normal(shape, dtype).astype(np.float64)
    largest = abs(x).max(-1, keepdims=True, initial=0)
    np.testing.assert_array_equal(q.scales, largest.ravel())
    assert (q.data.dtype, q.block_size) == (np.int8, shape[-1])
    assert (abs(q.data - x * 127 / largest) <= 0.50002).all()
    np.testing.assert_allclose(ks.dequantize(q), q.data * largest / 127, rtol=2e-7)


def test_halves_go_to_even_and_zeros_stay():
    x = np.float32([[127, 0.5, 1.5, -2.5], [0, 0, 0, 0], [1e-40, 0, 0, 0]])
    q = ks.quantize(x, "int8")
    assert q.data.tolist() == ks.dequantize(q).tolist() == [[127, 0, 2, -2], [0] * 4, [0] * 4]


def test_a_row_that_is_not_finite():
    x = np.ones((2, 3, 4), np.float32)
    x[1, 2, 1] = np.nan
    with pytest.raises(ValueError, match=r"x\[1, 2, :\] has a NaN"):
        ks.quantize(x, "int8")
    assert np.isnan(ks.dequantize(ks.quantize(x, "int8", check=False))).sum() == 4


def llm_int8(x, q, threshold):
    x, w = x.astype(np.float64), q.data * q.scales[:, None].astype(np.float64) / 127
    outliers = abs(x) >= (threshold or np.inf)
    largest, columns = abs(np.where(outliers, 0, x)).max(1, keepdims=True), outliers.any(0)
    factor = np.float32(127) * (1 / largest.astype(np.float32))
    rounded = np.round(x.astype(np.float32) * factor) * largest / 127
    return np.where(columns, x, rounded) @ w.T


@pytest.mark.thorough
@pytest.mark.parametrize("threshold", [0, 6.0, 2.5])
@pytest.mark.parametrize(
    ("dtype", "shape", "rounding"),
    [
        ("float16", (19, 130, 1100), 5e-4),
        ("float32", (2, 5, 77), 0),
        ("bfloat16", (1, 3, 64), 4e-3),
    ],
)
def test_the_product_with_outliers(dtype, shape, rounding, threshold):
    m, n, k = shape
    x, bias = normal((m, k), dtype), normal(n, dtype, 2)
    x[0, [0, 31, 32]], x[-1, -1] = (6, -40, 25), 60
    q = ks.quantize(normal((n, k), dtype, 1), "int8")
    y = ks.linear(x, q, bias, outlier_threshold=threshold)
    assert y.dtype == x.dtype
    expected = llm_int8(x, q, threshold) + bias.astype(np.float64)
    np.testing.assert_allclose(y.astype(np.float64), expected, rtol=rounding, atol=2e-4)


@pytest.mark.thorough
@pytest.mark.parametrize("threshold", [0, 6])
def test_a_nan_spoils_only_its_own_token(threshold):
    x, q = normal((3, 64), "float16"), ks.quantize(normal((5, 64), "float16", 1), "int8")
    x[1, 7], x[2] = np.nan, 0
    y = ks.linear(x, q, outlier_threshold=threshold)
    assert np.isnan(y).sum(1).tolist() == [0, 5, 0] and not y[2].any()


def test_bad_thresholds():
    x = normal((2, 64), "float16")
    q = ks.quantize(x, "int8")
    for threshold in (-1, np.nan):
        with pytest.raises(ValueError, match="must be 0 or more"):
            ks.linear(x, q, outlier_threshold=threshold)
    for w in (x, ks.quantize(x, "nf4")):
        with pytest.raises(TypeError, match="needs them in int8"):
            ks.linear(x, w, outlier_threshold=6)
    with pytest.raises(TypeError, match="leave `kernel` out"):
        ks.linear(x, q, outlier_threshold=6, kernel="w4a16_mma")


@pytest.mark.parametrize(("trans_a", "trans_b"), [(False, True), (True, False)])
def test_a_batch_of_integer_products(trans_a, trans_b):
    a, b = integers((2, 1, 9, 40)), integers((3, 40, 7), 1)
    exact, factors = a.astype(np.int64) @ b, np.linspace(1e-3, 1e-2, 9, dtype=np.float32)
    pair = a.mT.copy() if trans_a else a, b.mT.copy() if trans_b else b
    scaled = np.round(exact * factors[:, None].astype(np.float64))
    for scale, dtype, expected in (
        (None, None, exact),
        (factors, "int32", scaled),
        (None, "int8", exact.clip(-128, 127)),
        (factors, "int8", scaled.clip(-128, 127)),
    ):
        y = ks.int8_matmul(*pair, scale, trans_a=trans_a, trans_b=trans_b, dtype=dtype)
        assert y.dtype == (dtype or "int32")
        np.testing.assert_array_equal(y, expected)


def test_scaled_sums_saturate_in_int32_too():
    y = ks.int8_matmul(np.int8([[1], [-1], [1]]), np.int8([[1]]), np.float32([1e10, 1e10, 2.5]))
    assert y.ravel().tolist() == [2**31 - 1, -(2**31), 2]


def test_bad_integer_products():
    a = integers((4, 4))
    with pytest.raises(TypeError, match="B is float16, but must be int8"):
        ks.int8_matmul(a, a.astype(np.float16))
    with pytest.raises(TypeError, match="must be int32 or int8"):
        ks.int8_matmul(a, a, dtype="float16")
    with pytest.raises(ValueError, match=r"row_scale is \(3,\), but must be \(4,\)"):
        ks.int8_matmul(a, a, np.ones(3))
    with pytest.raises(ValueError, match="int8_matmul: A is"):
        ks.int8_matmul(a, a[:3])
    with pytest.raises(ValueError, match="can overflow"):
        ks.int8_matmul(long := np.zeros((1, 2**17), np.int8), long, trans_b=True)


@given(
    st.integers(0, 90), st.sampled_from([0, 5, 130]), st.booleans(), st.booleans(), st.booleans()
)
def test_sparse_times_dense(count, n, in_order, trans_b, eight_bits):
    rng = np.random.default_rng(count)
    rows, cols = rng.integers(0, [[6], [9]], (2, count), np.int32 if eight_bits else np.int64)
    rows, values = np.sort(rows) if in_order else rows, normal(count, "float16")
    b, scales = (
        (integers((9, n)), rng.random(n)) if eight_bits else (normal((9, n), "float16"), None)
    )
    a = np.zeros((7, 9))
    np.add.at(a, (rows, cols), values)
    stored = b.T.copy() if trans_b else b
    y = ks.spmm_coo(rows, cols, values, a.shape, stored, trans_b=trans_b, scales=scales)
    assert y.dtype == np.float16
    np.testing.assert_allclose(y, a @ b * (1 if scales is None else scales), rtol=6e-4, atol=1e-3)


@pytest.mark.parametrize("place", [(2, 0), (-1, 0), (0, 3), (0, -1), (2**40, 0)])
def test_an_entry_out_of_range(place):
    rows, cols = np.int64([(0, 1), place, (0, 2)]).T
    arguments = rows, cols, np.ones(3, np.float16), (2, 3), np.ones((3, 1), np.float16)
    with pytest.raises(ValueError, match=rf"entry 1 is at \({place[0]}, {place[1]}\), outside"):
        ks.spmm_coo(*arguments)
    assert ks.spmm_coo(*arguments, check=False).tolist() == [[2], [0]]


def test_bad_sparse_products():
    index, values, b = np.int32([0]), np.float16([1]), np.ones((3, 2), np.float16)
    for arguments, message in (
        ((index, np.int64([0]), values, (2, 3), b), "both be int32 or int64"),
        ((index, index, np.float16([1, 2]), (2, 3), b), "vectors of one length"),
        ((index, index, values, (2, 2), b), "must equal B's rows"),
        ((index, index, values, (3,), b), "must be matrices"),
        ((index, index, values, (2, 3), b.astype(np.float32)), "of that type, or int8"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            ks.spmm_coo(*arguments)


def test_both_stay_in_one_graph():
    a = torch.from_numpy(integers((9, 9))).to(torch_device())
    index, values = torch.arange(9, device=a.device), torch.ones(9, device=a.device).half()

    def both(a):
        b = ks.int8_matmul(a, a, values / 256, dtype="int8")
        return ks.spmm_coo(index, index, values, (12, 9), b, trans_b=True, dtype="float32")

    assert torch.equal(torch.compile(both, fullgraph=True, backend="aot_eager")(a), both(a))
