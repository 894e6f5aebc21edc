"""ks.linear gives the right answer on every rung, tiling, format and shape."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kernelsteps as ks
from kernelsteps.bench.suites import w4a16
from kernelsteps.ops.linear import launch, w4a16_ladder
from kernelsteps.ops.linear.persistent import PERSISTENT
from kernelsteps.ops.linear.ring import RING
from kernelsteps.ops.linear.w4a16_ladder import LADDER, MMA, WARP, WGMMA
from kernelsteps.quant import encodings, ggml
from kernelsteps.runtime import dtypes, gpu, nvrtc
from kernelsteps.runtime.kernel import from_course
from tests.ops.test_compilation import CARDS, assert_in_registers, compiler_for
from tests.quant.test_tensor import REAL
from tests.support import (
    A100,
    H100,
    T4,
    V100,
    assert_equal,
    card,
    compiler_of,
    exact,
    small_integers,
    torch_device,
)

every_rung = pytest.mark.parametrize("rung", LADDER, ids=lambda rung: rung.name)
TILINGS = [(rung, one) for rung in LADDER for one in rung.tilings]
every_tiling = pytest.mark.parametrize(
    ("rung", "tiling"), [pytest.param(*pair, id=str(pair[1])) for pair in TILINGS]
)


def require(rung, dtype="float16"):
    if reason := rung.refuses(dtypes.parse("test", dtype), card()):
        pytest.skip(reason)


def whole_weights(n, k, form="q4_0", seed=1):
    """Weights that the format holds exactly, with a different power of two for each scale."""
    draw = np.random.default_rng(seed).integers
    blocks = draw(-7, 8, (n, k // 32, 32)).astype(np.float32)
    if form == "mxfp4":
        blocks = np.where(np.isin(abs(blocks), (5, 7)), 0, blocks)  # it has no 5 and no 7
    ends = {"q8_0": (-127, 0), "q5_0": (-16, 15), "q5_1": (-16, 15), "mxfp4": (-6, 4)}
    blocks[..., :2] = ends.get(form, (-8, 7))
    weights = np.ldexp(blocks, draw(-2, 1, (n, k // 32, 1))).reshape(n, k)
    return weights, ks.quantize(weights, form)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("rung", "dtype"), [pytest.param(r, t, id=f"{r.name}-{t}") for r in LADDER for t in r.types]
)
def test_random_values_are_within_their_bound(rung, dtype):
    require(rung, dtype)
    verdict = w4a16.W4A16Problem((1, 1, 32), dtype).check(rung.name)
    assert verdict.passed, verdict.detail


@pytest.mark.thorough
@every_rung
@given(st.integers(1, 20), st.integers(1, 150), st.integers(1, 12), st.booleans())
def test_any_shape(rung, m, n, blocks, prepare):
    require(rung)
    (weights, q), x = whole_weights(n, 32 * blocks), small_integers((m, 32 * blocks), "float16")
    bias = small_integers(n, "float16", 2)
    result = ks.linear(x, q.prepare() if prepare else q, bias, kernel=rung.name)
    assert_equal(result, exact(x, weights.T) + bias)


@pytest.mark.thorough
@every_tiling
def test_every_tiling(rung, tiling):
    require(rung)
    forced = dataclasses.replace(rung, tiling=lambda shape, card: tiling)
    m, n, k = tiling.tokens + 3, tiling.rows + 20, 4256
    (weights, q), x = whole_weights(n, k), small_integers((m, k), "float16")
    assert_equal(ks.linear(x, q.prepare(), kernel=forced), exact(x, weights.T))


@pytest.mark.thorough
@every_tiling
def test_no_tiling_spills_or_serializes(rung, tiling):
    forced = dataclasses.replace(rung, tiling=lambda shape, card: tiling)
    # A code book's values are longer to decode, and more so in bfloat16.
    for dtype, form in (*((one, "q4_0") for one in rung.types), (dtypes.BFLOAT16, "nf4")):
        decoder = encodings.ENCODINGS[form].decoder(dtype)
        options = *decoder, f"-DELEMENT={dtype.c_name}", *forced.options((1, 1, 32), H100)
        kernel = from_course(
            rung.file, rung.name, compiler_of(13), "sm_90a", options, rung.expressions
        )
        assert "Potential Performance Loss" not in kernel.log
        assert_in_registers(kernel)
        if rung is WGMMA:
            assert tiling.blocks * (kernel.constants["sizeof(Shared)"] + 1024) <= 228 * 1024
        if tiling.tokens >= 128:  # with fewer at the start, the consumers' claim would hang
            assert kernel.resources.registers == 65536 // kernel.constants["kThreads"] // 8 * 8


@pytest.mark.thorough
@pytest.mark.parametrize("other", CARDS, ids=lambda other: other.architecture)
def test_the_kernels_compile_for_every_card(other):
    for compiler in {compiler_for(other), nvrtc.find((12,))}:
        for rung in (ggml.QUANTIZE, ggml.DEQUANTIZE, ggml.REPACK):
            assert_in_registers(from_course(rung.file, rung.name, compiler, other.architecture))
        for rung in (rung for rung in LADDER if not rung.refuses(dtypes.FLOAT16, other)):
            options = "-DELEMENT=__half", *rung.options((1, 4096, 4096), other)
            kernel = from_course(
                rung.file, rung.name, compiler, other.architecture, options, rung.expressions
            )
            assert "warning #" not in kernel.log
            assert_in_registers(kernel)


@pytest.mark.thorough
@pytest.mark.parametrize("form", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "mxfp4", None])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_every_format_and_type_with_leading_axes(form, dtype):
    if dtype == "bfloat16":
        require(MMA, dtype)
    weights, q = whole_weights(45, 96, form or "q4_0")
    bias = small_integers(45, dtype, 2)
    for w in (q, q.prepare()) if form else [weights.astype(bias.dtype)]:
        for leading in ((), (3,), (2, 3), (4, 5), (0, 2)):
            x = small_integers((*leading, 96), dtype)
            result = ks.linear(x, w, bias)
            assert result.dtype == x.dtype
            assert_equal(result, exact(x, weights.T) + bias.astype(float))


@every_rung
def test_views_and_misaligned_arrays(rung):
    require(rung)
    q = ks.quantize(torch.tensor(REAL, device=torch_device()), "q4_0")
    x, bias = (torch.randn(size, device=torch_device()).half() for size in ((5, 576), 64))

    def shifted(array):
        return array.new_empty(array.numel() + 1)[1:].view(array.shape).copy_(array)

    fresh = ks.linear(x, q, bias, kernel=rung.name)
    assert w4a16.expect(x, w4a16.reference_weights(q.data), bias).judge(fresh).passed
    moved = ks.QuantizedTensor.from_bytes(shifted(q.data), "q4_0", q.shape)
    for odd_x, odd_bias in (
        (shifted(x), shifted(bias)),
        (x.T.contiguous().T, bias.repeat(2, 1).T.contiguous()[:, 0]),
    ):
        assert torch.equal(ks.linear(odd_x, moved, odd_bias, kernel=rung.name), fresh)


@every_rung
def test_zero_blocks_are_zero_and_a_bad_block_spoils_only_its_row(rung):
    require(rung)
    weights = np.zeros((20, 96), np.float32)
    weights[7, 70] = np.nan
    q = ks.quantize(weights, "q4_0", check=False)
    y = ks.linear(np.ones((2, 96), np.float16), q, kernel=rung.name)
    assert np.isnan(y[:, 7]).all()
    assert not np.delete(y, 7, axis=1).any()


def test_a_weight_beyond_float16_is_right_or_infinite_but_never_cut_short():
    weights = np.zeros((3, 64), np.float32)
    weights[:, 0] = 2**17
    q = ks.quantize(weights, "q4_0").prepare()
    for tokens in (1, 70):
        y = ks.linear(np.full((tokens, 64), 2**-10, np.float16), q)
        assert (y == (128 if tokens == 1 else np.inf)).all()


def test_no_weights_at_all():
    for n, k in ((0, 32), (4, 0)):
        q, bias = ks.quantize(np.ones((n, k), np.float16), "q4_0"), np.ones(n, np.float16)
        assert_equal(ks.linear(np.ones((3, k), np.float16), q.prepare(), bias), np.ones((3, n)))


def test_expanded_weights_come_a_slab_at_a_time(monkeypatch):
    monkeypatch.setattr(launch, "EXPANDED_BYTES", 1)
    (weights, q), x = whole_weights(600, 32, "q8_0"), small_integers((9, 32), "float16")
    bias = small_integers(600, "float16", 2)
    assert_equal(ks.linear(x, q, bias), exact(x, weights.T) + bias)


@pytest.mark.parametrize(
    ("tokens", "n", "packed", "on", "expected"),
    [
        (1, 4096, True, H100, MMA),
        (1, 4096, False, H100, WARP),
        (1, 14336, True, H100, RING),
        (16, 2048, True, H100, MMA),
        (16, 4096, True, H100, RING),
        (17, 4096, True, H100, PERSISTENT),
        (2048, 4096, False, H100, PERSISTENT),
        (2048, 50257, True, H100, WGMMA),
        (64, 4096, True, T4, MMA),
        (2048, 4096, True, A100, None),
        (1, 4096, True, V100, WARP),
    ],
)
def test_dispatch(tokens, n, packed, on, expected):
    shape = tokens, n, 4096
    assert w4a16_ladder.choose(shape, dtypes.FLOAT16, ggml.Q4_0, packed, on) is expected


X = np.ones((2, 576), np.float16)


@pytest.mark.parametrize(
    ("x", "form", "options", "error", "text"),
    [
        (X[:, :64], "q4_0", {}, ValueError, r"x is \(2, 64\) and w is \(64, 576\)"),
        (X, "q4_0", {"bias": X[0]}, ValueError, r"bias is \(576,\).*must be \(64,\)"),
        (X, "q4_0", {"bias": REAL[:, 0]}, TypeError, "bias is float32"),
        (X.astype("i1"), "q4_0", {}, TypeError, "x is int8"),
        (torch.ones(576), "q4_0", {}, TypeError, "of one kind"),
        (X, "q4_0", {"kernel": "w4a16_wrap"}, ValueError, "Did you mean w4a16_warp"),
        (X, "int8", {"kernel": "w4a16_mma"}, TypeError, "nf4 or fp4, not int8"),
        (X.astype("f4"), "q4_0", {"kernel": "w4a16_mma"}, TypeError, "not float32"),
        (X.astype("f4"), None, {"kernel": "w4a16_warp"}, TypeError, "w is dense"),
    ],
)
def test_refused(x, form, options, error, text):
    with pytest.raises(error, match=text):
        ks.linear(x, ks.quantize(REAL, form) if form else REAL, **options)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("common/include/quant/packed.cuh", "kMagic | 0x00080008", "kMagic | 0x00080007"),
        (MMA.file, "i < 2 ? d.x : d.y", "d.x"),
        (MMA.file, "bias ? float(bias[row]) : 0.0f", "0"),
    ],
)
def test_a_broken_kernel_fails_its_check(edit, file, old, new):
    require(MMA)
    edit(file, old, new)
    assert not w4a16.W4A16Problem((1, 1, 32), dtypes.FLOAT16).check(MMA.name).passed


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 64, 300])
def test_a_chain_in_a_graph_sees_each_layers_input_and_fresh_weights(tokens):
    """Each layer permutes its input, with weights that are quantized and repacked just before."""
    order = torch.randperm(2048, device="cuda")
    weights = torch.eye(2048, device="cuda")[order]
    x = torch.randn(tokens, 2048, device="cuda").half()

    def chain():
        prepared, y = ks.quantize(weights, "q4_0").prepare(), x
        for _ in range(20):
            y = ks.linear(y, prepared)
        return y

    chain()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = chain()
    for _ in range(20):
        expected = x.normal_()
        weights.copy_(weights[shuffle := torch.randperm(2048, device="cuda")])
        order = order[shuffle]
        graph.replay()
        for _ in range(20):
            expected = expected[:, order]
        assert torch.equal(y, expected)


@pytest.mark.gpu
@every_rung
def test_the_card_agrees_with_the_simulator_on_cupy_arrays(rung):
    require(rung)
    (weights, _), x = whole_weights(200, 2048), small_integers((9, 2048), "float16")
    q = ks.quantize(gpu.cupy().asarray(weights), "q4_0").prepare()
    for backend in ("gpu", "sim"):
        with ks.use_backend(backend):
            y = ks.linear(gpu.cupy().asarray(x), q, kernel=rung.name)
        assert_equal(y.get(), exact(x, weights.T))


@pytest.mark.gpu
def test_more_tokens_than_a_grid_has_rows():
    (weights, q), x = whole_weights(4, 32), small_integers((70_000, 32), "float16")
    assert_equal(ks.linear(x, q, kernel=WARP.name), exact(x, weights.T))
