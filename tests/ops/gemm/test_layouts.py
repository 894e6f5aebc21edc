"""ks.to_layout, and the layouts of the GEMM functions: they never change a value."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kernelsteps as ks
from kernelsteps import Layout
from kernelsteps.runtime.call import watching
from tests.support import (
    assert_equal,
    assert_refused,
    exact,
    kernel_names,
    require,
    small_integers,
    storages,
)

sizes = st.integers(0, 40) | st.sampled_from([16, 32])
layouts = st.sampled_from(Layout)
batches = st.sampled_from([(), (2,), (2, 1)])


def plain(x):
    return ks.to_layout(x, Layout.ROW_MAJOR) if isinstance(x, ks.BlockedMatrix) else x


def assert_stored(x, layout):
    if layout in (Layout.ZN, Layout.NZ):
        assert x.layout is layout
    else:
        assert (x.swapaxes(-1, -2) if layout is Layout.COLUMN_MAJOR else x).flags.c_contiguous


@pytest.mark.parametrize("layout", [Layout.ZN, Layout.NZ])
def test_the_order_of_a_blocked_matrix(layout):
    a = np.arange(1, 20 * 35 + 1, dtype=np.float16).reshape(20, 35)
    expected, (row, col) = np.zeros(2 * 3 * 256, a.dtype), np.indices(a.shape)
    if layout is Layout.ZN:  # blocks row by row, each column-major
        expected[(row // 16 * 3 + col // 16) * 256 + col % 16 * 16 + row % 16] = a
    else:
        expected[(col // 16 * 2 + row // 16) * 256 + row % 16 * 16 + col % 16] = a
    blocked = ks.to_layout(a, layout)
    assert (blocked.shape, blocked.dtype) == (a.shape, a.dtype)
    assert blocked.data.tobytes() == expected.tobytes()


@given(batches, sizes, sizes, storages, layouts, layouts)
def test_any_layout_converts_to_any_other(batch, rows, cols, store, first, second):
    a = small_integers((*batch, rows, cols), "float16")
    converted = ks.to_layout(ks.to_layout(store(a), first), second)
    assert_stored(converted, second)
    assert_equal(plain(converted), a)


def test_a_conversion_is_a_copy_of_the_same_kind_and_may_change_the_type():
    a = torch.tensor(small_integers((5, 19), "float32"))
    assert ks.to_layout(a, "row_major").data_ptr() != a.data_ptr()
    blocked = ks.to_layout(a, "NZ", dtype=torch.float16)
    assert blocked.data.dtype == torch.float16
    assert torch.equal(ks.to_layout(blocked, Layout.COLUMN_MAJOR), a.half())


@pytest.mark.thorough
@given(st.data(), batches, sizes, sizes, sizes, st.booleans(), st.booleans())
def test_no_layout_changes_a_product(data, batch, m, n, k, trans_a, trans_b):
    a, b = small_integers((*batch, m, k), "float16"), small_integers((k, n), "float16", 1)
    left, right = (
        ks.to_layout(x.swapaxes(-1, -2) if trans else x, data.draw(layouts))
        for x, trans in ((a, trans_a), (b, trans_b))
    )
    named = {f"layout_{x}": data.draw(st.none() | layouts) for x in "abc"}
    result = ks.matmul(left, right, trans_a=trans_a, trans_b=trans_b, **named)
    assert_stored(result, named["layout_c"])
    assert_equal(plain(result), exact(a, b))


@pytest.mark.parametrize("layout", Layout)
def test_a_result_that_is_passed_in_keeps_its_storage(layout):
    a, b, c = (small_integers(shape, "float16") for shape in [(19, 8), (8, 24), (19, 24)])
    stored, expected = ks.to_layout(c, layout), exact(a, b) + 2 * c
    assert ks.gemm(a, b, stored, beta=2, layout_c=layout) is stored
    assert_equal(plain(stored), expected)
    if isinstance(stored, ks.BlockedMatrix):  # whose padding must stay zero
        assert_equal(stored.data, ks.to_layout(expected.astype(c.dtype), layout).data)


def test_an_input_is_converted_only_if_it_is_stored_otherwise():
    a = np.ones((16, 16), np.float16)
    for left, right, copies in ((a, a.T, 0), (a.T, a.T, 1), (a.T, a, 2)):
        with watching(skip=True) as launches:
            ks.matmul(left, right, layout_a=Layout.ROW_MAJOR, layout_b=Layout.COLUMN_MAJOR)
        assert kernel_names(launches).count("copy_matrix") == copies


@pytest.mark.parametrize("layout", [Layout.COLUMN_MAJOR, Layout.ZN])
def test_every_function_takes_what_to_layout_gives(layout):
    a, b = small_integers((19, 24), "float16"), small_integers((24, 8), "float16", 1)
    left, right, expected = ks.to_layout(a, layout), ks.to_layout(b, layout), exact(a, b)
    results = [
        ks.optimized_gemm(left, right, layout_c=layout),
        ks.splitk_gemm(left, right, layout_c=layout),
        ks.gemm_with_activation(left, right, layout_c=layout),
        ks.GemmOperation(19, 8, 24, layout_a=layout, layout_c=layout).run(left, right),
        *ks.grouped_gemm([(19, 8, 24)], [left], [right], layout_c=layout),
        *ks.grouped_gemm([(19, 8, 24)], [left], [right], [ks.to_layout(a[:, :8], layout)]),
    ]
    for result in results:
        assert_stored(result, layout)
        assert_equal(plain(result), expected)
    assert_equal(ks.gemv(left, b[:, 0], layout_a=layout), expected[:, 0])


@pytest.mark.parametrize("layout", [Layout.COLUMN_MAJOR, Layout.NZ])
def test_quantized_gemm_takes_layouts(layout):
    require("gemm_int8", "int8")
    a, b = small_integers((19, 24), "int8"), small_integers((24, 8), "int8", 1)
    left, right, scales = ks.to_layout(a, layout), ks.to_layout(b, layout), np.arange(8.0) / 4
    options = {"quant_type": "w4a4", "layout_a": Layout.ROW_MAJOR, "layout_b": layout}
    for weights in (right, ks.prepare_weights(right, "w4a4", device_id=0)):
        c = ks.quantized_gemm(left, weights, None, scales, layout_c=layout, device_id=0, **options)
        assert_stored(c, layout)
        assert_equal(plain(c), exact(a, b) * scales)
        assert ks.quantized_gemm(left, weights, C=c, **options) is c
        assert_equal(plain(c), exact(a, b))
    b[17, 3] = 8
    with pytest.raises(ValueError, match=r"B\[17, 3\] lies outside"):
        ks.quantized_gemm(left, ks.to_layout(b, layout), **options)


ONES = np.ones((4, 20), np.float16)
BLOCKS = ks.BlockedMatrix(np.ones((1, 2, 16, 16), np.float16), (4, 20), Layout.ZN)
CASES = [
    ({"layout": None}, ValueError, "layout is None, but must be one of ks.Layout's"),
    ({"layout": "zz"}, ValueError, "layout is 'zz'"),
    ({"A": ONES[0]}, ValueError, "A is (20,), but must have at least two axes"),
    ({"A": ONES.astype("i8")}, TypeError, "A is int64, but must be"),
    ({"A": dataclasses.replace(BLOCKS, shape=(4.0, 20))}, ValueError, "A's shape is (4.0, 20)"),
    ({"A": dataclasses.replace(BLOCKS, shape=None)}, ValueError, "A's shape is None"),
    ({"dtype": "int8"}, TypeError, "only floats convert"),
    ({"dtype": ks.DataType.FP8_E4M3}, TypeError, "only to float64, float32, float16 or bfloat16"),
    ({"kernel": "gemm_naive"}, ValueError, "kernel is 'gemm_naive'"),
    ({"device_id": -1}, ValueError, "device_id is -1"),
    ({"A": dataclasses.replace(BLOCKS, shape=(40, 20))}, ValueError, "does not hold (40, 20)"),
    ({"A": dataclasses.replace(BLOCKS, layout=Layout.NZ)}, ValueError, "does not hold (4, 20)"),
    ({"A": dataclasses.replace(BLOCKS, data=BLOCKS.data[..., ::-1])}, ValueError, "contiguous"),
]


@pytest.mark.parametrize(("changes", "error", "text"), CASES, ids=[case[2] for case in CASES])
def test_refused(changes, error, text):
    assert_refused(ks.to_layout, {"A": ONES, "layout": Layout.NZ} | changes, error, text)
