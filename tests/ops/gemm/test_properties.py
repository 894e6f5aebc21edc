"""Properties of ks.gemm on drawn shapes, layouts and values."""

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import kernelsteps as ks
from kernelsteps.measure.checker import expect
from kernelsteps.ops.gemm.ladder import LADDER
from kernelsteps.runtime import dtypes
from tests.support import (
    RUNGS,
    assert_equal,
    card,
    exact,
    normal,
    require,
    small_integers,
    torch_device,
)

sizes = st.integers(1, 200) | st.sampled_from([16, 64, 128, 144, 256])
shapes = st.tuples(sizes, sizes, sizes)
seeds = st.integers(0, 2**32 - 1)


def draw_rung(data, only=None):
    runnable = {r.name for r in LADDER for t in r.types if not r.refuses(t, card())}
    pairs = [(name, t) for name, t in RUNGS if name in runnable and only in (None, t)]
    return data.draw(st.sampled_from(pairs))


@pytest.mark.thorough
@given(st.data(), shapes, seeds, st.floats(-2, 2, width=16), st.floats(-2, 2, width=16))
def test_float16_is_within_its_bound(data, shape, seed, alpha, beta):
    (m, n, k), (kernel, dtype) = shape, draw_rung(data, "float16")
    a, b, c = (normal(size, dtype, seed + i) for i, size in enumerate([(m, k), (k, n), (m, n)]))
    expected = expect(torch.tensor(a), torch.tensor(b), torch.float16, torch.tensor(c), alpha, beta)
    verdict = expected.judge(torch.tensor(ks.gemm(a, b, c, alpha=alpha, beta=beta, kernel=kernel)))
    assert verdict.passed, verdict.detail


@pytest.mark.thorough
@given(st.data(), shapes, seeds)
def test_int8_is_exact(data, shape, seed):
    require(None, "int8")
    (m, n, k), (kernel, dtype) = shape, draw_rung(data, "int8")
    a, b = (np.random.default_rng(seed).integers(-128, 128, s, dtype) for s in [(m, k), (k, n)])
    assert_equal(ks.matmul(a, b, kernel=kernel), exact(a, b))


@pytest.mark.thorough
@given(st.data(), shapes, seeds)
def test_any_shape_on_any_rung(data, shape, seed):
    (m, n, k), (kernel, dtype) = shape, draw_rung(data)
    a, b = small_integers((m, k), dtype, seed), small_integers((k, n), dtype, seed + 1)
    assert_equal(ks.matmul(a, b, kernel=kernel), exact(a, b))


@pytest.mark.thorough
@given(shapes, seeds, st.sampled_from(["float32", "float16"]))
def test_the_layout_never_changes_the_result(shape, seed, dtype):
    """Integers stand in for float16, whose layout has a say in the order of its sums."""
    (m, n, k), draw = shape, normal if dtype == "float32" else small_integers
    a, b = draw((m, k), dtype, seed), draw((k, n), dtype, seed + 1)
    plain = ks.matmul(a, b)
    assert_equal(ks.matmul(a.T.copy(), b, trans_a=True), plain)
    assert_equal(ks.matmul(a, b.T.copy(), trans_b=True), plain)
    assert_equal(ks.matmul(np.asfortranarray(a), np.asfortranarray(b)), plain)


@pytest.mark.thorough
@given(st.data(), shapes, st.integers(1, 15))
def test_misaligned_arrays_match_fresh_copies(data, shape, offset):
    (m, n, k), (kernel, dtype) = shape, draw_rung(data)
    a, b = (
        torch.tensor(small_integers(size, dtype)).to(torch_device()) for size in [(m, k), (k, n)]
    )
    fresh = ks.matmul(a, b, kernel=kernel)

    def shifted(x):
        return x.new_empty(x.numel() + offset)[offset:].view(x.shape).copy_(x)

    result = ks.gemm(shifted(a), shifted(b), shifted(fresh).fill_(99), kernel=kernel)
    assert torch.equal(result, fresh)


@pytest.mark.thorough
@pytest.mark.parametrize("rung", [rung for rung in LADDER if rung.pipelined], ids=lambda r: r.name)
@given(st.tuples(sizes, sizes, st.integers(1, 700)), seeds)
def test_the_depth_never_changes_the_result(rung, shape, seed):
    dtype = "float32" if dtypes.FLOAT32 in rung.types else "float16"
    require(rung.name, dtype)
    m, n, k = shape
    a, b = normal((m, k), dtype, seed), normal((n, k), dtype, seed + 1)
    depths = (2, 3, 4) if card().shared_bytes >= 128 * 1024 else (2, 3)
    first, *others = (ks.matmul(a, b, trans_b=True, kernel=rung.name, stages=s) for s in depths)
    for other in others:
        assert_equal(other, first)


@given(shapes, sizes, st.booleans(), st.booleans())
def test_unequal_inner_sizes_are_refused_with_both_shapes(shape, other_k, trans_a, trans_b):
    m, n, k = shape
    assume(other_k != k)
    a = np.ones((k, m) if trans_a else (m, k), np.float16)
    b = np.ones((n, other_k) if trans_b else (other_k, n), np.float16)
    c = np.full((m, n), 5, np.float16)
    with pytest.raises(ValueError, match="must equal") as caught:
        ks.gemm(a, b, c, trans_a=trans_a, trans_b=trans_b)
    assert f"A is {a.shape} and B is {b.shape}" in str(caught.value)
    assert (c == 5).all()
