"""A quantized layer's `weight` reads like any tensor, and every write to it raises."""

import copy
import operator
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import kernelsteps as ks
from tests.nn.test_quantized_linear import (
    assert_computes,
    dense_layer,
    quantized_layer,
    through_safetensors,
    through_torch,
)
from tests.ops.torch_ops.test_autograd import whole

WRITES = {
    "a method": lambda w: w.add_(1),
    "an operator": lambda w: operator.ipow(w, 2),
    "an item": lambda w: operator.setitem(w, 0, 1),
    "data in place": lambda w: operator.iadd(w.data, 1),
    "data replaced": lambda w: setattr(w, "data", w + 1),
    "a row": lambda w: w[0].zero_(),
    "a chain of views": lambda w: w.detach().T[:2].unsqueeze(0).copy_(torch.ones(())),
    "a part": lambda w: w.chunk(2)[1].fill_(1),
    "a loop over rows": lambda w: [row.mul_(2) for row in w],
    "a conversion that copies nothing": lambda w: w.half().contiguous().neg_(),
    "init": nn.init.xavier_uniform_,
    "init by keyword": lambda w: nn.init.normal_(tensor=w),
    "init through out": nn.init.eye_,
    "out": lambda w: torch.add(w, 1, out=w),
    "inplace": lambda w: nn.functional.relu(w, inplace=True),
    "foreach": lambda w: torch._foreach_add_([w], 1),
    "aten": lambda w: torch.ops.aten.add_.Scalar(w, 1),
    "requires_grad_": lambda w: w.requires_grad_(),
    "requires_grad": lambda w: setattr(w, "requires_grad", True),
    "a parameter": nn.Parameter,
}


@pytest.mark.thorough
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_write_raises(write, mode):
    layer = quantized_layer()
    with mode(), pytest.raises(RuntimeError, match="dequantize_model"):
        write(layer.weight)
    assert_computes(layer, dense_layer())


def test_other_weights_cannot_be_assigned():
    layer = quantized_layer()
    layer.weight = layer.weight
    for other in (layer.weight + 1, dense_layer().weight, quantized_layer(seed=2).weight, None):
        with pytest.raises(RuntimeError, match="dequantize_model"):
            layer.weight = other
    with pytest.raises(RuntimeError, match="dequantize_model"):
        layer.reset_parameters()
    assert_computes(layer, dense_layer())


def test_numpy_and_our_kernels_cannot_write_either():
    w = quantized_layer().cpu().weight
    for write in (
        lambda: w.numpy().fill(0),
        lambda: np.asarray(w[0]).fill(0),
        lambda: ks.fill(w, 0),
        lambda: ks.gemm(w[:, :5], w.clone(), w),
    ):
        with pytest.raises(ValueError, match="read-only"):
            write()


def test_what_is_made_from_it_is_an_ordinary_tensor():
    w, right = quantized_layer().weight, dense_layer().weight.detach()
    w.requires_grad_(False)
    copies = [w.clone(), w * 1, w.float(), copy.deepcopy(w), pickle.loads(pickle.dumps(w))]
    copies += [torch.empty_like(w).copy_(w), torch.cat(w.chunk(2)), through_torch({"w": w})["w"]]
    for made in (*copies, through_safetensors({"w": w})["w"]):
        assert type(made) is torch.Tensor
        assert made.add_(1).tolist() == (right + 1).tolist()
    x = whole(2, 64).requires_grad_()
    for linear in (ks.linear, nn.functional.linear):
        (gradient,) = torch.autograd.grad(linear(x, w).sum(), x)
        assert torch.equal(gradient[0], right.sum(0))


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = quantized_layer()

    def forward(self, x):
        return x.to(self.layer.weight.dtype) @ self.layer.weight.T


@pytest.mark.thorough
def test_a_module_that_reads_it_can_be_compiled_and_traced():
    torch.compiler.reset()
    reader, x = Reader(), whole(2, 64)
    for traced in (
        torch.compile(reader, fullgraph=True, backend="aot_eager"),
        torch.export.export(reader, (x,)).module(),
        make_fx(reader)(x),
    ):
        assert torch.equal(traced(x), x @ dense_layer().weight.T)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name", ["a method", "data in place", "a row", "init by keyword", "out", "inplace"]
)
def test_a_compiled_write_raises(name):
    torch.compiler.reset()
    layer, write = quantized_layer(), WRITES[name]
    text = "dequantize_model" if torch.__version__ >= "2.13" else None  # older ones may drop it
    with pytest.raises(RuntimeError, match=text):
        torch.compile(lambda: write(layer.weight), fullgraph=True, backend="aot_eager")()


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["a method", "out", "inplace"])
def test_a_compiled_write_raises_where_the_graph_may_break(name):
    torch.compiler.reset()
    layer, write = quantized_layer(), WRITES[name]
    with pytest.raises(RuntimeError, match="dequantize_model"):
        torch.compile(lambda: write(layer.weight), backend="aot_eager")()
