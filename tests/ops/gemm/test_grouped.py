"""ks.grouped_gemm."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kernelsteps as ks
from kernelsteps.ops.gemm.grouped_launch import WGMMA
from kernelsteps.runtime.call import watching
from kernelsteps.runtime.dtypes import FLOAT16
from tests.support import (
    assert_equal,
    assert_refused,
    card,
    exact,
    kernel_names,
    small_integers,
    storages,
)

sizes = st.integers(0, 70) | st.sampled_from([0, 8, 64])
RAGGED = [(130, 9, 70), (0, 8, 8), (1, 1, 1), (5, 8, 0), (7, 0, 3), (33, 70, 19)]
ALIGNED = [(130, 264, 72), (0, 8, 8), (1, 8, 8), (70, 16, 200)]


def operands(shapes, dtype="float16"):
    a = [small_integers((m, k), dtype, seed) for seed, (m, _, k) in enumerate(shapes)]
    return a, [small_integers((k, n), dtype, 99 + seed) for seed, (_, n, k) in enumerate(shapes)]


def assert_products(results, a_list, b_list):
    for result, a, b in zip(results, a_list, b_list, strict=True):
        assert_equal(result, exact(a, b))


@pytest.mark.thorough
@settings(max_examples=20)
@given(st.data(), st.lists(st.tuples(sizes, sizes, sizes), max_size=4))
def test_any_problems_with_any_strides_take_one_launch(data, shapes):
    a, b = ([data.draw(storages)(x) for x in xs] for xs in operands(shapes))
    c = [data.draw(storages)(np.full((m, n), np.nan, np.float16)) for m, n, _ in shapes]
    with watching() as launches:
        results = ks.grouped_gemm(shapes, a, b, c)
    assert len(launches) == any(one.size for one in c)
    assert list(map(id, results)) == list(map(id, c))
    assert_products(c, a, b)


@pytest.mark.thorough
@pytest.mark.parametrize("kernel", ks.rungs("grouped_gemm"))
@pytest.mark.parametrize("shapes", [RAGGED, ALIGNED], ids=["ragged", "aligned"])
def test_either_rung(kernel, shapes):
    if kernel == WGMMA.name and (reason := WGMMA.refuses(FLOAT16, card())):
        pytest.skip(reason)
    a, b = operands(shapes)
    with watching() as launches:
        assert_products(ks.grouped_gemm(shapes, a, b, kernel=kernel), a, b)
    assert kernel_names(launches).count(kernel) == 1


def test_aligned_problems_go_to_the_best_rung():
    with watching(skip=True) as launches:
        ks.grouped_gemm(ALIGNED, *operands(ALIGNED))
    assert kernel_names(launches) == ["grouped_wgmma" if card().sm == 90 else "grouped_gemm"]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("dtype", "asked", "result"),
    [("float32", "float16", "float16"), ("int8", None, "int32")],
)
def test_other_types(dtype, asked, result):
    shapes = [(9, 20, 33), (3, 5, 16)]
    a, b = operands(shapes, dtype)
    results = ks.grouped_gemm(shapes, a, b, dtype=asked)
    assert {one.dtype.name for one in results} == {result}
    assert_products(results, a, b)


def test_experts_that_share_their_arrays():
    """Results may be slices of one array, and inputs may be the same one."""
    x, w = (torch.tensor(small_integers(shape, "float16")) for shape in [(40, 16), (16, 24)])
    y, counts = torch.empty(40, 24, dtype=x.dtype), [3, 0, 37]
    shapes = np.array([(m, 24, 16) for m in counts])
    ks.grouped_gemm(shapes, x.split(counts), [w] * 3, y.split(counts))
    assert_equal(y.numpy(), exact(x.numpy(), w.numpy()))
    y.zero_()
    ks.grouped_gemm([(40, 12, 16)] * 2, [x, x], w.split(12, 1), y.split(12, 1))
    assert_equal(y.numpy(), exact(x.numpy(), w.numpy()))


def ones(*shape, dtype="float16"):
    return np.ones(shape, dtype)


A, B, C, WHOLE = ones(2, 4), ones(4, 3), ones(2, 3), ones(8, 4)
CASES = [
    ({"A_list": [A]}, ValueError, "A_list has length 1 and problem_shapes 2, but they must be"),
    ({"B_list": [B] * 3}, ValueError, "B_list has length 3 and problem_shapes 2"),
    ({"C_list": []}, ValueError, "C_list has length 0 and problem_shapes 2"),
    ({"A_list": iter([A, A])}, TypeError, "A_list is of type list_iterator, but must be a list"),
    ({"problem_shapes": (2, 3, 4)}, TypeError, "problem_shapes[0] is of type int"),
    ({"problem_shapes": [(2, 3, 4), (2, 3)]}, ValueError, "[1] is (2, 3), but must be (M, N, K)"),
    ({"problem_shapes": [(2, 3, 4), (2, -3, 4)]}, ValueError, "[1] is (2, -3, 4)"),
    ({"B_list": [B, B.T]}, ValueError, "B_list[1] is (3, 4), but problem_shapes[1] makes it (4,"),
    ({"B_list": [B, None]}, TypeError, "B_list[1] is of type NoneType"),
    ({"B_list": [B, B.astype("f4")]}, TypeError, "A_list[0] is float16 and B_list[1] is float32"),
    ({"B_list": [B, torch.ones(4, 3)]}, TypeError, "B_list[1] is a torch array"),
    ({"C_list": [C, C.astype("f4")]}, TypeError, "C_list[0] is float16 and C_list[1] is float32"),
    ({"dtype": "float32"}, TypeError, "dtype is float32 and C_list[0] is float16"),
    ({"C_list": [C, C]}, ValueError, "C_list[0] overlaps C_list[1]"),
    ({"C_list": [C, B[1:3]]}, ValueError, "C_list[1] overlaps B_list[0]"),
    ({"A_list": [A, WHOLE[1:3]], "C_list": [WHOLE[:2, :3], C]}, ValueError, "overlaps A_list[1]"),
    ({"C_list": [C, np.broadcast_to(C[0], (2, 3))]}, ValueError, "C_list[1] is read-only"),
    ({"layout_c": ks.Layout.NZ}, ValueError, "C_list[0] is not stored so"),
    ({"kernel": "gemm_cluster"}, ValueError, "must be one of grouped_gemm, grouped_wgmma"),
    ({"device_id": 99}, ValueError, "device_id is 99"),
]


@pytest.mark.parametrize(("changes", "error", "text"), CASES, ids=[case[2] for case in CASES])
def test_refused(changes, error, text):
    arguments = {"problem_shapes": [(2, 3, 4)] * 2, "A_list": [A, A], "B_list": [B, B]}
    assert_refused(ks.grouped_gemm, arguments | {"C_list": [C, C.copy()]} | changes, error, text)
