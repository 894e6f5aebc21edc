"""The int8 format, the product with outliers, ks.int8_matmul and ks.spmm_coo."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kernelsteps as ks
from kernelsteps.ops.gemm import dispatch as gemm_dispatch
from kernelsteps.ops.gemm import ladder as gemm_ladder
from kernelsteps.ops.gemm import launch as gemm_launch
from kernelsteps.ops.gemm import tilings as gemm_tilings
from kernelsteps.ops.gemm.other_kernels import ANY_SHAPE
from kernelsteps.ops.gemm.plans import Schedule
from kernelsteps.ops.gemm.product import Outliers, Product
from kernelsteps.ops.linear.llm_int8 import finishes_in_epilogue
from kernelsteps.runtime.call import watching
from kernelsteps.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8
from kernelsteps.runtime.views import View
from tests.ops.linear.test_linear import require
from tests.ops.test_compilation import CARDS, assert_in_registers, build
from tests.support import H100, T4, V100, assert_equal, exact, kernel_names, normal, torch_device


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


def whole_layer(m, n, k, outliers, dtype="float16"):
    """x, weights, a bias and the result, for a threshold of 128. Every token has its own scale."""
    draw = np.random.default_rng(outliers)
    channels = draw.permutation(np.arange(1, k))[:outliers]
    x, w = draw.integers(-127, 128, (m, k)) / 1, draw.integers(-127, 128, (n, k)) / 1
    x[:, 0] = w[:, 0] = 127
    x *= 2.0 ** draw.integers(-3, 1, (m, 1))
    w *= 2.0 ** draw.integers(-12, -8, (n, 1))
    x[draw.integers(0, m, outliers), channels] = draw.choice([-1000, 128, 516], outliers)
    x, bias = x.astype(normal(1, dtype).dtype), normal(n, dtype)
    return x, ks.quantize(w.astype("f4"), "int8"), bias, exact(x, w.T) + bias.astype("f8")


def assert_rounded_once(y, expected):
    half_a_step = 2.0**-11 if y.dtype == np.float16 else 2.0**-8
    bound = half_a_step * abs(expected) + 1e-5 * expected.std(1, keepdims=True)
    assert (abs(y.astype("f8") - expected) <= bound).all()


def test_the_epilogue_writes_the_result():
    require(gemm_ladder.named("test", "gemm_int8"), "int8")
    x, q, bias, expected = whole_layer(11, 24, 96, 17)
    with watching() as launches:
        assert_rounded_once(ks.linear(x, q, bias, outlier_threshold=128), expected)
    assert kernel_names(launches)[:-1] == ["find_outliers", "quantize_rows", "gather_outliers"]


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("outliers", [0, 1, 16, 256, 257, 303])
def test_any_number_of_outliers(outliers, dtype):
    x, q, bias, expected = whole_layer(19, 75, 304, outliers, dtype)
    assert_rounded_once(y := ks.linear(x, q, bias, outlier_threshold=128), expected)
    assert_equal(ks.linear(x, q, bias, outlier_threshold=128), y)


@pytest.mark.thorough
def test_a_thread_lists_several_words_of_the_mask(monkeypatch):
    monkeypatch.setattr("kernelsteps.ops.linear.llm_int8._MOST_PARTS", 1000)
    x, q, bias, expected = whole_layer(2, 8, 8450, 270)
    assert_rounded_once(ks.linear(x, q, bias, outlier_threshold=128), expected)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "rung",
    [
        *(
            gemm_ladder.named("test", name)
            for name in ("gemm_int8", "gemm_cp_async", "gemm_cluster")
        ),
        dataclasses.replace(ANY_SHAPE, schedule=Schedule(256, 128)),
        dataclasses.replace(ANY_SHAPE, schedule=Schedule(64, 80, cluster_m=2, cluster_n=2)),
    ],
    ids=lambda rung: str(rung.schedule or rung.name),
)
def test_the_epilogue_on_each_cards_rung_and_in_pieces(rung, monkeypatch):
    require(rung, "int8")
    rung = dataclasses.replace(rung, tilings=rung.tilings[:1])
    monkeypatch.setattr(gemm_dispatch, "scaling_rung", lambda *_: rung)
    monkeypatch.setattr(gemm_launch, "MAX_GRID", (None, 1, 1))
    x, q, bias, expected = whole_layer(141, 264, 288, 259)
    assert_rounded_once(ks.linear(x, q, bias, outlier_threshold=128), expected)


@pytest.mark.thorough
@pytest.mark.parametrize("card", CARDS[1:], ids=lambda card: card.architecture)
def test_the_epilogue_does_not_spill(card):
    rung, more = gemm_ladder.choose("test", INT8, card), Outliers(*[None] * 5).options
    for tiling in gemm_tilings.HOPPER[::2] if card is H100 else [None]:
        assert_in_registers(build(rung, INT8, card, output=FLOAT16, tiling=tiling, more=more))


@pytest.mark.parametrize(
    ("shape", "dtype", "card", "expected"),
    [
        ((256, 4096, 14336), FLOAT16, H100, True),
        ((2048, 14336, 4096), BFLOAT16, H100, True),
        ((256, 4096, 4096), FLOAT16, T4, True),
        ((256, 4096, 4096), BFLOAT16, T4, False),
        ((256, 4096, 4096), FLOAT16, V100, False),
        ((256, 4096, 4096), FLOAT32, H100, False),
        ((1, 4096, 4096), FLOAT16, H100, False),
        ((16, 4096, 14336), FLOAT16, H100, True),
        ((16, 512, 16384), FLOAT16, H100, False),
        ((16, 512, 16384), FLOAT16, T4, False),
        ((16, 64, 131008), FLOAT16, H100, False),
    ],
)
def test_where_the_epilogue_is_used(shape, dtype, card, expected):
    m, n, k = shape
    operands = [View.contiguous(256, (rows, k), INT8) for rows in (m, n)]
    product = Product(*operands, View.contiguous(256, (m, n), dtype))
    assert finishes_in_epilogue(product, card) == expected


@pytest.mark.thorough
@pytest.mark.parametrize("threshold", [0, 6])
def test_a_nan_spoils_only_its_own_token(threshold):
    x, q = normal((3, 64), "float16"), ks.quantize(normal((5, 64), "float16", 1), "int8")
    x[1, 7], x[2] = np.nan, 0
    y = ks.linear(x, q, outlier_threshold=threshold)
    assert np.isnan(y).sum(1).tolist() == [0, 5, 0] and not y[2].any()


@pytest.mark.gpu
def test_a_graph_follows_the_outliers():
    x, q = torch.zeros(300, 1024, device="cuda").half(), torch.randn(520, 1024, device="cuda")
    q = ks.quantize(q, "int8")
    ks.linear(x, q, outlier_threshold=6)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = ks.linear(x, q, outlier_threshold=6)
    for outliers in (300, 0, 5, 40):
        x.uniform_(-5, 5)[7, torch.randperm(1024)[:outliers]] = 30
        graph.replay()
        with watching():
            assert torch.equal(y, ks.linear(x, q, outlier_threshold=6))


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
