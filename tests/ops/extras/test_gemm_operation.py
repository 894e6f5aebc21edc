"""ks.GemmOperation."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kernelsteps as ks
from kernelsteps import DataType, GemmConfig, GemmOperation, Layout
from kernelsteps.runtime import call
from tests.support import assert_equal, assert_refused, exact, kernel_names, small_integers

sizes = st.sampled_from([0, 1, 19, 24])
# Few enough that they share their kernels.
types = st.sampled_from(
    [("float16",) * 3] * 4
    + [("int8", "int8", "int32"), ("int8", "int8", "float16"), ("float16", "float32", "float16")]
)
configs = st.sampled_from([None, GemmConfig(split_k=2), GemmConfig(cluster_size=2, stages=1)]) | (
    st.builds(
        GemmConfig,
        st.sampled_from([(32, 32), (40, 32), (32, 32, 48), (512, 512)]),
        st.sampled_from([(16, 32), (64, 64)]),
        swizzle_offset=st.just(2),
    )
)


@pytest.mark.thorough
@settings(max_examples=60)
@given(st.tuples(sizes, sizes, sizes), types, st.sampled_from(Layout), configs)
def test_it_can_implement_exactly_what_run_takes(shape, dtypes, layout, config):
    (m, n, k), named = shape, dict(zip(("dtype_a", "dtype_b", "dtype_c"), dtypes, strict=True))
    operation = GemmOperation(m, n, k, **named, layout_a=layout, config=config)
    a, b = small_integers((m, k), dtypes[0]), small_integers((n, k), dtypes[1], 1).T
    arguments = {"A": ks.to_layout(a, layout), "B": b, "C": np.full((m, n), 7, dtypes[2])}
    if operation.can_implement():
        assert operation.refusal is None
        assert_equal(operation.run(**arguments), exact(a, b))
    else:
        assert_refused(operation.run, arguments, (TypeError, ValueError), operation.refusal)


def test_it_runs_the_kernel_that_it_planned_on_any_arrays():
    operation = GemmOperation(19, 24, 16, layout_b=Layout.COLUMN_MAJOR, dtype_c=DataType.F32)
    for seed in range(2):
        a, b = small_integers((19, 16), "float16", seed), small_integers((24, 16), "float16", 9).T
        with call.watching() as launches:
            c = operation.run(a, b)
        assert (c.dtype, kernel_names(launches)) == (np.float32, [operation.kernel])
        assert operation.run(a, b.copy(), c, alpha=3, beta=-1) is c
        assert_equal(c, 2 * exact(a, b))
    assert operation.run(torch.tensor(a), torch.tensor(b)).tolist() == exact(a, b).tolist()


def test_the_constructor_compiles_every_kernel_and_launches_none(monkeypatch):
    built, from_course = [], call.from_course
    monkeypatch.setattr(call, "from_course", lambda *key: built.append(key) or from_course(*key))
    with call.watching() as launches:
        operation = GemmOperation(19, 21, 300, config=GemmConfig(split_k=2))
    planned = set(built)
    assert not launches
    operation.run(np.ones((19, 300), np.float16), np.ones((300, 21), np.float16))
    assert set(built) == planned


def test_the_workspace_is_what_padding_and_parts_need():
    def size(k, **options):
        operation = GemmOperation(16, 24, k, layout_b=Layout.COLUMN_MAJOR, **options)
        return operation.get_workspace_size()

    assert size(256) == 0
    assert size(255) >= (16 + 24) * 255 * 2
    assert size(256, config=GemmConfig(split_k=4)) == 4 * 16 * 24 * 4


def test_the_workspace_serves_a_run_with_beta_too():
    m, n, k = 408, 536, 2824  # whose plan shares a wave only if C is added
    arrays = (np.zeros(shape, np.float16) for shape in ((m, k), (k, n), (m, n)))
    with ks.use_backend("sim"), call.watching(skip=True) as launches:
        operation = GemmOperation(m, n, k)
        operation.run(*arrays, beta=1)
    assert launches[0].kernel.name == "clear_flags"
    assert operation.get_workspace_size() > 4 * m * n


def test_a_workspace_from_a_pool():
    a, b = small_integers((16, 255), "float16"), small_integers((255, 24), "float16", 1)
    operation = GemmOperation(16, 24, 255, config=GemmConfig(split_k=2))
    workspace = ks.MemoryPool().allocate(operation.get_workspace_size(), DataType.U8)
    assert_equal(operation.run(a, b, workspace=workspace, stream=ks.Stream()), exact(a, b))


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"dtype_b": DataType.BF16}, "dtype_a is float16 and dtype_b is bfloat16"),
        ({"dtype_c": DataType.I32}, "dtype_c is int32, but float16 inputs give float32"),
        ({"dtype_a": "int64", "dtype_b": "int64"}, "dtype_a and dtype_b are int64, but must be"),
    ],
)
def test_a_refusal_names_the_constructors_argument(options, text):
    assert text in GemmOperation(8, 8, 8, **options).refusal


def test_a_product_that_the_simulator_would_never_finish():
    with ks.use_backend("sim"):
        assert "would take the simulator" in GemmOperation(2**16, 2**16, 2**16).refusal


MEANINGLESS = [
    ({"m": -1}, ValueError, "m is -1, but must be from 0"),
    ({"k": 8.0}, TypeError, "k is 8.0, but must be a whole number"),
    ({"dtype_a": "floaty"}, TypeError, "dtype_a is 'floaty'"),
    ({"dtype_b": None}, TypeError, "dtype_b is None"),
    ({"layout_c": 0}, ValueError, "layout_c is 0"),
    ({"arch": "sm60"}, ValueError, "arch is 'sm60'"),
    ({"config": {"stages": 2}}, TypeError, "but must be a ks.GemmConfig"),
]


@pytest.mark.parametrize(("changes", "error", "text"), MEANINGLESS, ids=[c[2] for c in MEANINGLESS])
def test_an_argument_that_means_nothing(changes, error, text):
    assert_refused(GemmOperation, {"m": 8, "n": 8, "k": 8} | changes, error, text)


def ones(*shape, dtype="float16"):
    return np.ones(shape, dtype)


ROOM = ones(4096)
CASES = [
    ({"A": ones(3, 5)}, ValueError, "A is float16 of (3, 5), but the operation was made for"),
    ({"B": ones(4, 5, dtype="f4")}, TypeError, "B is float32 of (4, 5), but the operation was"),
    ({"C": ones(5, 3)}, ValueError, "C is float16 of (5, 3)"),
    ({"A": None}, TypeError, "A is of type NoneType"),
    ({"alpha": "1"}, TypeError, "alpha is '1'"),
    ({"workspace": ones(8)}, ValueError, "workspace has 16 bytes, but get_workspace_size() is"),
    ({"workspace": ROOM[::2]}, ValueError, "workspace must be contiguous"),
    ({"workspace": 4096}, TypeError, "workspace is a scalar"),
    ({"workspace": ROOM, "C": ROOM[:15].reshape(3, 5)}, ValueError, "workspace overlaps C"),
]


@pytest.mark.parametrize(("changes", "error", "text"), CASES, ids=[case[2] for case in CASES])
def test_arrays_that_it_was_not_made_for(changes, error, text):
    arguments = {"A": ones(3, 4), "B": ones(4, 5), "C": ones(3, 5)} | changes
    assert_refused(GemmOperation(3, 5, 4).run, arguments, error, text)
