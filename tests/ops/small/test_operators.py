"""Softmax, RMSNorm, SiLU, GELU and RoPE against float64."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import kernelsteps as ks
from kernelsteps.measure.small_reference import (
    expect_gelu,
    expect_rmsnorm,
    expect_rope,
    expect_silu,
    expect_softmax,
)
from kernelsteps.ops.small import rows
from kernelsteps.runtime import backends, dtypes, gpu, simulator
from kernelsteps.runtime.call import watching
from kernelsteps.runtime.errors import CardLimitError
from tests.support import A100, numpy_type, torch_device

TYPES = ["float32", "float16", "bfloat16"]
every_type = pytest.mark.parametrize("dtype", TYPES)
CLUSTERS = not rows.SOFTMAX_CLUSTER.refuses(dtypes.FLOAT32, backends.card())
every_rung = pytest.mark.parametrize("kernel", ks.rungs("softmax")[: 2 + CLUSTERS])
every_style = pytest.mark.parametrize("style", ["neox", "interleaved"])

# Less than a vector; teams inside a warp; a warp; several; the most that a block holds; beyond it.
LENGTHS = [1, 77, 512, 70001]
LENGTHS += [pytest.param(cols, marks=pytest.mark.thorough) for cols in (7, 64, 1001, 5120, 32768)]
OPERATORS = {
    "softmax": ks.softmax,
    "softmax_warp": lambda x, **more: ks.softmax(x, kernel="softmax_warp", **more),
    "rmsnorm": lambda x, **more: ks.rmsnorm(x, x[(0,) * (x.ndim - 1)], **more),
    "silu": ks.silu,
    "gelu": ks.gelu,
    "rope": ks.rope,
    "rope_interleaved": lambda x, **more: ks.rope(x, style="interleaved", **more),
}
every_operator = pytest.mark.parametrize("operator", OPERATORS.values(), ids=OPERATORS)


def normal(*shape, dtype="float32", scale=1, seed=0):
    values = scale * torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.to(torch_device(), getattr(torch, dtype))


def assert_right(result, expected, dtype):
    verdict = expected.judge(result)
    assert verdict.passed, verdict.detail
    assert result.dtype == getattr(torch, dtype)


def rows_for(cols):
    """Enough for ragged rows to start at every place in a vector, and to fill a block."""
    return 37 if cols < 100 else 9 if cols < 10000 else 2


@every_rung
@every_type
@pytest.mark.parametrize("cols", LENGTHS)
def test_softmax(kernel, dtype, cols):
    cols = min(cols, 1001) if kernel == "softmax_warp" else cols
    x = normal(rows_for(cols), cols, dtype=dtype, scale=4)
    assert_right(ks.softmax(x, kernel=kernel), expect_softmax(x), dtype)


@every_rung
@every_type
def test_softmax_of_extreme_values(kernel, dtype):
    top = torch.finfo(getattr(torch, dtype)).max
    x = torch.full((6, 1001), -math.inf, dtype=getattr(torch, dtype), device=torch_device())
    expected = torch.zeros_like(x)
    x[1, 1000], expected[1, 1000] = -top, 1
    x[2], x[2, :2], expected[2, :2] = -top, top, 0.5
    x[3, 500:504], expected[3, 500:504] = -30000, 0.25
    x[4, 7], x[5, 7], expected[4:] = math.nan, math.inf, math.nan
    result = ks.softmax(x, kernel=kernel)
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


@every_rung
def test_a_long_rows_largest_value_is_found_wherever_it_is(kernel):
    places = torch.tensor([0, 16390, 40000, 70000], device=torch_device())
    expected = torch.nn.functional.one_hot(places).float()
    x = 1000 * expected
    assert torch.equal(ks.softmax(x, kernel=kernel), expected)


def test_softmax_of_a_row_too_long_for_a_cluster():
    x = normal(2, 300001, scale=4)
    assert_right(ks.softmax(x), expect_softmax(x), "float32")


def test_only_long_rows_go_to_a_cluster_and_only_on_a_card_that_has_them():
    def chosen(cols, **more):
        with ks.use_backend("sim"), watching(skip=True) as launches:
            ks.softmax(np.zeros((2, cols), np.float32), **more)
        return launches[-1].kernel.name

    assert (chosen(32768), chosen(32772)) == ("softmax_block", "softmax_cluster")
    with simulator.dispatching_as(A100):
        assert chosen(32772) == "softmax_block"
        with pytest.raises(CardLimitError, match="softmax_cluster needs SM90"):
            chosen(32772, kernel="softmax_cluster")


# Multiples of 1/16, so that a shift is exact, and near enough for no result to underflow.
scores = arrays.arrays(
    np.float32,
    st.tuples(st.integers(1, 5), st.sampled_from([1, 7, 64, 77, 1001])),
    elements=st.integers(-512, 512).map(lambda n: n / 16),
)


@pytest.mark.thorough
@every_rung
@given(x=scores, shift=st.integers(-100000, 100000))
def test_softmax_is_positive_sums_to_one_and_ignores_a_shift(kernel, x, shift):
    y = ks.softmax(x, kernel=kernel)
    assert (y > 0).all()
    np.testing.assert_allclose(y.sum(-1, dtype=np.float64), 1, rtol=3e-6)
    np.testing.assert_array_equal(ks.softmax(x + shift, kernel=kernel), y)


@every_type
@pytest.mark.parametrize("cols", LENGTHS)
def test_rmsnorm(dtype, cols):
    """The squares of these values overflow float16."""
    x, weight = normal(rows_for(cols), cols, dtype=dtype, scale=300), normal(cols, dtype=dtype)
    assert_right(ks.rmsnorm(x, weight), expect_rmsnorm(x, weight), dtype)


@pytest.mark.parametrize("cols", [64, 77])
def test_rmsnorm_with_eps_and_a_strided_float32_weight(cols):
    x, weight = normal(5, cols, dtype="float16"), normal(2 * cols)[1::2]
    x[2] = 0
    result = ks.rmsnorm(x, weight, 0.5)
    assert_right(result, expect_rmsnorm(x, weight, 0.5), "float16")
    assert not result[2].any()


@pytest.mark.thorough
@given(x=scores, power=st.integers(-10, 10))
def test_rmsnorm_ignores_a_scale(x, power):
    x, weight = x + np.float32(1 / 32), np.ones(x.shape[1], np.float32)
    y = ks.rmsnorm(x, weight, 0)
    np.testing.assert_allclose(np.square(y, dtype=np.float64).mean(-1), 1, rtol=3e-6)
    np.testing.assert_allclose(ks.rmsnorm(x * 2.0**power, weight, 0), y, rtol=1e-6)


@pytest.mark.thorough
@every_type
def test_activations_from_the_least_value_to_the_largest(dtype):
    """On every finite value of 16 bits, and in float32 on those of both kinds."""
    bits = torch.arange(-(2**15), 2**15, device=torch_device()).short()
    kinds = TYPES[1:] if dtype == "float32" else [dtype]
    x = torch.cat([bits.view(getattr(torch, kind)).to(getattr(torch, dtype)) for kind in kinds])
    x = x[x.isfinite()][3:]
    assert_right(ks.silu(x), expect_silu(x), dtype)
    for approximate in ("none", "tanh"):
        assert_right(ks.gelu(x, approximate), expect_gelu(x, approximate), dtype)


def test_the_references_are_torchs_functions():
    x, functions = normal(5, 64, scale=3), torch.nn.functional
    for expected, theirs in (
        (expect_silu(x), functions.silu(x.double())),
        (expect_gelu(x), functions.gelu(x.double())),
        (expect_gelu(x, "tanh"), functions.gelu(x.double(), approximate="tanh")),
        (expect_rmsnorm(x, x[0]), functions.rms_norm(x.double(), [64], x[0].double(), 1e-6)),
    ):
        torch.testing.assert_close(expected.exact, theirs, rtol=1e-12, atol=1e-12)
        assert not expected.judge(theirs * (1 + 1e-5)).passed


@every_style
@every_type
@pytest.mark.parametrize("shape", [(5, 2), (3, 9, 20), (2, 5, 7, 128), (2, 2, 3, 1, 80)])
def test_rope(style, dtype, shape):
    x = normal(*shape, dtype=dtype)
    assert_right(ks.rope(x, style=style), expect_rope(x, style=style), dtype)


def test_ropes_pairs_and_angles():
    """With theta = 4 and two pairs, position 2 turns them by 2 radians and by 1."""
    x, position = np.float32([[1, 0, 0, 1]]), np.int32([2])
    cos, sin = math.cos, math.sin
    for style, expected in (
        ("neox", [cos(2), -sin(1), sin(2), cos(1)]),
        ("interleaved", [cos(2), sin(2), -sin(1), cos(1)]),
    ):
        np.testing.assert_allclose(ks.rope(x, position, theta=4, style=style)[0], expected, 1e-5)


@every_style
@pytest.mark.parametrize(("kind", "far"), [(torch.int32, 2**31 - 1), (torch.int64, 2**33 + 1)])
def test_rope_at_far_positions(style, kind, far):
    positions = torch.tensor([0, -5, 100003, 2**24 + 1, far], dtype=kind, device=torch_device())
    x = normal(4, 5, 128)
    result = ks.rope(x, positions, theta=5e5, style=style)
    assert_right(result, expect_rope(x, positions, 5e5, style), "float32")


@pytest.mark.parametrize("shape", [(3, 7, 32), (3, 1, 7, 32), (3, 5, 7, 32), (3, 2, 2, 7, 32)])
def test_rope_with_positions_for_each_batch_entry(shape):
    table = normal(7, 14, scale=1000).int()
    x = normal(*shape)
    for positions in (table[:3, :7], table[:3, ::2], table.T[:3], table[:1, :7], table[:, 0]):
        assert_right(ks.rope(x, positions), expect_rope(x, positions), "float32")
    heads_last = x.movedim(-2, 1).contiguous().movedim(1, -2)
    assert torch.equal(ks.rope(heads_last, table[:3, :7]), ks.rope(x, table[:3, :7]))


@every_style
@given(first=st.integers(0, 4096), second=st.integers(0, 4096), shift=st.integers(0, 10**7))
def test_after_rope_a_dot_product_depends_on_the_distance_alone(style, first, second, shift):
    x = np.random.default_rng(0).standard_normal((2, 128), np.float32)
    near, far = (ks.rope(x, np.int32([first, second]) + by, style=style) for by in (0, shift))
    assert abs(near[0] @ near[1] - far[0] @ far[1]) < 1e-4


VIEWS = {
    "a slice of each row": lambda x: x[..., :64],
    "ragged rows that keep their alignment": lambda x: (
        x[0, 0].reshape(-1)[:420].reshape(6, 70)[:, :62]
    ),
    "ragged rows that lose it": lambda x: x[..., :62],
    "misaligned": lambda x: x.reshape(-1)[1:129].reshape(2, 64),
    "every other column": lambda x: x[..., ::2],
    "axes swapped": lambda x: x.swapaxes(1, 2)[..., :64],
    "axes that cannot merge": lambda x: x.reshape(2, 3, 2, 2, 128)[:, :2, ::-1, :, :64],
    "transposed": lambda x: x[0, 0].T,
    "rows reversed": lambda x: x[0, 0, ::-1, :64],
    "columns reversed": lambda x: x[..., 63::-1],
    "broadcast": lambda x: np.broadcast_to(x[0, 0, 0, :64], (3, 5, 64)),
}


@pytest.mark.thorough
@every_operator
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_view_gives_what_its_copy_gives(operator, view):
    x = view(np.random.default_rng(0).standard_normal((2, 3, 4, 128)).astype(np.float16))
    before = x.copy()
    np.testing.assert_array_equal(operator(x), operator(before))
    np.testing.assert_array_equal(x, before)


@pytest.mark.parametrize("shape", [(0, 4), (3, 0), (2, 0, 4), (0, 3, 4)])
def test_empty_arrays(shape):
    x = np.zeros(shape, np.float16)
    weight = np.ones(shape[-1], np.float16)
    for result in (ks.softmax(x), ks.rmsnorm(x, weight), ks.silu(x), ks.gelu(x), ks.rope(x)):
        assert (result.shape, result.dtype) == (shape, np.float16)


def test_the_fewest_axes():
    assert ks.silu(np.array(32, np.float32)).tolist() == 32
    assert ks.softmax(np.zeros(1, np.float32)).tolist() == [1]


@every_operator
def test_numpy_and_torch_agree(operator):
    x = normal(3, 64, dtype="bfloat16")
    result = operator(x.float().cpu().numpy().astype(numpy_type("bfloat16")))
    assert result.dtype == numpy_type("bfloat16")
    assert result.astype(np.float32).tolist() == operator(x).tolist()


@pytest.mark.gpu
@every_operator
def test_cupy_and_views_on_the_device(operator):
    x = normal(3, 5, 72, dtype="float16")
    for part in (np.s_[..., :64], np.s_[..., 1:65]):
        result = operator(gpu.cupy().asarray(x)[part])
        assert isinstance(result, gpu.cupy().ndarray)
        assert result.tolist() == operator(x[part].contiguous()).tolist()


@pytest.mark.gpu
@every_operator
def test_a_graph_on_a_given_stream_follows_its_input(operator):
    x, stream = normal(5, 77, 64, dtype="float16"), torch.cuda.Stream()
    operator(x)
    graph, other = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    with torch.cuda.graph(graph, stream=stream), torch.cuda.stream(other):
        y = operator(x, stream=stream)
    x.normal_()
    graph.replay()
    assert torch.equal(y, operator(x))


@pytest.mark.gpu
@every_operator
def test_more_elements_than_31_bits_count(operator):
    if torch.cuda.get_device_properties(0).total_memory < 12 << 30:
        pytest.skip("this card has too little memory")
    x = torch.ones(2**19 + 1, 64, 64, dtype=torch.float16, device="cuda")
    x[-1].normal_()
    assert torch.equal(operator(x)[-1], operator(x[[0, -1]])[-1])


@pytest.mark.gpu
def test_a_row_longer_than_31_bits_count():
    if torch.cuda.get_device_properties(0).total_memory < 12 << 30:
        pytest.skip("this card has too little memory")
    x = torch.zeros(2**31 + 67, dtype=torch.float16, device="cuda")
    x[[-20, -1]] = 100
    y = ks.softmax(x)
    assert (y[-20], y[-1], y.sum()) == (0.5, 0.5, 1)


X = np.zeros((2, 3, 4), np.float16)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: ks.softmax(np.zeros(3)), TypeError, "float64, but must be float32, float16 or"),
        (lambda: ks.softmax(np.zeros((), "f4")), ValueError, r"must be \(\.\.\., columns\)"),
        (lambda: ks.softmax(X, kernel="softmax_wrap"), ValueError, "Did you mean softmax_warp"),
        (lambda: ks.softmax(X, stream=0), TypeError, "must be a ks.Stream, or a torch or CuPy"),
        (lambda: ks.silu([1.0]), TypeError, "silu: x is of type list"),
        (lambda: ks.gelu(X.astype("i4")), TypeError, "gelu: x is int32"),
        (lambda: ks.gelu(X, True), ValueError, "must be 'none' or 'tanh'"),
        (lambda: ks.rmsnorm(X, X[0]), ValueError, r"weight is \(3, 4\), but weight must be \(4,\)"),
        (lambda: ks.rmsnorm(X.astype("f4"), X[0, 0]), TypeError, "of x's type, or float32"),
        (lambda: ks.rmsnorm(X, torch.ones(4)), TypeError, "of one kind"),
        (lambda: ks.rmsnorm(X, X[0, 0], -1), ValueError, "eps is -1.0"),
        (lambda: ks.rmsnorm(X, X[0, 0], math.nan), ValueError, "eps is nan"),
        (lambda: ks.rmsnorm(X, X[0, 0], None), TypeError, "must be a real number"),
        (lambda: ks.rope(X[0, 0]), ValueError, r"must be \(\.\.\., length, head_dim\)"),
        (lambda: ks.rope(X[..., :3]), ValueError, "must be even"),
        (lambda: ks.rope(X, style="gptj"), ValueError, "must be 'neox' or 'interleaved'"),
        (lambda: ks.rope(X, theta=0), ValueError, "theta is 0.0"),
        (lambda: ks.rope(X, np.zeros(3)), TypeError, "must be int32 or int64"),
        (lambda: ks.rope(X, np.arange(4)), ValueError, r"must be \(3,\) or \(2, 3\)"),
        (lambda: ks.rope(X[0], np.zeros((3, 3), int)), ValueError, r"must be \(3,\)$"),
        (lambda: ks.rope(X, torch.arange(3)), TypeError, "of one kind"),
    ],
)
def test_refused(call, error, text):
    with pytest.raises(error, match=text):
        call()
