"""Q4_0 times Q8_1: every rung gives d_w (d_a sumi - 8 s_a), also where s_a has overflowed."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kernelsteps as ks
from kernelsteps.bench.suites import w4a8
from kernelsteps.ops.linear import layer, w4a8_ladder
from kernelsteps.ops.linear.w4a8_ladder import DP4A, LADDER, MMA, NAIVE, PACK_TOKENS, WGMMA
from kernelsteps.runtime import dtypes, gpu, nvrtc
from kernelsteps.runtime.kernel import from_course
from tests.ops.linear.test_linear import require, whole_weights
from tests.ops.test_compilation import CARDS, assert_in_registers, compiler_for
from tests.quant.test_tensor import REAL
from tests.support import (
    A100,
    H100,
    T4,
    V100,
    assert_equal,
    compiler_of,
    exact,
    small_integers,
    torch_device,
)

every_rung = pytest.mark.parametrize("rung", LADDER, ids=lambda rung: rung.name)
every_tiling = pytest.mark.parametrize(
    ("rung", "tiling"), [pytest.param(r, one, id=str(one)) for r in LADDER for one in r.tilings]
)


def whole_tokens(shape, dtype="float32"):
    """Activations that Q8_1 holds exactly, sums and all, with a power of two for each scale."""
    blocks = small_integers((*shape[:-1], shape[-1] // 32, 32), "float32")
    blocks[..., 5] = 127
    exponents = np.random.default_rng(3).integers(-2, 0, (*blocks.shape[:-1], 1))
    return np.ldexp(blocks, exponents).reshape(shape).astype(dtypes.parse("", dtype).numpy)


def formula(x, w):
    """Block by block in float64, as the lesson writes it."""
    a, b = x.data.reshape(x.shape[0], -1, 36), w.data.reshape(w.shape[0], -1, 18)
    d_a, s_a = np.moveaxis(a[..., :4].copy().view(np.float16).astype(float), -1, 0)[:, :, None]
    d_w = b[..., :2].copy().view(np.float16)[..., 0].astype(float)
    codes = np.concatenate([b[..., 2:] & 15, b[..., 2:] >> 4], -1).astype(int)
    sumi = np.einsum("mbi,nbi->mnb", a[..., 4:].view(np.int8).astype(int), codes)
    return (d_w * (d_a * sumi - 8 * s_a)).sum(-1)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("rung", "dtype"), [pytest.param(r, t, id=f"{r.name}-{t}") for r in LADDER for t in r.types]
)
def test_random_values_are_within_their_bound(rung, dtype):
    require(rung)
    verdict = w4a8.W4A8Problem((1, 1, 32), dtype).check(rung.name)
    assert verdict.passed, verdict.detail


@every_rung
def test_it_uses_the_sum_that_is_stored(rung):
    require(rung)
    x, w = np.random.default_rng(0).standard_normal((5, 576), np.float32), ks.quantize(REAL, "q4_0")
    results = []
    for block_sum in ("original", "quantized"):
        blocks = ks.quantize(x, "q8_1", block_sum=block_sum)
        results.append(ks.linear(blocks, w, kernel=rung.name))
        assert results[-1].dtype == np.float32
        np.testing.assert_allclose(results[-1], formula(blocks, w), atol=2e-5)
    assert np.abs(results[0] - results[1]).max() > 1e-2
    assert_equal(ks.linear(x, w, activations="q8_1", kernel=rung.name), results[0])


@pytest.mark.thorough
@every_rung
@given(st.integers(1, 20), st.integers(1, 150), st.integers(1, 12), st.booleans(), st.booleans())
def test_any_shape(rung, m, n, blocks, prepare, on_the_way):
    require(rung)
    (weights, q), x = whole_weights(n, 32 * blocks), whole_tokens((m, 32 * blocks))
    bias, w = small_integers(n, "float32", 2), q.prepare() if prepare else q
    operand = x if on_the_way else ks.quantize(x, "q8_1")
    result = ks.linear(operand, w, bias, activations="q8_1", kernel=rung.name)
    assert_equal(result, exact(x, weights.T) + bias)


@pytest.mark.thorough
@every_tiling
def test_every_tiling(rung, tiling):
    require(rung)
    forced = dataclasses.replace(rung, tiling=lambda shape, card: tiling)
    m, n, k = tiling.tokens + 3, tiling.rows + 20, 2208
    (weights, q), x = whole_weights(n, k), whole_tokens((m, k))
    result = ks.linear(x, q.prepare(), activations="q8_1", kernel=forced)
    assert_equal(result, exact(x, weights.T))


@pytest.mark.thorough
@every_tiling
def test_no_tiling_spills_or_serializes(rung, tiling):
    options = dataclasses.replace(rung, tiling=lambda shape, card: tiling).options((1, 1, 32), H100)
    for output in ("-DOUTPUT=float", "-DOUTPUT=__half"):
        compiler = compiler_of(13)
        kernel = from_course(rung.file, rung.name, compiler, "sm_90a", (output, *options))
        assert "Potential Performance Loss" not in kernel.log
        assert_in_registers(kernel)
        if rung is WGMMA:  # with fewer at the start, the consumers' claim would hang
            assert kernel.resources.registers == 168


@pytest.mark.thorough
@pytest.mark.parametrize("other", CARDS, ids=lambda other: other.architecture)
def test_the_kernels_compile_for_every_card(other):
    for compiler in {compiler_for(other), nvrtc.find((12,))}:
        for rung in (PACK_TOKENS, *LADDER):
            if not rung.refuses(dtypes.FLOAT16, other):
                needed = rung.expressions
                kernel = from_course(rung.file, rung.name, compiler, other.architecture, (), needed)
                assert "warning #" not in kernel.log
                assert_in_registers(kernel)


@pytest.mark.thorough
@every_rung
@pytest.mark.parametrize("block_sum", ["original", "quantized", None])
@pytest.mark.parametrize("value", [2048, -2048, 60000])
def test_a_sum_beyond_float16(rung, block_sum, value):
    require(rung)
    x = np.zeros((3, 96), np.float16)
    x[1, 32:64], x[2] = value, 1
    w = ks.quantize(np.full((20, 96), 1 / 64, np.float32), "q4_0")
    operand = ks.quantize(x, "q8_1", block_sum=block_sum) if block_sum else x
    y = ks.linear(operand, w, activations="q8_1", kernel=rung.name)
    np.testing.assert_allclose(y, np.repeat([[0], [value / 2], [1.5]], 20, 1), rtol=1e-3)


@every_rung
def test_zero_blocks_are_zero_and_a_bad_block_spoils_only_its_token(rung):
    require(rung)
    x, weights = REAL[:4, :96].copy(), REAL[:20, :96].copy()
    x[1] = weights[7] = 0
    x[2, 70] = np.nan
    y = ks.linear(x, ks.quantize(weights, "q4_0"), activations="q8_1", kernel=rung.name)
    assert np.isnan(y[2]).all()
    assert np.isfinite(y := np.delete(y, 2, axis=0)).all()
    assert not y[1].any() and not y[:, 7].any() and y[0, 0]


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_leading_axes_and_the_librarys_choice(dtype):
    weights, q = whole_weights(45, 96)
    for w in (q, q.prepare()):
        for leading in ((), (3,), (2, 3), (9, 8), (0, 2)):
            x = whole_tokens((*leading, 96), dtype)
            on_the_way = ks.linear(x, w, activations="q8_1")
            assert on_the_way.dtype == x.dtype
            assert_equal(on_the_way, exact(x, weights.T))
            assert_equal(ks.linear(ks.quantize(x, "q8_1"), w), exact(x, weights.T))


def test_no_weights_at_all():
    for n, k in ((0, 32), (4, 0)):
        q, x = ks.quantize(np.ones((n, k), np.float32), "q4_0"), np.ones((3, k), np.float32)
        assert_equal(ks.linear(ks.quantize(x, "q8_1"), q, np.ones(n, "f4")), np.ones((3, n)))


@every_rung
def test_blocks_at_an_odd_address_or_with_gaps(rung):
    require(rung)
    values = torch.tensor(REAL, device=torch_device())
    x, w = ks.quantize(values[:5], "q8_1"), ks.quantize(values, "q4_0")
    fresh = ks.linear(x, w, kernel=rung.name)
    shifted = x.data.new_empty(x.nbytes + 2)[2:].view(x.data.shape).copy_(x.data)
    for data in (shifted, x.data.T.contiguous().T):
        moved = ks.QuantizedTensor.from_bytes(data, "q8_1", x.shape)
        assert torch.equal(ks.linear(moved, w, kernel=rung.name), fresh)
        assert torch.equal(ks.dequantize(moved), ks.dequantize(x))


@every_rung
def test_more_tokens_than_a_grid_has_rows(rung, monkeypatch):
    require(rung)
    monkeypatch.setattr(layer, "MAX_GRID", (None, 1))
    (weights, q), x = whole_weights(5, 64), whole_tokens((131 if rung.packed else 3, 64))
    assert_equal(ks.linear(ks.quantize(x, "q8_1"), q, kernel=rung.name), exact(x, weights.T))


@pytest.mark.parametrize(
    ("tokens", "n", "packed", "on", "expected"),
    [
        (1, 4096, True, H100, MMA),
        (1, 4096, False, H100, DP4A),
        (64, 4096, True, H100, MMA),
        (128, 14336, True, H100, WGMMA),
        (512, 4096, False, H100, WGMMA),
        (512, 4096, True, A100, MMA),
        (8, 4096, True, T4, MMA),
        (8, 4096, True, V100, DP4A),
    ],
)
def test_dispatch(tokens, n, packed, on, expected):
    assert w4a8_ladder.choose((tokens, n, 4096), packed, on) is expected


ON_THE_WAY = {"activations": "q8_1"}


@pytest.mark.parametrize(
    ("x_format", "w_format", "options", "error", "text"),
    [
        ("q4_0", "q8_1", {}, TypeError, "x is in q4_0, but activations must be"),
        ("q8_0", "q4_0", {}, TypeError, "x is in q8_0"),
        ("q8_1", "q8_0", {}, TypeError, "w is in q8_0, but q8_1 activations need weights in q4_0"),
        ("q8_1", None, {}, TypeError, "w is dense"),
        (None, None, ON_THE_WAY, TypeError, "w is dense"),
        (None, "q4_1", ON_THE_WAY, TypeError, "w is in q4_1"),
        (None, "q8_1", {}, TypeError, "w is in q8_1, which is for activations"),
        (None, "q4_0", {"activations": "int8"}, ValueError, "'int8', but must be None or 'q8_1'"),
        (None, "q4_0", {"kernel": "w4a8_mma"}, TypeError, "pass activations='q8_1'"),
        ("q8_1", "q4_0", {"kernel": "w4a16_warp"}, TypeError, r"choose from rungs\('w4a8'\)"),
        ("q8_1", "q4_0", {"bias": np.ones(64, "f2")}, TypeError, "float32 and bias is float16"),
    ],
)
def test_refused(x_format, w_format, options, error, text):
    x, w = (ks.quantize(REAL, form) if form else REAL for form in (x_format, w_format))
    with pytest.raises(error, match=text):
        ks.linear(x, w, **options)


def test_blocks_of_another_length_are_refused():
    with pytest.raises(ValueError, match=r"x is \(64, 288\) and w is \(64, 576\)"):
        ks.linear(ks.quantize(REAL[:, :288], "q8_1"), ks.quantize(REAL, "q4_0"))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("rung", "file", "old", "new"),
    [
        (NAIVE, NAIVE.file, " - 8 * a.sum()", ""),
        (NAIVE, NAIVE.file, "a.sum()", "float(a.s)"),
        (NAIVE, NAIVE.file, "a.sum()", "fminf(a.s, 65504)"),
        (NAIVE, NAIVE.file, "a.sum()", "float(a.d) * a.sum_of_codes()"),
        (DP4A, DP4A.file, "a.word(i + 4)", "a.word(i)"),
        (MMA, PACK_TOKENS.file, "0x5140", "0x5410"),
    ],
)
def test_a_broken_kernel_fails_its_check(edit, rung, file, old, new):
    require(rung)
    edit(file, old, new)
    assert not w4a8.W4A8Problem((1, 1, 32), dtypes.FLOAT16).check(rung.name).passed


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 64, 1200])
def test_a_chain_in_a_graph_sees_each_layers_input(tokens):
    """Each layer permutes its input within blocks, and all reuse the same scratch memory."""
    order = (torch.rand(64, 32).argsort() + 32 * torch.arange(64)[:, None]).flatten().cuda()
    weights = torch.eye(2048, device="cuda")[order]
    x = torch.zeros(tokens, 2048, device="cuda")

    def chain():
        prepared, y = ks.quantize(weights, "q4_0").prepare(), x
        for _ in range(20):
            y = ks.linear(y, prepared, activations="q8_1")
        return y

    chain()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = chain()
    for _ in range(20):
        x.random_(-30, 30)[:, ::32] = 127
        graph.replay()
        expected = x
        for _ in range(20):
            expected = expected[:, order]
        assert torch.equal(y, expected)


@pytest.mark.gpu
@every_rung
def test_the_card_agrees_with_the_simulator_on_cupy_arrays(rung):
    require(rung)
    x, w = (gpu.cupy().asarray(rows) for rows in (REAL[:9], REAL))
    results = []
    for backend in ("gpu", "sim"):
        with ks.use_backend(backend):
            y = ks.linear(x, ks.quantize(w, "q4_0"), activations="q8_1", kernel=rung.name)
        results.append(y.get())
    np.testing.assert_allclose(*results, atol=1e-5)
