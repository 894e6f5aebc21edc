"""ks.conv2d, against torch's in float64."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kernelsteps as ks
from kernelsteps.runtime.call import watching
from tests.support import (
    assert_equal,
    assert_refused,
    card,
    kernel_names,
    normal,
    small_integers,
    storages,
)


def reference(*arrays, **options):
    tensors = (torch.tensor(np.array(x, np.float64)) for x in arrays)
    return torch.nn.functional.conv2d(*tensors, **options).numpy()


def channels_last(x):
    return x.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@given(st.data(), pairs(1, 3), pairs(1, 3), pairs(0, 2), pairs(1, 2), st.integers(1, 3))
def test_any_convolution_with_any_strides(data, taps, stride, padding, dilation, groups):
    channels, filters = data.draw(pairs(1, 9))
    least = (
        max(d * (t - 1) + 1 - 2 * p, 1) for t, p, d in zip(taps, padding, dilation, strict=True)
    )
    image = [data.draw(st.integers(length, length + 6)) for length in least]
    x = small_integers((data.draw(st.integers(1, 2)), groups * channels, *image), "float16")
    w = small_integers((groups * filters, channels, *taps), "float16", 1)
    arrays = [x, w, small_integers(len(w), "float16", 2)][: data.draw(st.integers(2, 3))]
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    expected = reference(*arrays, **options)

    def stored(array):
        last = [st.just(channels_last)] if array.ndim == 4 else []
        return data.draw(st.one_of(storages, *last))(array)

    output = stored(np.full(expected.shape, np.nan, np.float16))
    assert ks.conv2d(*map(stored, arrays), output=output, **options) is output
    assert_equal(output, expected)


def test_more_than_one_tile_in_every_direction():
    x, w = small_integers((2, 24, 9, 8), "float16"), small_integers((70, 24, 3, 3), "float16", 1)
    result = ks.conv2d(x, w, padding=1)
    assert result.flags.c_contiguous
    assert_equal(result, reference(x, w, padding=1))


def test_channels_last_is_read_in_place_and_multiplied_on_tensor_cores():
    x, w = (channels_last(small_integers((2, 8, n, n), "float16")) for n in (5, 3))
    with watching() as launches:
        assert_equal(ks.conv2d(x, w), reference(x, w))
    assert kernel_names(launches) == ["conv2d"]
    assert ("mma." in launches[0].kernel.ptx) == (card().sm >= 75)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("dtype", "bias_type", "result_type"),
    [
        ("float16", "float64", "float16"),
        ("float32", "float16", "float32"),
        ("int8", "int8", "int32"),
        ("fp8_e5m2", "float16", "bfloat16"),
    ],
)
def test_types(dtype, bias_type, result_type):
    x, w = small_integers((1, 4, 4, 5), dtype), small_integers((6, 2, 2, 2), dtype, 1)
    bias = small_integers(6, bias_type, 2)
    result = ks.conv2d(x, w, bias, groups=2)
    assert result.dtype == result_type
    assert_equal(result, reference(x, w, bias, groups=2))


def test_sums_and_a_float32_bias_are_rounded_once():
    x, w = normal((1, 16, 5, 5), "float16"), normal((4, 16, 3, 3), "float16", 1)
    bias = normal(4, "float32", 2)
    result = ks.conv2d(*map(torch.tensor, (x, w, bias)))
    np.testing.assert_allclose(result.numpy(), reference(x, w, bias), rtol=2**-11, atol=1e-4)


def test_padding_is_zeros_whatever_lies_beside_the_image():
    whole = np.full((1, 8, 5, 5), np.nan, np.float16)
    whole[..., 1:4, 1:4] = 1
    x, w = channels_last(whole)[..., 1:4, 1:4], np.ones((1, 8, 3, 3), np.float16)
    assert_equal(ks.conv2d(x, w, padding=1), reference(x, w, padding=1))


def ones(*shape, dtype="float16"):
    return np.ones(shape, dtype)


def test_empty():
    assert ks.conv2d(ones(0, 2, 4, 4), ones(3, 2, 3, 3)).shape == (0, 3, 2, 2)
    assert ks.conv2d(ones(1, 2, 4, 4), ones(0, 2, 3, 3)).shape == (1, 0, 2, 2)
    only_padding = ks.conv2d(ones(1, 2, 0, 4), ones(3, 2, 1, 1), ones(3), padding=1)
    assert_equal(only_padding, np.ones((1, 3, 2, 6)))


X = ones(1, 4, 5, 5)
CASES = [
    ({"groups": 3}, ValueError, "groups is 3, but must divide the 4 channels and the 6 filters"),
    ({"groups": 4}, ValueError, "groups is 4, but must divide"),
    ({"groups": 2}, ValueError, "with groups=2 weight needs 2 channels"),
    ({"groups": 0}, ValueError, "groups is 0, but must be from 1"),
    ({"input": X[0]}, ValueError, "each must have four axes"),
    ({"weight": ones(6, 4, 0, 3)}, ValueError, "a filter may not be empty"),
    ({"weight": ones(6, 4, 3, 3, dtype="f4")}, TypeError, "input is float16 and weight is float32"),
    ({"dilation": 3}, ValueError, "reaches over 7 pixels, and with its padding the image has 5"),
    ({"stride": 0}, ValueError, "stride is 0, but must be from 1"),
    ({"stride": (1, 1, 1)}, ValueError, "stride is (1, 1, 1), but must be one number, or two"),
    ({"padding": -1}, ValueError, "padding is -1, but must be from 0"),
    ({"padding": "same"}, TypeError, "padding is 'same', but must be a whole number"),
    ({"padding": 2**15}, ValueError, "too large"),
    ({"bias": ones(4)}, ValueError, "bias is (4,), but must be (6,)"),
    ({"bias": ones(6, dtype="i4")}, TypeError, "bias is int32, but for float16 inputs"),
    ({"stride": 2}, ValueError, "output is (1, 6, 3, 3), but the result is (1, 6, 2, 2)"),
    ({"output": ones(1, 6, 3, 3, dtype="i4")}, TypeError, "output is int32, but for float16"),
    ({"output": X.ravel()[:54].reshape(1, 6, 3, 3)}, ValueError, "output overlaps input"),
    ({"kernel": "gemm_cluster"}, ValueError, "must be one of conv2d"),
    ({"device_id": 99}, ValueError, "device_id is 99"),
]


@pytest.mark.parametrize(("changes", "error", "text"), CASES, ids=[case[2] for case in CASES])
def test_refused(changes, error, text):
    arguments = {"input": X, "weight": ones(6, 4, 3, 3), "output": ones(1, 6, 3, 3)} | changes
    assert_refused(ks.conv2d, arguments, error, text)
