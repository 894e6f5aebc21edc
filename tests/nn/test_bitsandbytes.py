"""Weights go to and from the real bitsandbytes' layers."""

import copy
import json
import pickle

import pytest
import safetensors.torch
import torch

import kernelsteps as ks
from tests.support import torch_device

bnb = pytest.importorskip("bitsandbytes")
STATE = "weight.quant_state.bitsandbytes__nf4"
FOUR_BITS = [("nf4", False), ("nf4", True), ("fp4", True)]


def dense():
    torch.manual_seed(0)
    return torch.nn.Linear(320, 70, dtype=torch.float16)


def their_layer(form, nested=False, **options):
    if form == "int8":
        layer = bnb.nn.Linear8bitLt(320, 70, has_fp16_weights=False, threshold=6.0).eval()
    else:
        layer = bnb.nn.Linear4bit(320, 70, quant_type=form, compress_statistics=nested, **options)
    layer.half().load_state_dict(dense().state_dict())
    return layer.to(torch_device())


def tokens():
    x = torch.randn(3, 320, generator=torch.Generator().manual_seed(1))
    x[0, 5] = 30
    return x.to(torch_device(), torch.float16)


def assert_same_entries(ours, theirs):
    assert set(ours) == set(theirs) - {"bias"}
    for key, value in ours.items():
        assert value.dtype == theirs[key].dtype and torch.equal(value.cpu(), theirs[key].cpu()), key


@pytest.mark.parametrize(("form", "nested"), FOUR_BITS)
def test_their_four_bits_come_in_and_go_out_unchanged(form, nested):
    layer = their_layer(form, nested)
    q = ks.QuantizedTensor.from_bitsandbytes(layer.state_dict())
    values = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    assert torch.equal(ks.dequantize(q, torch.float16), values)
    assert_same_entries(q.prepare().to_bitsandbytes(), layer.state_dict())


@pytest.mark.parametrize(("form", "nested"), FOUR_BITS)
def test_they_read_our_four_bits(form, nested):
    q = ks.quantize(dense().weight.detach().numpy(), form, nested=nested, block_size=64)
    entries = q.to_bitsandbytes()
    weight = bnb.nn.Params4bit.from_prequantized(
        entries.pop("weight"), entries, device=torch_device()
    )
    values = bnb.functional.dequantize_4bit(weight.data, weight.quant_state)
    assert torch.equal(values.cpu(), torch.from_numpy(ks.dequantize(q, "float16")))


def test_codes_that_are_declared_as_floats():
    plain, sharded = (their_layer("nf4", quant_storage=t) for t in (torch.uint8, torch.bfloat16))
    q = ks.QuantizedTensor.from_bitsandbytes(sharded.state_dict())
    assert torch.equal(q.data, plain.weight.data)

    odd = ks.quantize(torch.ones(3, 10), "nf4").to_bitsandbytes()
    padded = torch.cat([odd["weight"].ravel(), torch.zeros(1, dtype=torch.uint8)])
    q = ks.QuantizedTensor.from_bitsandbytes(odd | {"weight": padded.view(torch.bfloat16)})
    assert torch.equal(q.data, odd["weight"])


def test_two_int8_matrices_of_one_module_keep_their_own_scales():
    first, second = (ks.quantize(torch.full((2, 4), value), "int8") for value in (1.0, 2.0))
    entries = first.to_bitsandbytes("a.q_weight") | second.to_bitsandbytes("a.k_weight")
    assert ks.QuantizedTensor.from_bitsandbytes(entries, "a.q_weight").scales.tolist() == [1, 1]


def test_int8_rows_are_theirs():
    theirs = their_layer("int8").state_dict()
    ours = ks.quantize(dense().weight.detach().to(torch_device()), "int8").to_bitsandbytes()
    assert torch.equal(ours["SCB"], theirs["SCB"])
    apart = (ours["weight"].int() - theirs["weight"]).abs()  # on a GPU it divides approximately
    assert apart.max() <= 1 and apart.float().mean() <= (1e-3 if apart.is_cuda else 0)
    assert_same_entries(ks.QuantizedTensor.from_bitsandbytes(theirs).to_bitsandbytes(), theirs)


@pytest.mark.parametrize(("form", "nested"), [("nf4", True), ("int8", False)])
def test_our_layer_loads_theirs_and_gives_its_answers(form, nested):
    theirs = torch.nn.Sequential(their_layer(form, nested))
    threshold = 6.0 if form == "int8" else None
    ours = torch.nn.Sequential(torch.nn.Linear(320, 70, dtype=torch.float16, device=torch_device()))
    ks.nn.quantize_model(ours, form, outlier_threshold=threshold)
    ours.load_state_dict(theirs.state_dict())
    assert set(ours.state_dict()) == set(theirs.state_dict())
    torch.testing.assert_close(ours(tokens()), theirs(tokens()), atol=4e-3, rtol=4e-3)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("form", "options"),
    [("nf4", {"nested": True}), ("fp4", {}), ("int8", {"outlier_threshold": 6})],
)
def test_a_layer_survives_safetensors_a_pickle_and_the_meta_device(form, options):
    layer = ks.nn.QuantizedLinear.from_linear(dense().to(torch_device()), form, **options)
    loaded = safetensors.torch.load(safetensors.torch.save(layer.state_dict()))
    empty, meta = (
        ks.nn.QuantizedLinear(320, 70, True, form, **options, device=place, dtype=torch.float16)
        for place in (torch_device(), "meta")
    )
    assert not empty(tokens()).any() and set(meta.state_dict()) == set(loaded)
    address = empty.quantized._storage.data_ptr()
    empty.load_state_dict(loaded)
    assert empty.quantized._storage.data_ptr() == address
    meta.load_state_dict(loaded, assign=True)
    for other in (empty, meta.to(torch_device()), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(other(tokens()), layer(tokens()))


@pytest.mark.parametrize("form", ["nf4", "int8"])
def test_a_layers_entries_are_read_as_bitsandbytes_entries(form):
    layer = ks.nn.QuantizedLinear.from_linear(dense(), form)
    q = ks.QuantizedTensor.from_bitsandbytes(layer.state_dict())
    assert torch.equal(ks.dequantize(q, torch.float16), layer.weight)


def test_their_int8_layer_takes_our_exported_weights_and_refuses_our_layers_state():
    ours = ks.nn.QuantizedLinear.from_linear(
        dense().to(torch_device()), "int8", outlier_threshold=6
    )
    theirs = their_layer("int8")
    theirs.weight.data.zero_()
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        theirs.load_state_dict(ours.state_dict())
    theirs.load_state_dict(ours.state_dict() | ours.quantized.to_bitsandbytes())
    torch.testing.assert_close(theirs(tokens()), ours(tokens()), atol=4e-3, rtol=4e-3)


def test_an_adapter_trains_on_top():
    frozen = ks.nn.QuantizedLinear.from_linear(dense().to(torch_device()), "nf4")
    shift = torch.zeros(320, device=torch_device(), requires_grad=True)
    losses = []
    for _ in range(4):
        losses.append(loss := frozen(tokens()[1:2] + shift.half()).float().square().sum())
        shift.data -= 0.7 * torch.autograd.grad(loss, shift)[0]
    assert losses[-1] < 0.2 * losses[0]


def with_state(**changes):
    def change(entries):
        state = json.loads(bytes(entries[STATE].tolist())) | changes
        text = json.dumps({key: value for key, value in state.items() if value is not None})
        entries[STATE] = torch.tensor(list(text.encode()), dtype=torch.uint8)

    return change


def with_entry(key, function):
    return lambda entries: entries.update({key: function(entries[key])})


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        *(
            (lambda entries, key=key: entries.pop(key), f"has no '{key}'")
            for key in ("weight.absmax", "weight.quant_map", "weight.nested_absmax")
        ),
        (lambda entries: entries.pop(STATE), "needs one to tell the format"),
        (with_entry(STATE, lambda text: text[:-3]), "is damaged"),
        (with_entry(STATE, lambda text: text.float()), "is damaged"),
        (with_entry("weight", lambda data: data[1:]), "weight has 11199 elements"),
        (with_entry("weight.absmax", lambda data: data.float()), "is float32, but must be uint8"),
        (with_entry("weight.nested_absmax", lambda data: data / 0), "infinite or NaN"),
        (with_entry("weight.quant_map", lambda data: -data), "not the code book of nf4"),
        (with_entry("weight.nested_quant_map", lambda data: data[:16]), "need 256 values"),
        (with_entry("weight.quant_map", lambda data: data.tolist()), "must be a tensor"),
        (with_entry("weight", lambda data: data.view(160, 70)), "but .70, 320. in nf4 is"),
        (with_entry("weight.quant_map", lambda data: data.to("meta")), "a meta or a sparse"),
        (with_state(blocksize=48), "power of two"),
        (with_state(blocksize=128), "absmax has 350 elements"),
        (with_state(shape=[70, "320"]), "tuple of integers"),
        (with_state(shape=[2**62, 2**62]), "weight has 11200 elements"),
        (with_state(shape=None), "lacks shape"),
        (with_state(nested_offset=None), "lacks nested_offset"),
        (with_state(nested_offset=float("nan")), "must be a float32"),
        (with_state(quant_type="fp4"), "must be 'nf4'"),
        (with_state(dtype="int8"), "a float of 16 or 32 bits"),
    ],
)
def test_a_damaged_state_dict_changes_nothing(damage, message):
    layer = ks.nn.QuantizedLinear.from_linear(dense(), "nf4", nested=True)
    before = copy.deepcopy(layer.state_dict())
    entries = copy.deepcopy(before) | {"bias": torch.ones(70)}
    damage(entries)
    with pytest.raises((ValueError, TypeError), match=message):
        ks.QuantizedTensor.from_bitsandbytes(entries)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(entries)
    assert all(torch.equal(value, before[key]) for key, value in layer.state_dict().items())


def test_what_they_cannot_read_is_refused():
    x = torch.ones(2, 64)
    for q, message in (
        (ks.quantize(x, "q4_0"), "layers hold nf4, fp4 or int8"),
        (ks.quantize(x, "nf4", code=range(16)), "a code of its own"),
        (ks.quantize(x, "nf4", scaled=False), "no scales"),
    ):
        with pytest.raises(ValueError, match=message):
            q.to_bitsandbytes()
