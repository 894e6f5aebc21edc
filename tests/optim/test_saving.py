"""A saved optimizer continues bit for bit, and a damaged one is refused."""

import copy
import io
import pickle

import pytest
import torch

from kernelsteps import optim
from tests.optim.training import (
    BLOCK_WISE,
    STATIC,
    assert_same,
    gradients,
    parameter,
    snapshot,
    state_of,
    step,
)


def through_a_file(optimizer):
    """Into an optimizer with other options, by way of the CPU."""
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    file.seek(0)
    other = type(optimizer)([p.detach().clone() for p in optimizer.param_groups[0]["params"]], 9)
    other.load_state_dict(torch.load(file, weights_only=True, map_location="cpu"))
    return other


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({}, torch.float16),
        (BLOCK_WISE | {"paged": True}, torch.bfloat16),
        (STATIC | {"percentile_clipping": 5, "max_unorm": 0.1}, torch.float32),
    ],
    ids=str,
)
def test_five_steps_and_five_more_are_ten(options, dtype):
    optimizer, ten = optim.AdamW([parameter(dtype=dtype)], 0.1, **options), gradients(10)
    step(optimizer, *ten[:5])
    loaded, halfway = through_a_file(optimizer), snapshot(optimizer)
    copies = copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))
    for one in (optimizer, loaded):
        step(one, ten[5])
    for one in copies:
        assert_same(snapshot(one), halfway)
        step(one, ten[5])
        assert_same(snapshot(one), snapshot(optimizer))
    for one in (optimizer, loaded):
        step(one, *ten[6:])
    assert_same(snapshot(loaded), snapshot(optimizer))


def test_the_stored_format():
    """Formats 1 and 2, written out. They must load for ever."""
    group = {"lr": 0.5, "momentum": 0.5, "dampening": 0, "weight_decay": 0, "nesterov": False}
    group |= {"state_bits": 8, "block_wise": True, "percentile_clipping": 100, "max_unorm": 0.0}
    group |= {"skip_zeros": False, "maximize": False, "format": 1, "params": [0]}
    codes = torch.tensor([255, 127], dtype=torch.uint8).repeat(2048)  # 1 and 0
    state = {"step": 3, "momentum_buffer": codes, "momentum_buffer_scales": -torch.arange(16.0)}
    optimizer = optim.SGD([torch.zeros_like(parameter(4096))])
    optimizer.load_state_dict({"state": {0: state}, "param_groups": [group]})
    guarded = group | {"weight_decay": (0,), "format": 2}
    assert optimizer.state_dict()["param_groups"] == [guarded]
    optimizer.load_state_dict({"state": {0: state}, "param_groups": [guarded]})
    assert step(optimizer, torch.zeros(4096))[766:770].tolist() == [0.5, 0, 0.75, 0]
    assert state_of(optimizer).keys() == state.keys()
    assert state["momentum_buffer_scales"][1] == -1  # it took a copy


def test_one_that_has_not_stepped_loads_and_torchs_hooks_run():
    optimizer, seen = optim.Lion([parameter(5)]), []
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved["inner"])
    optimizer.register_load_state_dict_post_hook(lambda one: seen.append(one.param_groups[0]["lr"]))
    optimizer.load_state_dict({"inner": optim.Lion([parameter(5)], lr=3).state_dict()})
    assert (seen, optimizer.state) == ([3], {})


def last(saved):
    return saved["state"][1]


DAMAGE = {
    "has format 3, and this version reads up to 2": lambda s: s["param_groups"][0].update(format=3),
    "has no format number": lambda s: s["param_groups"][0].pop("format"),
    "scale of exp_avg that is not finite": lambda s: last(s)["exp_avg_scales"].fill_(torch.nan),
    "1 of group 0 has a negative exp_avg_sq": lambda s: last(s)["exp_avg_sq_scales"].neg_(),
    "0 of group 0 has a negative exp_avg_sq": lambda s: s["state"][0]["exp_avg_sq"].neg_(),
    "lacks its state": lambda s: s.pop("state"),
    "their params": lambda s: s["param_groups"][0].pop("params"),
    "groups have [1] parameters": lambda s: s["param_groups"][0].update(params=[0, 0]),
    "lacks eps": lambda s: s["param_groups"][0].pop("eps"),
    "lr is -1.0": lambda s: s["param_groups"][0].update(lr=-1),
    "options call for exp_avg, exp_avg_sq, step": lambda s: s["param_groups"][0].update(
        state_bits=32
    ),
    "parameter 1 of group 0 has exp_avg, exp_avg_sq,": lambda s: last(s).pop("exp_avg_scales"),
    "has a step of -1": lambda s: last(s).update(step=-1),
    "no dense tensor as its exp_avg": lambda s: last(s).update(exp_avg=None),
    "exp_avg as torch.float32": lambda s: last(s).update(exp_avg=last(s)["exp_avg"].float()),
    "torch.float32 of (3,)": lambda s: last(s).update(exp_avg_scales=torch.ones(3)),
    "is of type list": lambda s: s["state"].update({1: []}),
    "lists the saved states [7]": lambda s: s["state"].update({7: last(s)}),
}


@pytest.fixture(scope="module")
def stepped():
    optimizer = optim.Adam(both := [parameter(5), parameter()], **BLOCK_WISE)
    for p in both:
        p.grad = torch.ones_like(p)
    optimizer.step()
    return optimizer


@pytest.mark.parametrize("text", DAMAGE)
def test_a_damaged_state_dict_changes_nothing(stepped, text):
    before, saved = snapshot(stepped), copy.deepcopy(stepped.state_dict())
    saved["state"][0]["step"] = saved["param_groups"][0]["weight_decay"] = 9
    DAMAGE[text](saved)
    with pytest.raises(ValueError, match=r"^Adam: ") as caught:
        stepped.load_state_dict(saved)
    assert text in str(caught.value)
    assert_same(snapshot(stepped), before)
    assert stepped.param_groups[0]["weight_decay"] == 0


def test_another_optimizers_state_and_a_newer_pickle_are_refused(stepped):
    with pytest.raises(ValueError, match="options call for exp_avg, step"):
        optim.Lion([parameter(5), parameter()]).load_state_dict(stepped.state_dict())
    with pytest.raises(ValueError, match="upgrade kernelsteps"):
        copy.copy(stepped).__setstate__(stepped.__getstate__() | {"defaults": {"format": 3}})


def test_a_history_of_norms_with_a_nan_is_refused():
    optimizer = optim.SGD([parameter(5)], percentile_clipping=5)
    step(optimizer, torch.ones(5))
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][0]["gradient_norms"][3] = torch.nan
    with pytest.raises(ValueError, match="gradient_norms that are negative or NaN"):
        optimizer.load_state_dict(saved)


def test_torchs_distributed_checkpoints_keep_the_format():
    from torch.distributed.checkpoint import state_dict as checkpoints

    layer = torch.nn.Linear(3, 1, bias=False)
    first, second = (optim.Adam(layer.parameters(), lr=rate) for rate in (0.5, 0.1))
    step(first, torch.ones(1, 3))
    saved = checkpoints.get_optimizer_state_dict(layer, first)
    checkpoints.set_optimizer_state_dict(layer, second, saved)
    assert (second.param_groups[0]["lr"], state_of(second)["step"]) == (0.5, 1)
