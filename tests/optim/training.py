"""What the optimizers' tests share: parameters, gradients, and a look into the state."""

import copy

import torch

from kernelsteps.quant.code_books import DYNAMIC8, UNSIGNED_DYNAMIC8
from tests.support import torch_device

SIZE = 4096 + 256 + 3  # enough for 8 bits, with a short last block that ends inside a vector
BLOCK_WISE, STATIC = {"state_bits": 8}, {"state_bits": 8, "block_wise": False}
SQUARES = "exp_avg_sq", "square_avg", "sum"


def normal(seed, shape=SIZE):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def parameter(shape=SIZE, dtype=torch.float32, device=None):
    return normal(0, shape).to(device or torch_device(), dtype).requires_grad_()


def step(optimizer, *gradients):
    """One step with each gradient, for an optimizer of one parameter. Gives it, as float64."""
    (p,) = optimizer.param_groups[0]["params"]
    for gradient in gradients:
        p.grad = gradient.to(p, copy=True)
        optimizer.step()
    return p.detach().to("cpu", torch.float64, copy=True)


def gradients(count, shape=SIZE):
    return [normal(seed + 1, shape) for seed in range(count)]


def state_of(optimizer):
    (state,) = optimizer.state.values()
    return state


def book(name):
    return torch.tensor((UNSIGNED_DYNAMIC8 if name in SQUARES else DYNAMIC8).values.copy())


def scales(state, name):
    """One for each element."""
    own, size = state[f"{name}_scales"].cpu(), state[name].numel()
    return own.repeat_interleave(256 if len(own) > 1 else size)[:size].view(state[name].shape)


def decoded(state, name):
    return book(name)[state[name].cpu().long()] * scales(state, name)


def snapshot(optimizer):
    parameters = [p.detach().clone() for one in optimizer.param_groups for p in one["params"]]
    return parameters, copy.deepcopy(optimizer.state_dict()["state"])


def assert_same(one, other):
    """In every bit, and in type."""
    torch.testing.assert_close(one, other, rtol=0, atol=0)
