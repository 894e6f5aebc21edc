"""A state that goes to or from torch or bitsandbytes continues rightly, or moves no parameter."""

import copy

import pytest
import torch
from torch.distributed.checkpoint import state_dict as checkpoints

from kernelsteps import optim
from tests.optim.training import BLOCK_WISE, STATIC, assert_same, gradients, normal, parameter, step

RULES = {
    "Adam": {},
    "AdamW": {},
    "SGD": {"momentum": 0.9},
    "RMSprop": {},
    "Adagrad": {},
    "Lion": {},
    "AdEMAMix": {},
}
TORCHS = [name for name in RULES if hasattr(torch.optim, name)]


def stepped(library, name, suffix="", dtype=torch.float32, **options):
    optimizer = getattr(library, name + suffix)(
        [parameter(4096, dtype)], lr=0.01, **RULES[name] | options
    )
    step(optimizer, normal(9, 4096))
    return optimizer


def assert_cannot_go_on(optimizer, saved):
    before = step(optimizer)
    with pytest.raises((TypeError, KeyError, ValueError)):
        optimizer.load_state_dict(copy.deepcopy(saved))
        step(optimizer, normal(1, 4096))
    assert_same(step(optimizer), before)


@pytest.mark.parametrize("name", TORCHS)
def test_torch_goes_on_from_32_bits(name):
    ours = stepped(optim, name)
    theirs = getattr(torch.optim, name)([ours.param_groups[0]["params"][0].detach().clone()])
    theirs.load_state_dict(copy.deepcopy(ours.state_dict()))
    results = [step(one, *gradients(2, 4096)) for one in (ours, theirs)]
    torch.testing.assert_close(*results, rtol=0, atol=1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, BLOCK_WISE) for name in RULES),
        ("Adam", STATIC),
        ("Adam", {"dtype": torch.float16}),
        ("SGD", {"percentile_clipping": 5}),
        ("SGD", {"max_unorm": 0.1}),
        ("SGD", {"skip_zeros": True}),
        ("Lion", {}),
        ("AdEMAMix", {}),
    ],
    ids=str,
)
def test_none_of_torchs_steps_from_what_it_would_get_wrong(name, options):
    saved = stepped(optim, name, **options).state_dict()
    for other in TORCHS:
        p = parameter(4096, options.get("dtype", torch.float32))
        assert_cannot_go_on(getattr(torch.optim, other)([p]), saved)


def test_torch_steps_no_group_if_a_later_one_has_8_bits():
    def groups():
        return [{"params": [parameter(4096)]}, {"params": [parameter(4096)], **BLOCK_WISE}]

    theirs = torch.optim.AdamW(groups())
    theirs.load_state_dict(optim.AdamW(groups()).state_dict())
    (first,) = theirs.param_groups[0]["params"]
    first.grad = torch.ones_like(first)
    with pytest.raises(TypeError):
        theirs.step()
    assert_same(first, parameter(4096))


@pytest.mark.thorough
@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("bits", [8, 32])
def test_neither_way_with_bitsandbytes(name, bits):
    theirs = stepped(pytest.importorskip("bitsandbytes").optim, name, f"{bits}bit")
    ours = stepped(optim, name, state_bits=bits)
    with pytest.raises(ValueError, match=r"ks\.optim did not write it"):
        ours.load_state_dict(theirs.state_dict())
    assert_cannot_go_on(theirs, ours.state_dict())


@pytest.mark.parametrize("name", TORCHS)
def test_torchs_own_state_is_refused(name):
    with pytest.raises(ValueError, match=r"ks\.optim did not write it"):
        getattr(optim, name)([parameter(4096)]).load_state_dict(
            stepped(torch.optim, name).state_dict()
        )


@pytest.mark.parametrize("flat", [False, True])
def test_torchs_distributed_checkpoints_keep_the_guard(flat):
    model = torch.nn.ParameterList([parameter(4096)])
    first, second = (optim.AdamW(model.parameters(), lr, **BLOCK_WISE) for lr in (0.5, 0.1))
    step(first, normal(1, 4096))
    first.zero_grad()  # or torch does not make the state that it loads into
    options = checkpoints.StateDictOptions(flatten_optimizer_state_dict=flat)
    saved = checkpoints.get_optimizer_state_dict(model, first, options=options)
    checkpoints.set_optimizer_state_dict(model, second, saved, options=options)
    assert_same(second.state_dict(), first.state_dict())
    if not flat:
        checkpoints.set_optimizer_state_dict(model, theirs := torch.optim.AdamW(model), saved)
        assert_cannot_go_on(theirs, theirs.state_dict())
