"""optimized_gemm, splitk_gemm and gemv."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kernelsteps as ks
from kernelsteps.ops.gemm.ladder import named
from kernelsteps.runtime.call import watching
from kernelsteps.runtime.dtypes import FLOAT16
from tests.support import (
    STORAGES,
    assert_equal,
    assert_refused,
    exact,
    kernel_names,
    normal,
    small_integers,
    storages,
)

sizes = st.integers(0, 40)


def operands(m, n, k, dtype="float16"):
    return small_integers((m, k), dtype), small_integers((n, k), dtype, 1).T


def launched(function, a, b, **options):
    """The launches of a call whose result is right."""
    with watching() as launches:
        assert_equal(function(a, b, **options), exact(a, b))
    return launches


def test_with_nothing_said_it_is_gemm():
    a, b = operands(19, 24, 16)
    assert launched(ks.optimized_gemm, a, b) == launched(ks.gemm, a, b)


@pytest.mark.parametrize("arch", [ks.Architecture.SM70, 75, "sm80"])
def test_arch_keeps_to_the_rungs_of_its_generation(arch):
    (launch,) = launched(ks.optimized_gemm, *operands(19, 24, 16), arch=arch)
    since = named("test", launch.kernel.name).types[FLOAT16]
    assert since <= {"sm80": 80}.get(arch, arch)
    assert "wgmma" not in launch.kernel.ptx


def test_without_preload_the_rung_has_no_pipeline():
    (launch,) = launched(ks.optimized_gemm, *operands(19, 24, 200), enable_preload=False)
    assert not named("test", launch.kernel.name).pipelined


@pytest.mark.thorough
@settings(max_examples=10)
@given(st.integers(1, 70), st.integers(1, 70), st.integers(1, 70), st.booleans())
def test_without_padding_nothing_is_copied(m, n, k, by_rows):
    a, b = operands(m, n, 2 * k + 1)
    b = b.copy() if by_rows else b
    assert "copy_matrix" in kernel_names(launched(ks.optimized_gemm, a, b))
    assert len(launched(ks.optimized_gemm, a, b, enable_padding=False)) == 1


@pytest.mark.thorough
@settings(max_examples=20)
@given(sizes, sizes, st.integers(0, 400), st.integers(1, 7), st.booleans(), storages)
def test_any_split_of_any_shape(m, n, k, parts, batched, store):
    a, b = operands(m, n, k)
    a = np.stack([a, -a]) if batched else a
    c = small_integers((*a.shape[:-1], n), "float16", 2)
    result = ks.splitk_gemm(a, b, store(c), split_k=parts, alpha=2, beta=-1)
    assert_equal(result, 2 * exact(a, b) - c)


@pytest.mark.parametrize(
    ("dtype", "kernel"), [("int8", None), ("float64", None), ("float32", "gemm_naive")]
)
def test_a_split_of_other_types_and_rungs(dtype, kernel):
    a, b = operands(9, 8, 100, dtype)
    launches = launched(ks.splitk_gemm, a, b, split_k=3, kernel=kernel)
    assert kernel_names(launches)[-1] == "sum_parts"


def test_more_parts_than_terms():
    a, b = operands(3, 8, 5)
    assert_equal(ks.splitk_gemm(a, b, split_k=65535), exact(a, b))


def test_the_parts_are_kept_in_float32():
    a = np.full((8, 256), 1024, np.float16)
    a[:, 128:] *= -1  # so that the halves come to +131072 and -131072
    launches = launched(ks.splitk_gemm, a, np.ones_like(a).T, split_k=2)
    assert kernel_names(launches)[-1] == "sum_parts"


def test_one_part_is_never_split_but_gemm_splits_by_itself():
    a, b = operands(8, 8, 32768)
    assert len(launched(ks.splitk_gemm, a, b)) == 1
    assert kernel_names(launched(ks.gemm, a, b))[-1] == "sum_parts"


def test_a_split_gives_the_same_bits_every_time():
    a, b = normal((16, 1000), "float16"), normal((16, 1000), "float16", 1).T
    results = [ks.splitk_gemm(a, b, split_k=5) for _ in range(3)]
    assert len({result.tobytes() for result in results}) == 1
    np.testing.assert_allclose(results[0], exact(a, b), rtol=2**-10, atol=1e-3)


@pytest.mark.thorough
@given(st.data(), sizes, sizes | st.integers(250, 600), st.booleans())
def test_gemv_of_any_shape_and_strides(data, m, k, trans):
    a, x, y = (small_integers(s, "float16", i) for i, s in enumerate([(m, k), k, m]))
    given = [data.draw(storages)(one) for one in (a.T if trans else a, x, y)]
    assert_equal(ks.gemv(*given[:2], trans=trans), exact(a, x))
    assert ks.gemv(*given, alpha=2, beta=-3, trans=trans) is given[2]
    assert_equal(given[2], 2 * exact(a, x) - 3 * y)


@pytest.mark.parametrize("kernel", ks.rungs("gemv"))
@pytest.mark.parametrize("dtype", ["float16", "float32", "int8"])
def test_either_gemv_rung_on_either_layout(kernel, dtype):
    a, x = small_integers((37, 70), dtype), small_integers(70, dtype, 1)
    for store in (STORAGES["rows"], STORAGES["columns"]):
        assert kernel in kernel_names(launched(ks.gemv, store(a), x, kernel=kernel))
    assert_equal(ks.matmul(a[:3], a.T, kernel=kernel), exact(a[:3], a.T))


@pytest.mark.parametrize("store", ["rows", "columns"])
def test_a_vector_goes_to_a_gemv_rung_that_reads_the_matrix_in_place(store):
    a, x = STORAGES[store](small_integers((40, 1024), "float16")), small_integers(1024, "float16")
    for launches in (launched(ks.gemv, a, x), launched(ks.matmul, x[None], a.T)):
        assert set(kernel_names(launches)) - {"sum_parts"} == {f"gemv_{store}"}


def test_gemv_with_beta_zero_never_reads_y():
    a, y = torch.ones(5, 512, dtype=torch.float16), torch.full((5,), torch.nan).half()
    assert ks.gemv(a, a[0], y).tolist() == [512] * 5


def ones(*shape, dtype="float16"):
    return np.ones(shape, dtype)


MATRICES = {"A": ones(3, 4), "B": ones(4, 5), "C": ones(3, 5)}
VECTORS = {"A": ones(3, 4), "x": ones(4), "y": ones(3)}
CASES = [
    (ks.optimized_gemm, {"arch": 86}, ValueError, "arch is 86, but must be one of"),
    (ks.optimized_gemm, {"arch": 70, "kernel": "gemm_mma"}, ValueError, "needs SM75 or later"),
    (ks.optimized_gemm, {"enable_padding": 0}, TypeError, "enable_padding is 0, but must be True"),
    (ks.optimized_gemm, {"enable_preload": False, "kernel": "gemm_wmma"}, ValueError, "the other"),
    (ks.splitk_gemm, {"split_k": 0}, ValueError, "split_k is 0, but must be from 1 to 65535"),
    (ks.splitk_gemm, {"split_k": 2.0}, TypeError, "split_k is 2.0, but must be a whole number"),
    (ks.gemv, {"A": ones(2, 3, 4)}, ValueError, "A is (2, 3, 4), but must have two axes"),
    (ks.gemv, {"A": [[1]]}, TypeError, "A is of type list"),
    (ks.gemv, {"x": ones(4, 1)}, ValueError, "x is (4, 1) and A is (3, 4), but it must be (4,)"),
    (ks.gemv, {"x": [1, 1, 1, 1]}, TypeError, "x is of type list"),
    (ks.gemv, {"trans": True}, ValueError, "x is (4,) and A is (3, 4), but it must be (3,)"),
    (ks.gemv, {"trans": "T"}, TypeError, "trans is 'T'"),
    (ks.gemv, {"y": ones(4)}, ValueError, "y is (4,) and A is (3, 4), but it must be (3,)"),
    (ks.gemv, {"x": ones(4, dtype="f4")}, TypeError, "A is float16 and x is float32"),
    (ks.gemv, {"y": ones(3, dtype="i4")}, TypeError, "y is int32, but for float16 inputs"),
    (ks.gemv, {"y": VECTORS["x"][:3]}, ValueError, "y overlaps x"),
    (ks.gemv, {"y": None, "beta": 1}, ValueError, "there is no y"),
    (ks.gemv, {"device_id": 99}, ValueError, "device_id is 99"),
]


@pytest.mark.parametrize(("function", "changes", "error", "text"), CASES, ids=[c[3] for c in CASES])
def test_refused(function, changes, error, text):
    arguments = (VECTORS if function is ks.gemv else MATRICES) | changes
    assert_refused(function, arguments, error, text)
