"""NF4, FP4 and the dynamic 8-bit map, against a plain reference and against bitsandbytes."""

import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kernelsteps as ks
from kernelsteps.quant import code_books
from tests.support import normal, numpy_type, torch_device

FORMATS = ["nf4", "fp4", "dynamic8"]
every_format = pytest.mark.parametrize("form", FORMATS)


@pytest.fixture(scope="module")
def upstream():
    return pytest.importorskip("bitsandbytes.functional")


def codes_of(q):
    data = np.asarray(q.data).ravel()
    pairs = data if len(q.code) == 256 else np.stack([data >> 4, data & 15], 1).ravel()
    return pairs[: int(np.prod(q.shape))]


def assert_nearest(q, x):
    """Each scale is its block's largest magnitude, and no value of the book is nearer."""
    flat = x.astype(np.float32).ravel()
    blocks = np.pad(flat, (0, -flat.size % q.block_size)).reshape(-1, q.block_size)
    np.testing.assert_array_equal(q.scales, abs(blocks).max(1))
    scale = q.scales.repeat(q.block_size)[: flat.size]
    ratio = flat.astype(np.float64) / np.where(scale, scale, 1)
    least = abs(ratio[:, None] - q.code).min(1)
    assert (abs(ratio - q.code[codes_of(q)]) <= least + 3e-7 * abs(ratio)).all()
    np.testing.assert_array_equal(ks.dequantize(q).ravel(), q.code[codes_of(q)] * scale)


def test_the_code_books_are_those_of_bitsandbytes(upstream):
    for ours, theirs in (
        (code_books.NF4, upstream.get_4bit_type("nf4", "cpu")),
        (code_books.FP4, upstream.get_4bit_type("fp4", "cpu")),
        (code_books.DYNAMIC8, upstream.create_dynamic_map()),
        (code_books.UNSIGNED_DYNAMIC8, upstream.create_dynamic_map(signed=False)),
    ):
        np.testing.assert_array_equal(ours.values, theirs)


@pytest.mark.thorough
@pytest.mark.parametrize("size", [32, 64, 128, 256, 512, 1024, 2048, 4096])
@pytest.mark.parametrize("form", ["nf4", "dynamic8"])
def test_every_block_size_with_a_short_last_block(form, size):
    x = normal((7, 1299), "float32") * np.float32(10.0) ** np.arange(-3, 4, dtype="f4")[:, None]
    assert_nearest(ks.quantize(x, form, block_size=size), x)


@pytest.mark.thorough
@every_format
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_every_type_both_ways(form, dtype):
    x = normal((3, 5, 77), dtype).swapaxes(0, 2)
    assert_nearest(q := ks.quantize(x, form), x)
    assert (q.format, q.shape, q.block_size) == (form, x.shape, 4096 if "8" in form else 64)
    rounded = ks.dequantize(q).astype(numpy_type(dtype))
    np.testing.assert_array_equal(ks.dequantize(q, dtype), rounded)


@pytest.mark.thorough
@given(st.sampled_from(FORMATS), st.lists(st.integers(0, 40), max_size=3), st.integers(-30, 30))
def test_any_shape_and_magnitude(form, shape, power):
    x = np.asarray(normal(shape, "float32") * np.float32(10.0**power))
    assert_nearest(ks.quantize(x, form), x)


def test_a_block_of_threads_takes_several_chunks(monkeypatch):
    monkeypatch.setattr("kernelsteps.quant.blockwise._BLOCKS_AN_SM", 1)
    x = normal(4096 * ks.runtime.backends.card().multiprocessors + 5000, "float16")
    assert_nearest(ks.quantize(x, "nf4", block_size=4096), x)


@pytest.mark.parametrize("form", ["nf4", "fp4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("count", [64 * 512, 1001])
def test_the_bytes_are_those_of_bitsandbytes(upstream, form, dtype, count):
    x = torch.from_numpy(normal(count, "float32")).to(torch_device(), dtype)
    data, state = upstream.quantize_4bit(x, quant_type=form, blocksize=64)
    q = ks.quantize(x, form)
    assert torch.equal(q.scales, state.absmax)
    assert q.data.shape == data.shape
    if form == "nf4":
        assert torch.equal(q.data, data)
    theirs = ks.QuantizedTensor.from_bytes(data, form, x.shape, scales=state.absmax)
    # FP4 has two zeros, and bitsandbytes' back ends disagree on its ties.
    ours, other = ks.dequantize(q), ks.dequantize(theirs)
    is_tie = torch.isclose((ours + other) / 2, x.float(), rtol=1e-5, atol=0)
    assert ((ours == other) | (is_tie & (form == "fp4"))).all()


def test_eight_bits_agree_with_bitsandbytes(upstream):
    x = torch.from_numpy(normal(20000, "float32")).to(torch_device())
    (data, state), q = upstream.quantize_blockwise(x), ks.quantize(x, "dynamic8")
    assert torch.equal(q.scales, state.absmax)
    assert (q.data != data).float().mean() < 0.003  # on a CPU it searches approximately
    assert torch.equal(upstream.dequantize_blockwise(q.data, state), ks.dequantize(q))


def test_ties_go_down_in_nf4_and_towards_zero_in_fp4():
    x = np.zeros(64, np.float32)
    x[:4] = 1, 0.0795803 / 2, -0.091050036 / 2, 0
    assert codes_of(ks.quantize(x, "nf4"))[:4].tolist() == [15, 7, 6, 7]
    x[:4] = 1, 1 / 384, -1 / 384, 0
    assert codes_of(ks.quantize(x, "fp4"))[:4].tolist() == [3, 0, 8, 0]


def test_an_odd_tail_ignores_what_follows_it():
    memory = np.full(200, 1e6, np.float32)
    memory[:65] = 1
    q = ks.quantize(memory[:65], "nf4")
    assert (q.data.tobytes(), q.scales.tolist()) == (b"\xff" * 32 + b"\xf7", [1, 1])


@pytest.mark.parametrize("nested", [False, True])
@every_format
def test_zeros_stay_zeros(form, nested):
    x = normal((4, 64), "float32")
    x[1], x[2, 5], x[3] = 0, 0, 1e-42
    values = ks.dequantize(ks.quantize(x, form, block_size=64, nested=nested))
    assert not values[1].any() and not values[3].any() and values[2, 5] == 0


def test_nested_scales():
    x = normal((300, 64), "float32") * np.linspace(1, 3, 300, dtype=np.float32)[:, None]
    plain, nested = (ks.quantize(x, "nf4", nested=flag) for flag in (False, True))
    np.testing.assert_array_equal(nested.data, plain.data)
    offset = plain.scales.mean()
    inner = ks.quantize(plain.scales - offset, "dynamic8", block_size=256)
    np.testing.assert_allclose(nested.scales, ks.dequantize(inner) + offset, rtol=1e-6)
    values = nested.code[codes_of(nested)] * nested.scales.repeat(64)
    np.testing.assert_array_equal(ks.dequantize(nested).ravel(), values)
    assert (plain.nbytes, nested.nbytes) == (9600 + 1200, 9600 + 320 + 8 + 4)


@pytest.mark.parametrize(("form", "size"), [("nf4", 16), ("dynamic8", 256)])
def test_a_code_of_ones_own_in_any_order(form, size):
    code = np.random.default_rng(0).permutation(np.linspace(-1, 1, size) ** 3)
    x = normal(500, "float32")
    assert_nearest(q := ks.quantize(x, form, code=code), x)
    np.testing.assert_array_equal(q.code, code.astype(np.float32))

    raw = ks.quantize(x, form, code=torch.from_numpy(3 * code), scaled=False)
    assert (raw.scales, raw.block_size) == (None, None)
    nearest = raw.code[abs(x[:, None] - raw.code).argmin(1)]
    np.testing.assert_array_equal(ks.dequantize(raw), nearest)
    again = ks.QuantizedTensor.from_bytes(
        raw.data.tobytes(), form, x.shape, code=raw.code, scaled=False
    )
    np.testing.assert_array_equal(ks.dequantize(again), nearest)


@pytest.mark.parametrize(("form", "size"), [("nf4", 16), ("fp4", 16), ("dynamic8", 256)])
@pytest.mark.parametrize("options", [{}, {"nested": True, "block_size": 32}])
def test_the_parts_of_a_tensor_do_not_load_without_its_own_code(form, size, options):
    x = normal((4, 128), "float32")
    q = ks.quantize(x, form, code=np.linspace(-1, 1, size), **options)
    parts = {"scales": q.scales, "block_size": q.block_size}
    with pytest.raises(ValueError, match="has a code book of its own"):
        ks.QuantizedTensor.from_bytes(q.data, q.format, q.shape, **parts)
    again = ks.QuantizedTensor.from_bytes(q.data, q.format, q.shape, **parts, code=q.code)
    np.testing.assert_array_equal(ks.dequantize(again), ks.dequantize(q))
    assert again.format == q.format == ("code4" if size == 16 else "code8")
    assert ks.quantize(x, form, code=ks.quantize(x, form).code).format == form


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("nf4", {}),
        ("fp4", {"nested": True, "block_size": 128}),
        ("nf4", {"code": np.linspace(-1, 1, 16)}),
        ("dynamic8", {"scaled": False}),
        ("int8", {}),
    ],
)
def test_preparing_and_pickling_lose_nothing(form, options):
    q = ks.quantize(normal((19, 192), "float16"), form, **options)
    prepared = q.prepare()
    assert ("prepared" in repr(prepared)) == ("4" in form)
    for other in (prepared, copy.deepcopy(q), pickle.loads(pickle.dumps(prepared))):
        np.testing.assert_array_equal(other.data, q.data)
        np.testing.assert_array_equal(other.scales, q.scales)
        np.testing.assert_array_equal(ks.dequantize(other), ks.dequantize(q))


@pytest.mark.parametrize(
    ("form", "options"), [("int8", {}), ("q4_0", {}), ("nf4", {}), ("nf4", {"scaled": False})]
)
def test_from_bytes_takes_back_all_that_a_tensor_shows(form, options):
    q = ks.quantize(normal((3, 96), "float32"), form, **options)
    parts = {"scales": q.scales, "code": q.code, "block_size": q.block_size}
    again = ks.QuantizedTensor.from_bytes(q.data, q.format, q.shape, **parts, **options)
    np.testing.assert_array_equal(ks.dequantize(again), ks.dequantize(q))


def test_the_stored_form_of_a_pickle():
    storage = np.frombuffer(b"\xf0" + b"\x77" * 15 + np.float32(3).tobytes(), np.uint8)
    restore = pickle.loads(b"ckernelsteps.ops.quantized\n_restore\n.")  # as 0.1.0 names it
    q = restore(storage, '["nf4", null, 64, null, "float32"]', (3,), False)
    assert ks.dequantize(q).tolist() == [3, -3, 0]


@every_format
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_values_that_are_not_finite(form, bad):
    x = normal((4, 96), "float32")
    x[2, 70] = bad
    with pytest.raises(ValueError, match=r"among the 64 values from x\[2, 64\] on"):
        ks.quantize(x, form, block_size=64)
    values = ks.dequantize(ks.quantize(x, form, block_size=64, check=False)).reshape(-1, 64)
    assert np.isfinite(values).sum(1).tolist() == [64, 64, 64, 64, 0, 64]


@pytest.mark.parametrize(
    ("form", "options", "message"),
    [
        *(("nf4", {"block_size": n}, "power of two from 32") for n in (0, 16, 96, 8192, 64.0)),
        ("int8", {"block_size": 64}, "int8's is a row"),
        ("q4_0", {"nested": True}, "nested is for nf4, fp4, dynamic8"),
        ("int8", {"code": range(256)}, "code is for"),
        ("nf4", {"nested": "yes"}, "True or False"),
        ("nf4", {"scaled": False, "nested": True}, "leave nested out"),
        ("nf4", {"code": range(256)}, "need 16 values"),
        ("nf4", {"code": [np.nan] * 16}, "has a NaN"),
        ("nf4", {"code": "nf4"}, "sequence of numbers"),
        ("nf4", {"rule": "symmetric"}, "nf4 has no other rule"),
    ],
)
def test_bad_options(form, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ks.quantize(normal(64, "float32"), form, **options)


def test_bad_parts():
    data, scales, make = (
        np.zeros(64, np.uint8),
        np.ones(2, np.float32),
        ks.QuantizedTensor.from_bytes,
    )
    with pytest.raises(ValueError, match=r"scales has 2 elements.*blocks of 128, takes 1"):
        make(data, "nf4", (128,), scales=scales, block_size=128)
    with pytest.raises(TypeError, match="scales is float64, but must be float32"):
        make(data, "nf4", (128,), scales=np.ones(2))
    with pytest.raises(ValueError, match="pass scales"):
        make(bytes(64), "int8", (2, 32))
    with pytest.raises(ValueError, match="block_size is 64, but int8's is a row"):
        make(bytes(64), "int8", (2, 32), scales=scales, block_size=64)
    with pytest.raises(ValueError, match="pass scales, or scaled=False"):
        make(data, "nf4", (128,))
    with pytest.raises(ValueError, match=r"data is \(32, 2\), but \(2, 32\) in int8"):
        make(np.zeros((32, 2), np.int8), "int8", (2, 32), scales=scales)
    with pytest.raises(ValueError, match="leave scales out"):
        make(bytes(18), "q4_0", (32,), scales=scales)
