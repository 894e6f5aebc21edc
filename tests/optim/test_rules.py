"""With 32-bit state, the optimizers give what torch's and bitsandbytes' give."""

import inspect

import pytest
import torch

from kernelsteps import optim
from kernelsteps.ops import optimizer_launch
from tests.optim.training import (
    BLOCK_WISE,
    STATIC,
    assert_same,
    gradients,
    normal,
    parameter,
    snapshot,
    state_of,
    step,
)
from tests.support import torch_device

NAMESAKES = [
    ("Adam", {}),
    ("Adam", {"betas": (0.5, 0.8), "eps": 0.1, "weight_decay": 0.3, "maximize": True}),
    ("Adam", {"betas": (0.0, 0.0), "weight_decay": 0.3, "decoupled_weight_decay": True}),
    ("AdamW", {"weight_decay": 0.3}),
    ("SGD", {"weight_decay": 0.3, "maximize": True}),
    ("SGD", {"momentum": 0.9, "dampening": 0.4, "weight_decay": 0.3}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("RMSprop", {"weight_decay": 0.3, "eps": 0.1}),
    ("RMSprop", {"alpha": 0.7, "momentum": 0.8}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.5, "weight_decay": 0.3, "initial_accumulator_value": 2.0}),
]


def assert_close(one, other):
    torch.testing.assert_close(one, other, rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize(("name", "options"), NAMESAKES, ids=str)
def test_it_agrees_with_torch_in_float64(name, options):
    ours = getattr(optim, name)([parameter(515)], lr=0.05, **options)
    theirs = getattr(torch.optim, name)([parameter(515, torch.float64, "cpu")], lr=0.05, **options)
    assert_close(step(ours, *gradients(4, 515)), step(theirs, *gradients(4, 515)))
    for key in state_of(ours).keys() - {"step"}:
        assert_close(state_of(ours)[key].cpu().double(), state_of(theirs)[key])


@pytest.mark.parametrize("name", ["Adam", "AdamW", "SGD", "RMSprop", "Adagrad"])
def test_the_arguments_and_defaults_are_torchs(name):
    ours, theirs = (inspect.signature(getattr(m, name)).parameters for m in (optim, torch.optim))
    in_order = [key for key, one in ours.items() if one.kind == one.POSITIONAL_OR_KEYWORD]
    assert in_order == list(theirs)[: len(in_order)]
    defaults = {key: one.default for key, one in theirs.items() if key != "params"}
    plain, told = (getattr(optim, name)([parameter(1)], **given) for given in ({}, defaults))
    assert plain.defaults.items() <= told.defaults.items()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Lion", {}),
        ("Lion", {"lr": 0.05, "betas": (0.6, 0.8), "weight_decay": 0.3}),
        ("AdEMAMix", {}),
        ("AdEMAMix", {"lr": 0.05, "betas": (0.6, 0.8, 0.9), "t_alpha": 4, "t_beta3": 4}),
    ],
    ids=str,
)
def test_it_agrees_with_bitsandbytes(name, options):
    ours = getattr(optim, name)([parameter(515)], **options)
    peers = pytest.importorskip("bitsandbytes").optim
    theirs = getattr(peers, name)([parameter(515, device="cpu")], **options)
    assert_close(step(ours, *gradients(4, 515)), step(theirs, *gradients(4, 515)))


def test_the_warm_ups_of_ademamix_end():
    """Beyond t_beta3, the formula for the third beta has a pole."""
    early, plain = (optim.AdEMAMix([parameter(9)], t_alpha=t, t_beta3=t) for t in (1, None))
    assert_same(step(early, *gradients(3, 9)), step(plain, *gradients(3, 9)))


def test_decoupled_decay_comes_before_the_step():
    p = torch.ones(1, device=torch_device(), requires_grad=True)
    after = step(optim.AdamW([p], lr=0.1, weight_decay=0.1), torch.ones(1))
    assert after.item() == pytest.approx(0.89, abs=1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_narrow_parameter_is_rounded_once_and_its_state_is_not(dtype):
    narrow = optim.AdamW([p := parameter(515, dtype)], lr=0.1)
    wide = torch.optim.AdamW([q := parameter(515, torch.float64, "cpu")], lr=0.1)
    for gradient in gradients(3, 515):
        tiny = (gradient * 1e-4).to(dtype)  # float16 cannot hold its square
        q.data.copy_(p.detach())
        half_step = torch.finfo(dtype).eps / 2
        torch.testing.assert_close(step(narrow, tiny), step(wide, tiny), rtol=half_step, atol=1e-6)
    assert state_of(narrow)["exp_avg_sq"].dtype == torch.float32


@pytest.mark.parametrize("shape", [(), (0,), (1,), (255,), (256,), (3, 683)], ids=str)
def test_any_size(shape):
    ours, theirs = optim.Adam([parameter(shape)]), torch.optim.Adam([parameter(shape)])
    assert_close(step(ours, *gradients(2, shape)), step(theirs, *gradients(2, shape)))


@pytest.mark.parametrize(
    "part", [lambda x: x.T, lambda x: x[1:, ::2], lambda x: x.view(-1)[1:-1]], ids=range(3)
)
def test_any_strides_and_nothing_beside_them(part):
    def trained(kind):
        whole = parameter((30, 20)).detach()
        p = part(whole).requires_grad_()
        p.grad = part(normal(1, (30, 20)).to(whole))
        kind([p], lr=0.1).step()
        return whole

    assert_close(trained(optim.Adam), trained(torch.optim.Adam))


@pytest.mark.thorough
@pytest.mark.parametrize("options", [{}, BLOCK_WISE, STATIC], ids=str)
def test_a_warp_takes_several_blocks(options, monkeypatch):
    def trained():
        optimizer = optim.Adam([parameter()], **options)
        step(optimizer, *gradients(2))
        return snapshot(optimizer)

    wide = trained()
    monkeypatch.setattr(optimizer_launch, "MOST_BLOCKS", 2)
    assert_same(trained(), wide)


def test_groups_a_scheduler_a_closure_and_a_parameter_that_joins_late():
    def trained(kind):
        a, b, late = (parameter(size) for size in (5, 6, 7))
        optimizer = kind([{"params": [a, late]}, {"params": [b], "weight_decay": 0.5}])
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6)

        def closure():
            optimizer.zero_grad()
            loss = sum(p.pow(4).sum() for p in (a, b, late)[: 2 + (schedule.last_epoch > 1)])
            loss.backward()
            return loss

        losses = [(optimizer.step(closure), schedule.step())[0] for _ in range(4)]
        return losses, a, b, late

    assert_close(trained(optim.AdamW), trained(torch.optim.AdamW))


def test_autograd_knows_that_the_parameter_has_changed():
    loss = (p := parameter(5)).square().sum()
    step(optim.SGD([p]), torch.ones(5))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_skip_zeros_leaves_the_parameter_and_its_state():
    optimizer, (first, second) = optim.AdamW([parameter(515)], skip_zeros=True), gradients(2, 515)
    before, mean = step(optimizer, first), state_of(optimizer)["exp_avg"].clone()
    second[::3] = 0
    assert torch.equal(step(optimizer, second) == before, second == 0)
    assert torch.equal((state_of(optimizer)["exp_avg"] == mean).cpu(), second == 0)


@pytest.mark.parametrize("percentile", [1, 50, 98, 99])
def test_percentile_clipping(percentile):
    optimizer = optim.SGD([parameter()], lr=1, percentile_clipping=percentile)
    first = normal(1)
    step(optimizer, first)
    state = state_of(optimizer)
    assert_close(state["gradient_norms"].cpu(), first.square().sum().expand(100))

    history = (normal(2, 100).abs() * 10).round() * 100 + 100  # with ties
    state["gradient_norms"].copy_(history)
    state["step"] = 206
    for slot, gradient in ((7, normal(3) * 5), (8, normal(4) / 100), (9, normal(5))):
        history[slot] = gradient.square().sum()
        factor = (history.sort().values[percentile] / history[slot]).sqrt().clamp(max=1)
        before = step(optimizer)
        assert_close(before - step(optimizer, gradient), (gradient * factor).double())
    assert_close(state["gradient_norms"].cpu(), history)


@pytest.mark.parametrize("cap", [0.01, 100])
def test_max_unorm_caps_the_direction(cap):
    ours, free = optim.Adam([parameter()], 0.5, max_unorm=cap), optim.Adam([parameter()], 0.5)
    for gradient in gradients(2):
        before, free_before = step(ours), step(free)
        direction = (free_before - step(free, gradient)) / 0.5
        factor = (cap * before.norm() / direction.norm()).clamp(max=1)
        assert_close(step(ours, gradient), before - 0.5 * factor * direction)


def test_a_start_of_zeros_does_not_stop_learning():
    p = torch.zeros(5, device=torch_device(), requires_grad=True)
    optimizer = optim.SGD([p], lr=1, max_unorm=0.1, percentile_clipping=5)
    assert step(optimizer, torch.zeros(5), torch.ones(5)).tolist() == [-1] * 5


def test_two_parameters_in_one_memory_both_take_their_step():
    memory = torch.ones(4)
    both = [torch.nn.Parameter(memory) for _ in range(2)]
    for one in both:
        one.grad = torch.ones(4)
    optim.SGD(both, lr=0.25).step()
    assert memory.tolist() == [0.5] * 4
