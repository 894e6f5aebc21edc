"""A write to an entry of a layer's state_dict reaches the layer, as it does for a dense one."""

import copy
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp

from kernelsteps.nn import QuantizedLinear
from tests.nn.test_quantized_linear import (
    dense_layer,
    quantized_layer,
    through_safetensors,
    through_torch,
)
from tests.ops.torch_ops.test_autograd import whole

every_layout = pytest.mark.parametrize(
    ("form", "dtype"),
    [("q4_0", torch.float32), *((form, torch.float16) for form in ("q4_0", "nf4", "int8"))],
)


def two_layers(form, dtype):
    return [QuantizedLinear.from_linear(dense_layer(dtype=dtype, seed=n), form) for n in (1, 2)]


@pytest.mark.thorough
@every_layout
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("view", [lambda v: v, lambda v: v.data, lambda v: v.detach()[...]])
def test_copying_into_the_entries_loads_the_layer_in_place(form, dtype, mode, view):
    source, layer = two_layers(form, dtype)
    address, state, x = layer._blocks.data_ptr(), source.state_dict(), whole(2, 64, dtype=dtype)
    with mode():
        for key, entry in layer.state_dict().items():
            view(entry).copy_(state[key])
    assert layer._blocks.data_ptr() == address
    assert torch.equal(layer(x), source(x))


@every_layout
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint(form, dtype, tmp_path):
    source, layer = map(torch.nn.Sequential, two_layers(form, dtype))
    dcp.save(source.state_dict(), checkpoint_id=tmp_path)
    dcp.load(state := layer.state_dict(), checkpoint_id=tmp_path)
    assert torch.equal(layer[0].weight, source[0].weight)
    layer.load_state_dict(state)
    assert torch.equal(layer[0].weight, source[0].weight)


def test_a_write_that_does_not_fit_raises_and_changes_nothing():
    layer, _ = two_layers("nf4", torch.float16)
    before = layer.weight
    with pytest.raises(RuntimeError, match="absmax has a scale that is negative"):
        layer.state_dict()["weight.absmax"].fill_(-1)
    assert torch.equal(layer.weight, before)


@pytest.mark.parametrize("through", [through_torch, through_safetensors, copy.deepcopy])
def test_saved_entries_are_ordinary_tensors(through):
    layer = quantized_layer()
    for entry in through(layer.state_dict()).values():
        assert type(entry) is torch.Tensor
        entry.zero_()
    assert torch.equal(layer.weight, dense_layer().weight)


def test_a_layer_that_is_assigned_the_entries_does_not_write_to_their_owner():
    owner, layer = quantized_layer(), quantized_layer(dtype=torch.float32)
    layer.load_state_dict(owner.state_dict() | {"bias": layer.bias}, assign=True)
    assert type(layer._blocks) is torch.Tensor


def test_neither_the_layer_nor_its_entries_keep_the_other_alive():
    layer, _ = two_layers("nf4", torch.float16)
    memory = weakref.ref(layer.state_dict()["weight"].untyped_storage())
    assert memory() is None
    state, owner = layer.state_dict(), weakref.ref(layer)
    del layer
    assert owner() is None
    assert not state["weight"].zero_().any()


@pytest.mark.parametrize("form", ["q4_0", "nf4", "int8"])
def test_dense_weights_are_refused_with_the_cure(form):
    with pytest.raises(RuntimeError, match="load dense weights before the model is quantized"):
        QuantizedLinear(64, 5, format=form).load_state_dict(dense_layer().state_dict())
