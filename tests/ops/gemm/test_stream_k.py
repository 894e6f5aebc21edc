"""gemm_stream_k is exact however its tiles are shared, and gives the same bits every time."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kernelsteps as ks
from kernelsteps.ops.gemm import plans, stream_k
from kernelsteps.ops.gemm.other_kernels import STREAM_K
from kernelsteps.ops.gemm.stream_k import Sharing
from kernelsteps.ops.gemm.tilings import TilingProblem
from kernelsteps.runtime.call import watching
from tests.ops.linear.test_linear import require
from tests.support import H100, torch_device


def integers(*shape, seed=0):
    values = torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(seed))
    return values.to(torch_device(), torch.float16)


def shared(function, *arrays, workers, whole=0, **options):
    """Its result with all but `whole` tiles shared among so many workers."""
    require(STREAM_K, torch.float16)

    planned = plans.planned

    def forced(*arguments):
        plan = planned(*arguments)
        tiles = plan.sharing.whole_tiles + plan.sharing.shared_tiles
        sharing = Sharing(plan.sharing.steps, whole, tiles - whole, workers, workers)
        return plan._replace(sharing=sharing)

    with pytest.MonkeyPatch.context() as patch, watching():  # a watched call is not replayed
        patch.setattr(plans, "planned", forced)
        return function(*arrays, **options, kernel=STREAM_K.name)


def test_three_tiles_on_two_workers():
    a, b = integers(100, 136), integers(520, 136, seed=1)
    c = shared(ks.matmul, a, b, trans_b=True, workers=2)
    assert torch.equal(c.float(), a.float() @ b.float().T)


@pytest.mark.thorough
@settings(max_examples=8)
@given(st.integers(1, 3), st.integers(1, 5), st.data())
def test_any_share_of_a_batch(batches, steps, data):
    whole = data.draw(st.integers(0, batches - 1))
    workers = data.draw(st.integers(1, (batches - whole) * steps))
    a, b = integers(batches, 20, 64 * steps), integers(batches, 64 * steps, 40, seed=1)
    c = shared(ks.matmul, a, b, workers=workers, whole=whole)
    assert torch.equal(c.float(), a.float() @ b.float())


@pytest.mark.thorough
def test_the_epilogue_comes_once_and_after_the_whole_sum():
    a, b, c, bias = integers(21, 192), integers(192, 56, seed=1), integers(21, 56), integers(56)
    expected = (2 * a.float() @ b.float() + 3 * c + bias).relu()
    shared(ks.gemm_with_bias, a, b, bias, c, alpha=2, beta=3, activation="relu", workers=3)
    assert torch.equal(c.float(), expected)


@pytest.mark.thorough
def test_partial_sums_stay_in_float32():
    a, b = (torch.zeros(8, 128, dtype=torch.float16, device=torch_device()) for _ in "ab")
    a[:, 0], a[:, 64], b[:, 0], b[:, 64] = 512, -512, 256, 256
    assert not shared(ks.matmul, a, b, trans_b=True, workers=2).any()


@pytest.mark.thorough
def test_stages_set_the_depth_of_the_ring():
    a, b = integers(20, 640), integers(640, 40, seed=1)
    with watching() as launches:
        for stages in (2, 3):
            c = shared(ks.gemm, a, b, stages=stages, workers=2)
            assert torch.equal(c.float(), a.float() @ b.float())
    two, three = (one.shared_bytes for one in launches if one.kernel.name == STREAM_K.name)
    assert three - two == (128 + 256) * 128


@pytest.mark.thorough
def test_a_replay_has_partial_sums_of_its_own(replays):
    require(STREAM_K, torch.float16)
    for seed in range(3):
        a, b = integers(8, 1024, seed=seed), integers(1024, 8, seed=9)
        c = ks.matmul(a, b, dtype="float32", kernel=STREAM_K.name)
        assert torch.equal(c, a.float() @ b.float())
    assert replays


@pytest.mark.gpu
def test_the_bits_repeat_when_every_sm_shares():
    require(STREAM_K, torch.float16)
    a, b = (torch.randn(size, 8192, device="cuda").half() for size in (300, 1100))
    first, *others = (ks.matmul(a, b, trans_b=True, kernel=STREAM_K.name) for _ in range(200))
    torch.testing.assert_close(first, a @ b.T, atol=0.5, rtol=2e-3)
    assert all(torch.equal(first, other) for other in others)


def last_wave(tiles, steps):
    """How the rung's 66 pairs of blocks share so many tiles."""
    schedule = plans.Schedule(128, 256, cluster_m=2, last_wave=plans.EVENLY)
    work = TilingProblem(1, 256, 256 * tiles, 128 * steps, True)
    return plans.planned(schedule, work, H100).sharing


def test_only_a_ragged_wave_with_steps_to_spare_is_shared():
    assert last_wave(132, 128) == Sharing(128, 132, 0, 1, 66)
    assert last_wave(70, 2) == Sharing(2, 70, 0, 1, 66)
    assert last_wave(70, 128) == Sharing(128, 66, 4, 66, 66)
    assert last_wave(2, 30) == Sharing(30, 0, 2, 10, 10)


def test_the_kernels_boundaries_fit_32_bits():
    assert 132 * 132 * stream_k.MOST_STEPS < 2**32
    assert last_wave(65, stream_k.MOST_STEPS + 1).shared_tiles == 0
