"""gemm_any_shape is exact under every kind of plan, and gives the same bits every time."""

import dataclasses
import itertools
import random

import pytest
import torch

import kernelsteps as ks
from kernelsteps.ops.gemm import plans
from kernelsteps.ops.gemm.other_kernels import ANY_SHAPE
from kernelsteps.ops.gemm.plans import EQUAL_PARTS, EVENLY, Operands, Schedule
from tests.ops.gemm.test_stream_k import integers
from tests.ops.linear.test_linear import require

DIVIDED = Schedule(64, 32, blocks_per_sm=2, swapped=True, parts=3)
SWAPPED = Schedule(128, 80, swapped=True, cluster_m=2, last_wave=EVENLY)
UPRIGHT = Schedule(64, 96, cluster_m=2, cluster_n=2)
USUAL = Operands()
TWO_STRIPS = Schedule(256, 144, swapped=True, last_wave=EVENLY)
KINDS = [DIVIDED, SWAPPED, UPRIGHT, TWO_STRIPS]


def forced(schedule):
    require(ANY_SHAPE, torch.float16)
    return dataclasses.replace(ANY_SHAPE, schedule=schedule)


def assert_exact(schedule, m, n, k, operands=USUAL, batch=()):
    a = integers(*batch, m, k) if operands.a_along_k else integers(*batch, k, m).mT
    b = integers(*batch, n, k, seed=1).mT if operands.b_along_k else integers(*batch, k, n, seed=1)
    dtype = torch.float16 if operands.transposable else torch.float32
    c = ks.matmul(a, b, dtype=dtype, kernel=forced(schedule))
    assert torch.equal(c, (a.float() @ b.float()).to(dtype)), schedule


@pytest.fixture
def few_clusters(monkeypatch):
    """Room for two at a time, so that a small product takes several waves."""
    monkeypatch.setattr(plans, "_clusters_at_once", lambda size, card: 2)


@pytest.mark.parametrize("schedule", KINDS, ids=str)
def test_each_kind_of_plan(schedule):
    assert_exact(schedule, 70, 136, 776)


@pytest.mark.thorough
@pytest.mark.parametrize("tile", plans.TILES, ids=str)
def test_every_tile_both_ways_round(tile):
    m, n, _ = tile
    assert_exact(Schedule(*tile, swapped=True), n - 3, m + 8, 136)
    if n >= 64:
        assert_exact(Schedule(*tile), m - 3, n + 8, 136)


@pytest.mark.thorough
@pytest.mark.parametrize(("down", "across"), [(2, 1), (1, 2), (4, 1), (1, 4), (4, 2), (2, 4)])
def test_edges_that_leave_sharers_and_blocks_with_nothing(down, across, few_clusters):
    schedule = Schedule(64, 64, blocks_per_sm=2, cluster_m=down, cluster_n=across)
    assert_exact(schedule, 64 * down + 21, 64 * across + 40, 200)


@pytest.mark.thorough
@pytest.mark.parametrize("last_wave", [plans.WHOLE, EQUAL_PARTS, EVENLY])
@pytest.mark.parametrize("k", [64, 1096], ids=["shorter than the ring", "longer"])
def test_waves_of_a_batch(last_wave, k, few_clusters):
    assert_exact(Schedule(64, 112, swapped=True, last_wave=last_wave), 100, 136, k, batch=(3,))


@pytest.mark.thorough
@pytest.mark.parametrize("kinds", list(itertools.product((True, False), repeat=3)), ids=str)
def test_some_schedules_for_every_kind_of_operands(kinds):
    operands = Operands(*kinds)
    for schedule in random.Random(0).sample(list(plans.schedules(operands)), 2):
        assert_exact(schedule, 72, 200, 520, operands)


@pytest.mark.thorough
@pytest.mark.parametrize("tile", [(64, 64, 2), (128, 64, 1)], ids=["square", "tall"])
def test_more_tiles_than_a_band_each_way(tile):
    assert_exact(Schedule(*tile), 17 * tile[0] + 5, 136, 8)
    assert_exact(Schedule(*tile), tile[0] + 5, 17 * 64 + 8, 8)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "schedule", [DIVIDED, UPRIGHT, TWO_STRIPS._replace(swapped=False)], ids=str
)
def test_int8_sums_stay_exact_beyond_float32(schedule):
    a, b = (integers(rows, 1552, seed=rows).to(torch.int8) + 120 for rows in (70, 136))
    c = ks.matmul(a, b, trans_b=True, kernel=forced(schedule))
    assert c.min() > 2**24 and torch.equal(c.double(), a.double() @ b.double().T)


@pytest.mark.thorough
@pytest.mark.parametrize("parts", range(2, 9))
def test_any_number_of_parts(parts):
    assert_exact(DIVIDED._replace(parts=parts), 37, 72, 64 * 9 + 8, batch=(2,))


@pytest.mark.thorough
@pytest.mark.parametrize("schedule", KINDS, ids=str)
@pytest.mark.parametrize("shape", [(56,), (21, 1)], ids=["by column", "by row"])
def test_a_bias_keeps_its_axis(schedule, shape):
    a, b, bias = integers(21, 776), integers(56, 776, seed=1).T, integers(*shape, seed=2)
    c = ks.gemm_with_bias(a, b, bias, alpha=2, activation="relu", kernel=forced(schedule))
    assert torch.equal(c.float(), (2 * a.float() @ b.float() + bias).relu())


@pytest.mark.thorough
@pytest.mark.parametrize("k", [64, 776], ids=["whole", "divided"])
def test_the_librarys_plan_can_add_matrices(k):
    a, b, c, bias = integers(21, k), integers(k, 56, seed=1), integers(21, 56), integers(21, 56)
    product, old = a.float() @ b.float(), c.clone()
    ks.gemm(a, b, c, beta=3, kernel=forced(None))
    assert torch.equal(c.float(), product + 3 * old)
    assert torch.equal(ks.gemm_with_bias(a, b, bias, kernel=forced(None)).float(), product + bias)


@pytest.mark.thorough
@pytest.mark.parametrize("schedule", [DIVIDED, SWAPPED], ids=str)
def test_partial_sums_stay_in_float32(schedule):
    a, b = 0 * integers(8, 776), 0 * integers(8, 776)
    a[:, 0], a[:, -1], b[:, 0], b[:, -1] = 512, -512, 256, 256
    assert not ks.matmul(a, b, trans_b=True, kernel=forced(schedule)).any()


@pytest.mark.thorough
def test_a_nan_in_one_tile_stays_out_of_the_next(few_clusters):
    """The rows beyond an edge still hold the tile before."""
    a, b = integers(133, 64), integers(72, 64, seed=1)
    a[:128] = torch.nan
    c = ks.matmul(a, b, trans_b=True, kernel=forced(Schedule(64, 64, blocks_per_sm=2)))
    assert torch.equal(c[128:].float(), a[128:].float() @ b.float().T)


@pytest.mark.thorough
def test_a_replay_moves_the_maps_inside_the_plan(replays):
    require(ANY_SHAPE, torch.float16)
    for seed in range(3):
        a, b = integers(19, 776, seed=seed), integers(72, 776, seed=9 + seed)
        assert torch.equal(ks.matmul(a, b, trans_b=True).float(), a.float() @ b.float().T)
    assert replays


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(43, 13760, 2688), (300, 1096, 8192), (1100, 4360, 1032)])
def test_the_bits_repeat_in_a_chain_of_launches(shape):
    """Blocks leave while others still run, and the next launch has begun by then."""
    m, n, k = shape
    a, b = (torch.randn(size, k, device="cuda").half() for size in (m, n))
    expected, every = a @ b.T, list(plans.schedules(Operands()))
    tiles = (64, 48, 2), (64, 128, 1), (128, 64, 1), (192, 160, 1), (256, 144, 1)
    for schedule in random.Random(m).sample([one for one in every if one[:3] in tiles], 30):
        rung = forced(schedule)
        first, *others = (ks.matmul(a, b, trans_b=True, kernel=rung) for _ in range(20))
        torch.testing.assert_close(first, expected, atol=0.5, rtol=2e-3)
        assert all(torch.equal(first, other) for other in others), schedule
