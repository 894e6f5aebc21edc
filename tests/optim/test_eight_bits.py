"""8-bit state: a step is the 32-bit step on the decoded state, which is then encoded again."""

import math

import pytest
import torch

from kernelsteps import optim
from tests.optim.training import (
    BLOCK_WISE,
    SIZE,
    SQUARES,
    STATIC,
    assert_same,
    book,
    decoded,
    gradients,
    normal,
    parameter,
    scales,
    state_of,
    step,
)

RULES = [
    ("Adam", {}),
    ("AdEMAMix", {}),
    ("Lion", {}),
    ("SGD", {"momentum": 0.9}),
    ("RMSprop", {}),
    ("Adagrad", {}),
]
both_formats = pytest.mark.parametrize("form", [BLOCK_WISE, STATIC], ids=["block_wise", "static"])


def largest(values, block):
    """For each element, the largest size in its block."""
    return torch.cat([part.abs().max().expand(len(part)) for part in values.split(block)])


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "options", "dtype"),
    [
        *((name, options | BLOCK_WISE, torch.float32) for name, options in RULES),
        ("RMSprop", {"momentum": 0.9, **BLOCK_WISE}, torch.float32),
        ("Adam", BLOCK_WISE, torch.bfloat16),
        ("Adam", {"max_unorm": 0.1, **BLOCK_WISE}, torch.float32),
        ("Adam", {"max_unorm": 0.1, "percentile_clipping": 5, **STATIC}, torch.float32),
        ("AdEMAMix", STATIC, torch.float32),
    ],
    ids=str,
)
def test_a_step_decodes_updates_and_takes_the_nearest_code(name, options, dtype):
    kind, sizes = getattr(optim, name), 10 ** normal(9)
    narrow = kind([parameter(dtype=dtype)], lr=0.1, **options)
    wide = kind([parameter(dtype=dtype)], lr=0.1, **options | {"state_bits": 32})
    for growth, gradient in enumerate(gradients(2), 1):
        gradient = gradient * sizes * growth**3
        within = {"rtol": 2 * torch.finfo(dtype).eps, "atol": 5e-6}
        torch.testing.assert_close(step(narrow, gradient), step(wide, gradient), **within)
        coded, exact = state_of(narrow), state_of(wide)
        for key in exact.keys() - {"step", "gradient_norms"}:
            values, scale = exact[key].cpu(), scales(coded, key)
            block = 256 if options.get("block_wise", True) else SIZE
            torch.testing.assert_close(scale.abs(), largest(values, block), rtol=1e-5, atol=0)
            allowed = book(key)[key in SQUARES :]  # no square here is 0
            least = ((values / scale)[:, None] - allowed).abs().amin(1)
            error = ((values - decoded(coded, key)) / scale).abs()
            assert (error <= least + 1e-5 * (values / scale).abs() + 1e-7).all()
            exact[key].copy_(decoded(coded, key))


@pytest.mark.thorough
@pytest.mark.parametrize(("name", "options"), RULES, ids=str)
def test_it_is_as_close_to_32_bits_as_bitsandbytes_is(name, options):
    peers = pytest.importorskip("bitsandbytes").optim
    ours, exact = (
        getattr(optim, name)([parameter()], 0.01, **options, state_bits=bits) for bits in (8, 32)
    )
    theirs = getattr(peers, f"{name}8bit")([parameter(device="cpu")], 0.01, **options)
    start = step(exact)
    ours, exact, theirs = (step(one, *gradients(4)) for one in (ours, exact, theirs))
    moved = (exact - start).abs().mean()
    assert (ours - theirs).abs().mean() < 0.05 * moved
    assert 0 < (ours - exact).abs().mean() < 1.1 * (theirs - exact).abs().mean() + 0.002 * moved


@both_formats
def test_the_state_takes_a_quarter_of_the_memory(form):
    def size(options, count=SIZE):
        step(optimizer := optim.Adam([parameter(count)], **options), normal(1, count))
        return sum(one.nbytes for one in state_of(optimizer).values() if torch.is_tensor(one))

    assert 0.25 < size(form) / size({}) <= 0.26
    assert size(form, 4095) == size({}, 4095)


@both_formats
def test_zeros_stay_zeros(form):
    optimizer, gradient = optim.Adam([parameter()], **form), normal(1)
    start = step(optimizer)
    assert_same(step(optimizer, torch.zeros(SIZE)), start)
    gradient[250:600] = 0
    assert torch.equal(step(optimizer, gradient, gradient) == start, gradient == 0)
    for name in ("exp_avg", "exp_avg_sq"):
        assert not decoded(state_of(optimizer), name)[250:600].any()


@both_formats
def test_a_square_too_small_for_the_map_does_not_make_a_huge_step(form):
    optimizer, gradient = optim.Adam([parameter()], lr=0.01, **form), torch.full((SIZE,), 1e-4)
    gradient[::256] = 1  # beside which the others' m has a code, and their v is nearest to 0
    before = step(optimizer, gradient)
    moves = (step(optimizer, torch.zeros(SIZE)) - before).abs()
    assert moves.min() > 0 and moves.max() < 0.01


def test_a_negative_extreme_does_not_wear_away():
    optimizer = optim.SGD([parameter()], momentum=1, **BLOCK_WISE)
    step(optimizer, -normal(1).abs())
    before = decoded(state_of(optimizer), "momentum_buffer")
    step(optimizer, torch.zeros(SIZE), torch.zeros(SIZE))
    assert_same(decoded(state_of(optimizer), "momentum_buffer"), before)


def test_what_lies_beyond_a_short_block_is_no_part_of_its_scale():
    optimizer = optim.SGD([parameter()], momentum=1, **BLOCK_WISE)
    step(optimizer, torch.ones(SIZE), torch.full((SIZE,), -0.75))
    assert state_of(optimizer)["momentum_buffer_scales"].unique().tolist() == [0.25]


def test_a_state_that_has_faded_to_subnormals_stays_finite():
    optimizer = optim.Adam([parameter()], **BLOCK_WISE)
    gradient = torch.where(normal(1) > 0, 1e-39, 0)
    assert step(optimizer, gradient, gradient).isfinite().all()
    assert not decoded(state_of(optimizer), "exp_avg")[gradient == 0].any()


@pytest.mark.parametrize(
    "options", [{}, BLOCK_WISE, STATIC | {"max_unorm": 0.1, "percentile_clipping": 5}], ids=str
)
def test_a_gradient_that_is_not_finite_spoils_only_its_own_element(options):
    spoiled, clean = (optim.Adam([parameter()], **options) for _ in range(2))
    first, second = gradients(2)
    places = [3, 700, SIZE - 1]
    first[places], second[places] = 0, 0
    for optimizer in (spoiled, clean):  # so that they are no part of the parameter's norm
        optimizer.param_groups[0]["params"][0].data[places] = 0
    expected = step(clean, first, second)
    first[places], expected[places] = torch.tensor([math.inf, math.nan, -math.inf]), math.nan
    torch.testing.assert_close(step(spoiled, first, second), expected, equal_nan=True)


def test_adagrads_initial_sum_is_stored_exactly():
    optimizer = optim.Adagrad([parameter()], initial_accumulator_value=0.3, **BLOCK_WISE)
    step(optimizer, torch.zeros(SIZE))
    assert_same(decoded(state_of(optimizer), "sum"), torch.full((SIZE,), 0.3))
