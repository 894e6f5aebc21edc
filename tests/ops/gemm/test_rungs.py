"""Every rung gives the right answer, whatever the shape and the layout."""

import dataclasses

import numpy as np
import pytest

import kernelsteps as ks
from kernelsteps.ops.gemm import ladder as gemm_ladder
from kernelsteps.runtime.call import watching
from tests.support import (
    RUNGS,
    RUNGS_AND_TYPES,
    assert_equal,
    exact,
    numpy_type,
    require,
    simulated,
    small_integers,
    sum_type,
)

every_rung = pytest.mark.parametrize(("kernel", "dtype"), RUNGS)


@pytest.fixture(autouse=True)
def _only_what_the_card_runs(request):
    parameters = request.node.callspec.params
    require(parameters["kernel"], parameters["dtype"])


@pytest.mark.parametrize(("kernel", "dtype"), RUNGS_AND_TYPES)
def test_ragged_ones(kernel, dtype):
    a, b = np.ones((35, 19), numpy_type(dtype)), np.ones((19, 79), numpy_type(dtype))
    result = ks.matmul(a, b, kernel=kernel)
    assert result.dtype == (np.int32 if dtype == "int8" else a.dtype)
    assert_equal(result, np.full((35, 79), 19))


@pytest.mark.thorough
@every_rung
@pytest.mark.parametrize("layout", ["NN", "NT", "TN", "TT"])
def test_layouts(kernel, dtype, layout):
    large = (144, 272, 48) if simulated() and dtype == "float32" else (272, 304, 336)
    for m, n, k in (large, (131, 67, 45), (1, 48, 32), (48, 1, 32), (32, 48, 1)):
        a, b = small_integers((m, k), dtype), small_integers((k, n), dtype, 1)
        trans_a, trans_b = (letter == "T" for letter in layout)
        result = ks.matmul(
            a.T.copy() if trans_a else a,
            b.T.copy() if trans_b else b,
            trans_a=trans_a,
            trans_b=trans_b,
            kernel=kernel,
        )
        assert_equal(result, exact(a, b))


@pytest.mark.thorough
@every_rung
def test_alpha_and_beta(kernel, dtype):
    a, b = small_integers((150, 80), dtype), small_integers((80, 264), dtype, 1)
    for c_type in {"int32"} if dtype == "int8" else {dtype, "float32"}:
        c = small_integers((150, 264), c_type, 2)
        expected = 2 * exact(a, b) - 3 * c.astype(np.float64)
        assert ks.gemm(a, b, c, alpha=2.0, beta=-3.0, kernel=kernel) is c
        assert_equal(c, expected)


@pytest.mark.thorough
@pytest.mark.parametrize(("kernel", "dtype"), [pair for pair in RUNGS if pair[1] != "int8"])
@pytest.mark.parametrize("size", [17, 24])
def test_beta_zero_never_reads_c(kernel, dtype, size):
    ones, c = np.ones((size, size), dtype), np.full((size, size), np.nan, dtype)
    assert_equal(ks.gemm(ones, ones, c, kernel=kernel), np.full((size, size), size))


@pytest.mark.thorough
@pytest.mark.parametrize(("kernel", "dtype"), [p for p in RUNGS_AND_TYPES if p[1] != "int8"])
def test_sums_are_float32(kernel, dtype):
    a = np.zeros((1, 512), numpy_type(dtype))
    a[0, [0, 200, 400]] = 2048, 1, 1
    assert ks.matmul(a, np.ones((512, 8), a.dtype), dtype="float32", kernel=kernel)[0, 0] == 2050


@pytest.mark.parametrize(("kernel", "dtype"), [pair for pair in RUNGS if pair[1] == "float32"])
def test_float32_is_not_tf32_and_keeps_subnormals(kernel, dtype):
    a = np.float32([[2049, 1e-39], [1, -1e-39]])
    assert_equal(ks.matmul(a, np.eye(2, dtype=dtype), kernel=kernel), a)


@pytest.mark.parametrize(("kernel", "dtype"), [pair for pair in RUNGS if pair[1] == "int8"])
def test_int8_extremes(kernel, dtype):
    a, b = np.full((1, 64), -128, dtype), np.full((64, 8), -128, dtype)
    assert_equal(ks.matmul(a, b, kernel=kernel), np.full((1, 8), 1048576))
    assert_equal(
        ks.matmul(np.stack([a, a]), np.stack([b, b]), kernel=kernel), np.full((2, 1, 8), 1048576)
    )


@pytest.mark.thorough
@every_rung
def test_empty(kernel, dtype):
    def product(left, right):
        return ks.matmul(np.ones(left, dtype), np.ones(right, dtype), kernel=kernel)

    assert product((0, 4, 5), (0, 5, 6)).shape == (0, 4, 6)
    assert product((0, 5), (5, 6)).shape == (0, 6)
    assert product((4, 5), (5, 0)).shape == (4, 0)
    assert_equal(product((4, 0), (0, 6)), np.zeros((4, 6)))
    c = np.ones((4, 8), sum_type(dtype))
    ks.gemm(np.ones((4, 0), dtype), np.ones((0, 8), dtype), c, beta=3, kernel=kernel)
    assert_equal(c, np.full((4, 8), 3))


@pytest.mark.thorough
@every_rung
@pytest.mark.parametrize(
    ("left", "right"), [((3,), (3,)), ((3,), ()), ((), (3,)), ((2, 1), (1, 3)), ((2, 3), (2, 3))]
)
def test_batches_broadcast(kernel, dtype, left, right):
    for m, n, k in ((40, 48, 32), (5, 7, 9), (1, 16, 16)):
        a, b = small_integers((*left, m, k), dtype), small_integers((*right, n, k), dtype, 1)
        assert_equal(ks.matmul(a, b, trans_b=True, kernel=kernel), exact(a, b.swapaxes(-1, -2)))


@pytest.mark.thorough
@every_rung
def test_views(kernel, dtype):
    a, b = small_integers((96, 96), dtype), small_integers((96, 96), dtype, 1)
    views = [
        lambda x: x[::2, ::2],
        lambda x: x[::-2, 47::-1],
        lambda x: x[:48, 16:64],
        lambda x: x[1:49, 1:49].T,
        lambda x: np.broadcast_to(x[0, :48], (48, 48)),
    ]
    for view in views:
        assert_equal(ks.matmul(view(a), view(b), kernel=kernel), exact(view(a), view(b)))
    for view in views[:-1]:
        whole = np.full((96, 96), 7, sum_type(dtype))
        expected = whole.copy()
        view(expected)[...] += exact(a[:48], b[:, :48]).astype(whole.dtype)
        ks.gemm(a[:48], b[:, :48], view(whole), beta=1, kernel=kernel)
        assert_equal(whole, expected)


@pytest.mark.thorough
@every_rung
def test_column_major_output(kernel, dtype):
    a, b = small_integers((48, 32), dtype), small_integers((32, 80), dtype, 1)
    c = np.empty((48, 80), sum_type(dtype), order="F")
    assert_equal(ks.gemm(a, b, c, kernel=kernel), exact(a, b))


TILINGS = [
    pytest.param(rung.name, dtype.name, tiling, id=f"{dtype}-{tiling}")
    for rung in gemm_ladder.LADDER
    for dtype in rung.types
    for tiling in rung.tilings
    if (rung.name, dtype.name) in RUNGS
]


@pytest.mark.thorough
@pytest.mark.parametrize(("kernel", "dtype", "tiling"), TILINGS)
def test_every_tiling(kernel, dtype, tiling):
    rung = dataclasses.replace(gemm_ladder.named("test", kernel), tilings=(tiling,))
    k = 80 if simulated() and dtype == "float32" else 1168
    a, b = small_integers((2, 336, k), dtype), small_integers((2, k, 528), dtype, 1)
    with watching() as launches:
        assert_equal(ks.matmul(a, b.mT.copy().mT, kernel=rung), exact(a, b))
        assert_equal(ks.matmul(a.mT.copy().mT, b, kernel=rung), exact(a, b))
    sizes = [launch.kernel.constants for launch in launches if launch.kernel.name == kernel]
    assert {(one["kTileM"], one["kTileN"]) for one in sizes} == {(tiling.m, tiling.n)}
