"""gemm_with_bias and gemm_with_activation."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kernelsteps as ks
from kernelsteps.measure.checker import expect
from kernelsteps.runtime.call import watching
from tests.support import (
    assert_equal,
    assert_refused,
    exact,
    normal,
    require,
    small_integers,
    storages,
)

sizes = st.integers(0, 70) | st.sampled_from([1, 16])
ACTIVATIONS = {
    "relu": torch.relu,
    "gelu": torch.nn.functional.gelu,
    "swish": torch.nn.functional.silu,
}


def operands(m, n, k, dtype="float16", batch=()):
    """With K contiguous in both, which every rung reads."""
    return small_integers((*batch, m, k), dtype), small_integers((n, k), dtype, 1).T


@pytest.mark.thorough
@settings(max_examples=20)
@given(st.data(), st.sampled_from([(), (3,), (2, 2)]), sizes, sizes, sizes, storages, storages)
def test_a_bias_broadcasts_to_any_result(data, batch, m, n, k, store_bias, store_c):
    (a, b), shape = operands(m, n, k, batch=batch), (*batch, m, n)
    axes = data.draw(st.integers(2, len(shape)))
    own = [data.draw(st.sampled_from([length, 1])) for length in shape[-axes:]]
    bias, c = small_integers(own, "float16", 2), small_integers(shape, "float16", 3)
    result = ks.gemm_with_bias(a, b, store_bias(bias), store_c(c), alpha=2, beta=-1)
    assert_equal(result, 2 * exact(a, b) - c + bias)


@pytest.mark.parametrize("layout", [ks.Layout.ROW_MAJOR, ks.Layout.COLUMN_MAJOR])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_the_axis_decides_for_a_square_result(layout, batch):
    (a, b), bias = operands(72, 72, 16, batch=batch), np.arange(72, dtype=np.float16)
    assert_equal(ks.gemm_with_bias(a, b, bias, layout_c=layout), exact(a, b) + bias)
    by_rows = ks.gemm_with_bias(a, b, bias, bias_axis=0, layout_c=layout)
    assert_equal(by_rows, exact(a, b) + bias[:, None])


def test_a_bias_of_no_axes():
    a, b = operands(5, 8, 16)
    assert_equal(ks.gemm_with_bias(a, b, np.array(7, np.float16)), exact(a, b) + 7)


def test_the_whole_epilogue_is_one_launch_and_rounds_once():
    require("gemm_mma", "float16")
    a, b = np.zeros((8, 16), np.float16), np.ones((8, 16), np.float16).T
    a[:, :2] = 2048, 1  # whose sum float16 cannot hold
    c, bias = np.ones((8, 8), np.float16), np.float32([-2048.5, -3000] * 4)
    with watching() as launches:
        ks.gemm_with_bias(a, b, bias, c, beta=2, activation="relu")
    assert_equal(c, [[2.5, 0] * 4] * 8)
    assert len(launches) == 1


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("dtype", "bias_type", "kernel", "shape"),
    [
        ("float32", "float32", None, (19, 20, 24)),
        ("float64", "float16", None, (19, 20, 24)),
        ("int8", "int32", None, (19, 20, 32)),
        ("fp8_e4m3", "bfloat16", None, (19, 24, 32)),
        ("float32", "float32", "gemm_naive", (19, 20, 24)),
        ("float16", "float16", "gemm_swizzled", (19, 24, 24)),
        ("float16", "float16", None, (1, 20, 512)),
        ("float16", "float16", None, (8, 8, 8192)),
    ],
    ids=str,
)
def test_on_other_types_and_kernels(dtype, bias_type, kernel, shape):
    if kernel:
        require(kernel, dtype)
    (a, b), bias = operands(*shape, dtype), small_integers(shape[1], bias_type, 2)
    result = ks.gemm_with_bias(a, b, bias, activation="relu", kernel=kernel)
    assert_equal(result, np.maximum(exact(a, b) + bias.astype(np.float64), 0))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("activation", "dtype"),
    [*((name, "float16") for name in ACTIVATIONS), ("gelu", "float32"), ("swish", "float32")],
)
def test_an_activation_takes_the_whole_sum(activation, dtype):
    a, b, c = (torch.tensor(normal(s, dtype, s[0])) for s in [(19, 24), (40, 24), (19, 40)])
    expected = expect(a, b.T, torch.float32, c, 0.5, 2).through(ACTIVATIONS[activation], c.dtype)
    ks.gemm_with_activation(a, b.T, c, activation=activation, alpha=0.5, beta=2)
    verdict = expected.judge(c)
    assert verdict.passed, verdict.detail


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_activation_of_extreme_sums(activation):
    a, b = np.zeros((6, 8), np.float16), np.ones((8, 8), np.float16).T
    a[:, 0] = 60000, -60000, 200, -200, 0, np.nan
    result = ks.gemm_with_activation(a, b, activation=activation)
    assert_equal(result[:, 0], [60000, 0, 200, 0, 0, np.nan])


def test_an_activation_and_a_bias_without_a_product():
    nans, bias = np.full((8, 16), np.nan, np.float16), np.float32([-1, 2] * 4)
    for a, alpha in ((nans, 0), (nans[:, :0], 1)):
        result = ks.gemm_with_bias(a, a.T, bias, alpha=alpha, activation="relu")
        assert_equal(result, [[0, 2] * 4] * 8)


def ones(*shape, dtype="float16"):
    return np.ones(shape, dtype)


SHARED = ones(3, 5)
INT8 = {"A": ones(3, 4, dtype="i1"), "B": ones(4, 5, dtype="i1"), "C": ones(3, 5, dtype="i4")}
CASES = [
    ({"bias": ones(3)}, ValueError, "5 elements with bias_axis=1, or 3 with bias_axis=0"),
    ({"bias": ones(1)}, ValueError, "bias is (1,) and the product is (3, 5)"),
    ({"bias_axis": 0}, ValueError, "bias is (5,) and the product is (3, 5)"),
    ({"bias_axis": 2}, ValueError, "bias_axis is 2, but must be from 0 to 1"),
    ({"bias": ones(2, 5)}, ValueError, "bias is (2, 5), which does not broadcast to (3, 5)"),
    ({"bias": ones(1, 3, 5)}, ValueError, "bias is (1, 3, 5), which does not broadcast"),
    ({"bias": None}, TypeError, "bias is of type NoneType"),
    ({"bias": ones(5, dtype="i4")}, TypeError, "bias is int32, but for float16 inputs"),
    (INT8, TypeError, "bias is float16, but for int8 inputs"),
    ({"bias": torch.ones(5)}, TypeError, "bias is a torch array"),
    ({"bias": SHARED[0], "C": SHARED}, ValueError, "C overlaps bias"),
    ({"activation": "tanh"}, ValueError, "'tanh', but must be one of none, relu, gelu, swish"),
    ({"activation": ["relu"]}, ValueError, "activation is ['relu']"),
    ({**INT8, "activation": "gelu"}, TypeError, "int8 inputs give integers"),
]


@pytest.mark.parametrize(("changes", "error", "text"), CASES, ids=[case[2] for case in CASES])
def test_refused(changes, error, text):
    arguments = {"A": ones(3, 4), "B": ones(4, 5), "bias": ones(5), "C": ones(3, 5)} | changes
    assert_refused(ks.gemm_with_bias, arguments, error, text)
