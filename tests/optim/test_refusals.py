"""Bad input gives a clear error, and leaves every parameter and all state as they were."""

import math

import pytest
import torch

from kernelsteps import optim
from tests.optim.training import assert_same, parameter, snapshot
from tests.support import torch_device

IMPOSSIBLE = [
    ("Adam", {"lr": -1}, "lr is -1.0, but must be finite and not negative"),
    ("Adam", {"lr": math.nan}, "lr is nan"),
    ("Adam", {"lr": "0.1"}, "must be a real number"),
    ("Adam", {"eps": math.inf}, "eps is inf"),
    ("Adam", {"betas": (0.9, 1.0)}, "each must be less than 1"),
    ("Adam", {"betas": (-0.1, 0.9)}, "betas[0] is -0.1"),
    ("Adam", {"betas": 0.9}, "must be a tuple"),
    ("Adam", {"amsgrad": True}, "amsgrad is not supported"),
    ("AdamW", {"weight_decay": -1}, "weight_decay is -1.0"),
    ("AdamW", {"capturable": True}, "capturable is not supported"),
    ("AdamW", {"state_bits": 16}, "must be 32 or 8"),
    ("AdamW", {"block_wise": "no"}, "must be True or False"),
    ("AdamW", {"percentile_clipping": 0}, "must be from 1 to 100"),
    ("AdamW", {"percentile_clipping": 0.95}, "must be a whole number"),
    ("AdamW", {"max_unorm": -1}, "max_unorm is -1.0"),
    ("AdEMAMix", {"betas": (0.9, 0.99)}, "must be 3 numbers"),
    ("AdEMAMix", {"t_alpha": 0}, "t_alpha is 0"),
    ("Lion", {"betas": (0.9,)}, "must be 2 numbers"),
    ("SGD", {"nesterov": True}, "nesterov needs a momentum"),
    ("SGD", {"momentum": 9}, "momentum is 9.0, but must be from 0 to 1"),
    ("RMSprop", {"alpha": 1.5}, "alpha is 1.5"),
    ("RMSprop", {"centered": True}, "centered is not supported"),
    ("Adagrad", {"initial_accumulator_value": -1}, "initial_accumulator_value is -1.0"),
]


def assert_refused(name, text, work):
    with pytest.raises((TypeError, ValueError), match=f"^{name}: ") as caught:
        work()
    assert text in str(caught.value)


def with_gradient(p):
    p.grad = torch.ones_like(p)
    return p


def two_groups(name, second):
    return getattr(optim, name)([{"params": [with_gradient(p)]} for p in (parameter(5), second)])


def assert_step_refused(optimizer, text):
    before = snapshot(optimizer)
    assert_refused(type(optimizer).__name__, text, optimizer.step)
    assert_same(snapshot(optimizer), before)


@pytest.mark.parametrize(("name", "options", "text"), IMPOSSIBLE, ids=str)
def test_impossible_options_whenever_they_come(name, options, text):
    assert_refused(name, text, lambda: getattr(optim, name)([parameter(5)], **options))
    optimizer, group = two_groups(name, parameter(5)), {"params": [parameter(5)], **options}
    assert_refused(name, text, lambda: optimizer.add_param_group(group))
    assert len(optimizer.param_groups) == 2
    optimizer.param_groups[1].update(options)
    assert_step_refused(optimizer, text)


def test_unknown_and_misplaced_arguments():
    p = parameter(5)
    assert_refused("Lion", "no argument optim_bits", lambda: optim.Lion([p], optim_bits=8))
    assert_refused("Lion", "whole optimizer", lambda: optim.Lion([{"params": p, "paged": True}]))
    assert_refused("Lion", "must be a dict", lambda: optim.Lion([p]).load_state_dict(None))


def test_a_sparse_gradient_is_named():
    first, table = with_gradient(parameter(5)), torch.nn.Embedding(4, 3, sparse=True)
    table.to(torch_device())(torch.tensor([1], device=torch_device())).sum().backward()
    optimizer = optim.Adam([("first", first), ("table", table.weight)])
    assert_step_refused(optimizer, "parameter table has a sparse gradient")


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64], ids=str)
def test_other_types(dtype):
    text = f"parameter 0 of group 1 is {str(dtype).removeprefix('torch.')}, but must be float32,"
    assert_step_refused(two_groups("Adam", parameter(5, dtype)), text)


def test_a_parameter_that_overlaps_itself_or_is_listed_twice():
    assert_step_refused(two_groups("Adam", parameter(1).detach().expand(5)), "overlap each other")
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = optim.Adam([with_gradient(parameter(5))] * 2)
    assert_step_refused(optimizer, "listed twice")


def test_a_gradient_or_a_state_that_no_longer_fits():
    optimizer = two_groups("Adam", p := parameter(4096))
    optimizer.step()
    optimizer.param_groups[1]["state_bits"] = 8
    assert_step_refused(optimizer, "Undo the change of options")
    optimizer.param_groups[1]["state_bits"] = 32
    p.data = parameter(5000).data
    assert_step_refused(optimizer, "its gradient is torch.float32 of (4096,)")
    with_gradient(p)
    assert_step_refused(optimizer, "call for torch.float32 of (5000,)")


@pytest.mark.parametrize(
    ("name", "option"),
    [("AdamW", "optim_bits"), ("Lion", "is_paged"), ("Adam", "momentum"), ("SGD", "betas")],
)
def test_another_optimizers_option_in_a_group(name, option):
    text, group = f"there is no argument {option}", {"params": [parameter(5)], option: 8}
    assert_refused(name, text, lambda: getattr(optim, name)([group]))
    optimizer = two_groups(name, parameter(5))
    optimizer.param_groups[1][option] = 8
    assert_step_refused(optimizer, text)


def test_bitsandbytes_name_for_an_option_is_answered_with_ours():
    p, text = parameter(5), "here it is state_bits"
    assert_refused("Lion", text, lambda: optim.Lion([p], optim_bits=8))
    assert_refused("Lion", text, lambda: optim.Lion([{"params": [p], "optim_bits": 8}]))


def test_a_group_may_carry_notes_and_a_schedulers_keys():
    optimizer = optim.Adam([{"params": [p := with_gradient(parameter(5))], "name": "head"}])
    before = p.detach().clone()
    torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=25, total_steps=10)
    optimizer.step()
    torch.testing.assert_close(p.detach(), before - 1)
