"""ggml's further formats on the fast rungs, against the gguf package."""

import dataclasses
import pickle

import numpy as np
import pytest
import torch

import kernelsteps as ks
from kernelsteps.bench.suites import w4a16
from kernelsteps.ops.linear import launch
from kernelsteps.ops.linear.w4a16_ladder import MMA, WGMMA
from kernelsteps.ops.small import decoder_steps
from kernelsteps.quant import ggml, tiles
from kernelsteps.runtime import backends, nvrtc
from kernelsteps.runtime.call import watching
from kernelsteps.runtime.dtypes import BFLOAT16, FLOAT16
from kernelsteps.runtime.kernel import from_course
from kernelsteps.runtime.spec import macro_options
from tests.ops.test_compilation import CARDS, assert_in_registers, compiler_for
from tests.quant.blocks import DECODED, random_blocks, random_matrix, read_by_gguf
from tests.support import numpy_type

QUICK = ("q4_k", "q6_k", "q8_0")
every_format = pytest.mark.parametrize(
    "form",
    [pytest.param(one, marks=() if one in QUICK else pytest.mark.thorough) for one in DECODED],
)
every_type = pytest.mark.parametrize(
    "dtype", [FLOAT16, pytest.param(BFLOAT16, marks=pytest.mark.thorough)], ids=str
)


def runnable(rung, dtype):
    if reason := rung.refuses(dtype, backends.card()):
        pytest.skip(reason)
    return rung.name


def columns(form, blocks):
    """So many blocks of 256, or an odd number of 32, which leaves half of a tile empty."""
    return 256 * blocks if ggml.FORMATS[form].block_size == 256 else 256 * blocks - 32


def assert_product(x, q, values, kernel=None):
    x, bias = (
        torch.from_numpy(one.astype("f4")).to(getattr(torch, x.dtype.name))
        for one in (x, values[:, 0])
    )
    q = ks.QuantizedTensor.from_bytes(torch.from_numpy(q.data), q.format, q.shape).prepare()
    verdict = w4a16.expect(x, torch.from_numpy(values), bias).judge(
        ks.linear(x, q, bias, kernel=kernel)
    )
    assert verdict.passed, verdict.detail


@every_format
def test_repacking_keeps_any_bytes(form):
    n, k = 19, columns(form, 2)
    data = np.random.default_rng(0).integers(0, 256, random_blocks(form, n, k).shape, np.uint8)
    prepared = ks.QuantizedTensor.from_bytes(data, form, (n, k)).prepare()
    assert prepared.nbytes == 2 * 8 * ggml.FORMATS[form].tile.nbytes
    for same in (prepared, pickle.loads(pickle.dumps(prepared))):
        np.testing.assert_array_equal(same.data, data)
    np.testing.assert_array_equal(ks.dequantize(prepared), read_by_gguf(data, form))


@every_format
@every_type
@pytest.mark.parametrize("rung", [MMA, WGMMA], ids=lambda rung: rung.name)
def test_each_weight_is_ggufs_rounded_once(form, dtype, rung):
    q, values = random_matrix(form, 21, 256)
    picked = np.random.default_rng(0).permutation(256)[: 16 if rung is MMA else 64]
    x = np.eye(256, dtype=numpy_type(dtype.name))[picked]
    y = ks.linear(x, q.prepare(), kernel=runnable(rung, dtype))
    np.testing.assert_array_equal(y, values.T[picked].astype(x.dtype))


@every_format
@every_type
@pytest.mark.parametrize("rung", [MMA, WGMMA], ids=lambda rung: rung.name)
def test_a_ragged_product(form, dtype, rung):
    q, values = random_matrix(form, 37, columns(form, 5))
    x = np.random.default_rng(1).normal(1, 2, (11, q.shape[1])).astype(numpy_type(dtype.name))
    assert_product(x, q, values, runnable(rung, dtype))


@pytest.mark.thorough
@pytest.mark.parametrize("form", ["q5_k", "q8_0"])
@pytest.mark.parametrize("rung", [MMA, WGMMA], ids=lambda rung: rung.name)
def test_every_size_of_tile(form, rung):
    q, values = random_matrix(form, 70, 1024)
    x = np.random.default_rng(1).standard_normal((19, 1024)).astype(np.float16)
    runnable(rung, FLOAT16)
    for tiling in {(one.tokens, one.rows): one for one in rung.tilings}.values():
        assert_product(x, q, values, dataclasses.replace(rung, tiling=lambda *_, t=tiling: t))


@pytest.mark.parametrize(("tokens", "on_hopper"), [(16, "w4a16_mma"), (17, "w4a16_persistent")])
def test_the_library_chooses_a_fast_rung(tokens, on_hopper):
    q = random_matrix("q4_k", 32, 256)[0].prepare()
    with watching(skip=True) as launches:
        ks.linear(np.ones((tokens, 256), np.float16), q)
    expected = MMA.name if WGMMA.refuses(FLOAT16, backends.card()) else on_hopper
    assert [one.kernel.name for one in launches] == [expected]


@every_type
def test_mxfp4_at_every_exponent_that_fits(dtype):
    """w4a16_wgmma scales these weights in 16 bits, where the least scales are subnormal or lost."""
    exponents = np.arange(141 if dtype == FLOAT16 else 253, dtype=np.uint8)
    data = np.tile(np.arange(17, dtype=np.uint8) * 15, (len(exponents), 1))
    data[:, 0] = exponents
    data = np.vstack([data, np.uint8([255, *[0] * 16])])  # what ggml makes of a tiny block
    q = ks.QuantizedTensor.from_bytes(data, "mxfp4", (len(data), 32))
    x = np.eye(32, dtype=numpy_type(dtype.name))
    y = ks.linear(x, q.prepare(), kernel=runnable(WGMMA, dtype))
    np.testing.assert_array_equal(y, read_by_gguf(data, "mxfp4").T.astype(x.dtype))


@pytest.mark.parametrize("d", [6e-8, 3e-6, 7.77e-5, 0.0123, -15.99])
def test_q6_k_is_rounded_once_at_any_scale(d):
    """w4a16_wgmma splits the scale into two float16 values, which may be subnormal."""
    data = random_blocks("q6_k", 64, 256)
    data[:, 208:] = np.float16([d]).view(np.uint8)
    q, x = ks.QuantizedTensor.from_bytes(data, "q6_k", (64, 256)), np.eye(256, dtype="f2")[::8]
    y = ks.linear(x, q.prepare(), kernel=runnable(WGMMA, FLOAT16))
    np.testing.assert_array_equal(y, read_by_gguf(data, "q6_k").T[::8].astype(np.float16))


def test_float32_expands_the_tiles_in_slabs(monkeypatch):
    monkeypatch.setattr(launch, "EXPANDED_BYTES", 1)
    q, values = random_matrix("q6_k", 300, 256)
    x = np.random.default_rng(1).standard_normal((2, 256), np.float32)
    np.testing.assert_allclose(ks.linear(x, q.prepare()), x @ values.T, atol=1e-4)


@pytest.mark.parametrize("form", ["q4_0", "q6_k"])
def test_a_repacked_table_gives_its_rows(form):
    q, values = random_matrix(form, 27, columns(form, 1))
    length = np.int32([5])
    x = decoder_steps.embed(q.prepare(), np.int32([26, 27, 3, -1]), length)
    np.testing.assert_array_equal(x[::2], values[[26, 3]])
    assert (np.isnan(x[1::2]).all(), length[0]) == (True, 9)


@pytest.mark.thorough
@pytest.mark.parametrize("card", [CARDS[1], CARDS[3]], ids=lambda card: card.architecture)
@pytest.mark.parametrize("form", DECODED)
def test_the_kernels_compile_without_spills(form, card):
    tile = ggml.FORMATS[form].tile
    specs = [ggml.REPACK_BLOCKS, ggml.DEQUANTIZE_TILES]
    specs += [rung for rung in (MMA, WGMMA) if not rung.refuses(FLOAT16, card)]
    options = *tiles.decoder_options(tile.decoder), *macro_options(ELEMENT=FLOAT16)
    compiler = nvrtc.find((12,)) if card.sm < 90 else compiler_for(card)
    for spec in specs:
        asked = "sizeof(Weights::Tile)", *spec.expressions
        kernel = from_course(spec.file, spec.name, compiler, card.architecture, options, asked)
        assert kernel.constants[asked[0]] == tile.nbytes
        assert "warning #" not in kernel.log
        assert_in_registers(kernel)
