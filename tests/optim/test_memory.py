"""Tensors that share their memory step as in torch, and those that have none reach no kernel."""

import copy
import dataclasses

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from kernelsteps import optim
from kernelsteps.optim import paging
from kernelsteps.runtime import backends, cards
from kernelsteps.runtime.call import watching
from tests.optim.training import assert_same, normal, parameter, snapshot, state_of, step
from tests.support import H100, torch_device

OVERLAPS = {
    "the second is not aligned": lambda flat: [flat[:6], flat[2:8]],
    "the first is not aligned": lambda flat: [flat[2:8], flat[:6]],
    "neither is aligned": lambda flat: [flat[1:7], flat[2:8]],
    "both are aligned": lambda flat: [flat[:8], flat[4:]],
    "a matrix and its transpose": lambda flat: [flat.view(4, 4), flat.view(4, 4).T],
}


@pytest.mark.parametrize("parts", OVERLAPS.values(), ids=OVERLAPS)
def test_overlapping_parameters_get_both_updates(parts):
    results = []
    for kind in (torch.optim.SGD, optim.SGD):
        results.append(flat := torch.arange(16.0, device=torch_device()))
        parameters = [torch.nn.Parameter(part) for part in parts(flat)]
        for p in parameters:
            p.grad = torch.ones_like(p)
        kind(parameters, lr=0.25, weight_decay=0.5, foreach=False).step()
    assert_same(*results)


@pytest.mark.parametrize("shift", [0, 4])
def test_a_gradient_in_its_parameters_memory_is_read_before_the_step(shift):
    flat = torch.arange(5000.0 + shift, device=torch_device())
    p = torch.nn.Parameter(flat[shift:])
    p.grad = flat[:5000]
    right = p.detach() - 0.5 * p.grad
    optim.SGD([p], lr=0.5).step()
    assert_same(p.detach(), right)


def zeros_without_memory(like):
    return torch._efficientzerotensor(like.shape, dtype=like.dtype, device=like.device)


def resized(like, size):
    tensor = like.detach().clone()
    tensor.untyped_storage().resize_(size)
    return tensor


HOLLOW = {
    "freed": (lambda like: resized(like, 0), "freed or resized"),
    "shrunk": (lambda like: resized(like, 16), "freed or resized"),
    "wrapper": (lambda like: TwoTensor(like.detach(), like.detach()), "no plain memory"),
    "functional": (lambda like: torch._to_functional_tensor(like.detach()), "no plain memory"),
}
hollow = pytest.mark.parametrize(("make", "text"), HOLLOW.values(), ids=HOLLOW)


def stepped():
    optimizer = optim.Adam([parameter(8)], lr=0.5)
    step(optimizer, normal(1, 8))
    return optimizer, optimizer.param_groups[0]["params"][0]


def assert_nothing_runs(optimizer, text):
    with watching() as launches, pytest.raises((TypeError, ValueError), match=f"^Adam: .*{text}"):
        optimizer.step()
    assert not launches


@hollow
def test_a_parameter_without_memory(make, text):
    p = make(parameter(8))
    p.grad = torch.ones(8, device=torch_device())
    assert_nothing_runs(optim.Adam([p]), f"parameter 0 of group 0 .*{text}")


def test_a_parameter_on_the_meta_device_or_of_implied_zeros():
    for p, text in (
        (torch.empty(8, device="meta"), "tensor on meta"),
        (zeros_without_memory(parameter(8)), "is read-only"),
    ):
        p.grad = torch.ones(8, device=p.device)
        assert_nothing_runs(optim.Adam([p]), text)


@hollow
def test_a_gradient_without_memory(make, text):
    optimizer, p = stepped()
    p.grad = make(p)
    assert_nothing_runs(optimizer, f"the gradient of parameter 0 .*{text}")


@hollow
def test_a_state_without_memory(make, text):
    optimizer, p = stepped()
    state_of(optimizer)["exp_avg_sq"] = make(p)
    assert_nothing_runs(optimizer, f"exp_avg_sq in the state of parameter 0 .*{text}")
    with pytest.raises((TypeError, ValueError), match=f"exp_avg_sq in the saved state .*{text}"):
        stepped()[0].load_state_dict(optimizer.state_dict())


def test_implied_zeros_are_zeros_as_a_gradient_and_as_a_state():
    results = []
    for zeros in (torch.zeros_like, zeros_without_memory):
        optimizer, p = stepped()
        p.grad = zeros(p)
        optimizer.step()
        state_of(optimizer)["exp_avg"] = zeros(p)
        step(optimizer, normal(2, 8))
        results.append(snapshot(optimizer))
    assert_same(*results)


def test_only_a_card_that_moves_pages_on_demand_gets_managed_state(monkeypatch):
    both = [H100, dataclasses.replace(H100, concurrent_managed_access=False)]
    monkeypatch.setattr(backends, "backend", lambda: "gpu")
    monkeypatch.setattr(cards, "card", both.__getitem__)
    devices = torch.device("cuda:0"), torch.device("cuda:1")
    assert [paging._is_pageable((paging.SMALLEST_PAGED,), one) for one in devices] == [True, False]


@pytest.mark.gpu
def test_paged_state_is_ordinary_memory_on_a_card_that_does_not(monkeypatch):
    card = dataclasses.replace(cards.card(0), concurrent_managed_access=False)
    monkeypatch.setattr(cards, "card", lambda index: card)
    size = paging.SMALLEST_PAGED
    plain, paged = (optim.Adam([parameter(size)], paged=on) for on in (False, True))
    assert_same(step(plain, normal(1, size)), step(paged, normal(1, size)))
    for optimizer in (paged, copy.deepcopy(paged)):
        assert not paging._is_managed(state_of(optimizer)["exp_avg"])
