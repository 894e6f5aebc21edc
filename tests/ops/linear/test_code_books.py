"""ks.linear on weights that are codes into a code book."""

import numpy as np
import pytest
import torch

import kernelsteps as ks
from kernelsteps.ops.linear import api, expanding, launch, w4a16_ladder
from kernelsteps.runtime import dtypes
from kernelsteps.runtime.call import watching
from tests.support import H100, card, normal, torch_device

FAST = [w4a16_ladder.MMA, w4a16_ladder.WGMMA]
ROUNDING = {"float32": 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8}


def require(rung, dtype):
    if reason := rung.refuses(dtypes.parse("test", dtype), card()):
        pytest.skip(reason)


def assert_product(y, x, q, bias=0):
    """A weight is rounded at most three times, and the result once."""
    x, w = x.astype(np.float64), ks.dequantize(q).astype(np.float64)
    exact, unit = x @ w.T + np.float64(bias), ROUNDING[y.dtype.name]
    bound = unit * (abs(exact) + 6 * np.sqrt(x**2 @ w.T**2)) + 2.0**-20 * (abs(x) @ abs(w.T))
    assert (abs(y.astype(np.float64) - exact) <= bound).all()


@pytest.mark.thorough
@pytest.mark.parametrize("rung", FAST, ids=lambda rung: rung.name)
@pytest.mark.parametrize(("form", "dtype"), [("nf4", "float16"), ("fp4", "bfloat16")])
def test_every_code_in_every_place(rung, form, dtype):
    require(rung, dtype)
    data = np.random.default_rng(0).integers(0, 256, 35 * 32, np.uint8)
    scales = np.float32(2) ** np.arange(-3, 4, dtype=np.float32).repeat(5)
    q = ks.QuantizedTensor.from_bytes(data, form, (35, 64), scales=scales)
    y = ks.linear(np.eye(64).astype(dtypes.parse("test", dtype).numpy), q, kernel=rung.name)
    np.testing.assert_array_equal(y.T, ks.dequantize(q, dtype))


@pytest.mark.thorough
@pytest.mark.parametrize("rung", FAST, ids=lambda rung: rung.name)
@pytest.mark.parametrize("options", [{}, {"nested": True}, {"block_size": 256}], ids=str)
def test_a_ragged_layer_with_a_bias(rung, options):
    require(rung, "float16")
    x, bias = normal((3, 320), "float16"), normal(37, "float16", 2)
    q = ks.quantize(normal((37, 320), "float32", 1), "nf4", **options).prepare()
    assert_product(ks.linear(x, q, bias, kernel=rung.name), x, q, bias)


@pytest.mark.parametrize("rung", FAST, ids=lambda rung: rung.name)
@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_bfloat16_keeps_scales_beyond_float16(rung, size):
    require(rung, "bfloat16")
    x, q = normal((64, 64), "bfloat16"), ks.quantize(normal((16, 64), "float32", 1) * size, "fp4")
    assert_product(ks.linear(x, q, kernel=rung.name), x, q)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("form", "options", "k", "dtype"),
    [
        ("nf4", {"nested": True}, 64, "float32"),
        ("nf4", {"block_size": 32}, 64, "float16"),
        ("fp4", {"block_size": 4096, "nested": True}, 77, "float16"),
        ("nf4", {"code": range(-8, 8), "scaled": False}, 64, "float16"),
        ("dynamic8", {}, 77, "float16"),
        ("int8", {}, 77, "float16"),
    ],
)
def test_other_weights_are_expanded_a_slab_at_a_time(form, options, k, dtype, monkeypatch):
    monkeypatch.setattr(launch, "EXPANDED_BYTES", 1)
    x, q = normal((2, k), dtype), ks.quantize(normal((300, k), dtype, 1), form, **options)
    with watching() as launches:
        y = ks.linear(x, q.prepare())
    assert sum(one.kernel.name.startswith("dequantize") for one in launches) >= 2
    assert_product(y, x, q)


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("options", [{}, {"nested": True, "block_size": 256}], ids=str)
@pytest.mark.parametrize("form", ["nf4", "fp4"])
def test_tiles_give_the_same_bits_as_plain_codes(form, options, dtype):
    q = ks.quantize(normal((27, 576), "float32"), form, **options)
    prepared = q.prepare()
    with watching() as launches:
        values = ks.dequantize(prepared, dtype)
    assert [one.kernel.name for one in launches] == ["dequantize_code_tiles"]
    assert values.tobytes() == ks.dequantize(q, dtype).tobytes()


@pytest.mark.thorough
def test_many_tokens_expand_the_tiles_in_equal_slabs(monkeypatch):
    require(w4a16_ladder.WGMMA, "float16")
    monkeypatch.setattr(w4a16_ladder, "choose", lambda *_: w4a16_ladder.WGMMA)
    monkeypatch.setattr(expanding, "pays", lambda *_: True)
    monkeypatch.setattr(launch, "EXPANDED_BYTES", 768 * 64 * 2)
    x, bias = normal((20, 64), "float16"), normal(1000, "float16", 2)
    q = ks.quantize(normal((1000, 64), "float32", 1), "nf4").prepare()
    with watching() as launches:
        y = ks.linear(x, q, bias)
    assert [one.kernel.name for one in launches[::2]] == ["dequantize_code_tiles"] * 2
    assert [one.grid[0] for one in launches[::2]] == [512 // 16, 496 // 16]
    assert_product(y, x, q, bias)


@pytest.mark.parametrize(
    ("shape", "form", "expands"),
    [
        ((2048, 14336, 4096), "nf4", False),  # only w4a16_wgmma is slow enough, with its ragged N
        ((256, 14335, 4096), "nf4", False),
        ((2048, 14335, 4096), "nf4", True),
        ((2048, 3583, 18944), "fp4", True),
        ((2048, 255, 256), "nf4", False),  # a second launch would cost more than it saves
        ((2048, 14335, 4096), "q4_0", False),
    ],
)
def test_when_the_weights_are_expanded(shape, form, expands):
    q = ks.quantize(normal((16, 64), "float32"), form)
    assert (api._choose(shape, dtypes.FLOAT16, q, False, H100) is None) == expands


def test_prepared_weights_take_one_launch():
    require(w4a16_ladder.MMA, "float16")
    q = ks.quantize(normal((37, 320), "float32"), "nf4", nested=True).prepare()
    with watching() as launches:
        ks.linear(normal((3, 320), "float16"), q)
    assert [one.kernel.name for one in launches] == ["w4a16_mma"]


def test_a_rung_says_why_it_cannot_take_the_weights():
    x, w = normal((1, 96), "float16"), normal((4, 96), "float16")
    with pytest.raises(TypeError, match="w4a16_warp takes ggml's formats, not nf4"):
        ks.linear(x, ks.quantize(w, "nf4"), kernel="w4a16_warp")
    with pytest.raises(TypeError, match="only if K and the block size are multiples of 64"):
        ks.linear(x, ks.quantize(w, "nf4"), kernel="w4a16_mma")


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("form", "options", "threshold"),
    [
        ("nf4", {"nested": True}, None),
        ("nf4", {"code": np.linspace(-1, 1, 16)}, None),
        ("int8", {}, 6),
    ],
)
def test_gradients_and_a_whole_graph(form, options, threshold):
    x = torch.from_numpy(normal((3, 320), "float16")).to(torch_device()).requires_grad_()
    w = torch.from_numpy(normal((37, 320), "float16", 1)).to(torch_device())
    q = ks.quantize(w, form, **options).prepare()

    def layer(x):
        return ks.linear(x, q, outlier_threshold=threshold)

    y = torch.compile(layer, fullgraph=True, backend="aot_eager")(x)
    assert torch.equal(y, layer(x.detach()))
    y.sum().backward()
    expected = ks.dequantize(q).sum(0).expand(3, -1)
    torch.testing.assert_close(x.grad.float(), expected, atol=0.02, rtol=2e-3)
