"""What only a real GPU has: managed memory, streams, graphs, and bitsandbytes' own kernels."""

import copy

import pytest
import torch

from kernelsteps import optim
from kernelsteps.optim import paging
from kernelsteps.runtime import memory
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

pytestmark = pytest.mark.gpu
LARGE = paging.SMALLEST_PAGED + 3
EVERY_PASS = STATIC | {"percentile_clipping": 5, "max_unorm": 0.1}


@pytest.mark.parametrize("options", [{}, BLOCK_WISE], ids=str)
def test_paged_state_is_managed_and_changes_no_bit(options, monkeypatch):
    prefetched, prefetch = [], memory.prefetch

    def watched(tensor, *more, **named):
        prefetch(tensor, *more, **named)  # it refuses memory that the driver does not manage
        prefetched.append(tensor.numel())

    monkeypatch.setattr(memory, "prefetch", watched)
    plain, paged = (optim.Adam([parameter(LARGE)], paged=on, **options) for on in (False, True))
    first, second = gradients(2, LARGE)
    step(plain, first)
    step(paged, first)
    loaded = optim.Adam([paged.param_groups[0]["params"][0].detach().clone()], paged=True)
    loaded.load_state_dict(plain.state_dict())
    step(plain, second)
    for one in (copy.deepcopy(paged), loaded, paged):
        step(one, second)
        assert_same(snapshot(one), snapshot(plain))
    assert prefetched == [LARGE] * 8


def test_a_step_follows_the_current_stream_and_waits_for_nothing():
    expected, optimizer = (optim.Adam([parameter()], **EVERY_PASS) for _ in range(2))
    first, second = (gradient.cuda() for gradient in gradients(2))
    step(expected, first, second)
    (p,) = optimizer.param_groups[0]["params"]
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        step(optimizer, first)  # it also gives this stream its scratch memory
        torch.cuda._sleep(10**9)
        p.grad.copy_(second)
        optimizer.step()
        assert not side.query()
    side.synchronize()
    assert_same(snapshot(optimizer), snapshot(expected))


def test_sums_over_many_blocks_give_the_same_bits_every_time():
    size, runs = 20_000_003, []
    start, gradient = (torch.randn(size, device="cuda") for _ in range(2))
    for _ in range(2):
        optimizer = optim.Adam([p := start.clone()], **EVERY_PASS)
        for factor in (1, 3):
            p.grad = gradient * factor
            optimizer.step()
        runs.append(snapshot(optimizer))
    assert_same(*runs)
    found = state_of(optimizer)["gradient_norms"][0].double()
    torch.testing.assert_close(found, gradient.double().square().sum(), rtol=1e-5, atol=0)


def test_the_state_follows_its_parameter_from_the_cpu():
    moved, stayed = optim.Adam([p := parameter(device="cpu")]), optim.Adam([parameter()])
    step(moved, normal(1))
    p.grad = None
    p.data = p.data.cuda()
    assert_same(step(moved, normal(2)), step(stayed, normal(1), normal(2)))


def test_a_graph_cannot_capture_a_step():
    optimizer = optim.Adam([p := parameter()])
    step(optimizer, normal(1))
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        p.grad.mul_(2)
        with pytest.raises(RuntimeError, match="outside the capture"):
            optimizer.step()


def test_8_bit_adam_agrees_with_bitsandbytes_kernel():
    theirs = pytest.importorskip("bitsandbytes").optim.Adam8bit([parameter(LARGE)])
    ours = optim.Adam([parameter(LARGE)], **BLOCK_WISE)
    start, one, other = step(ours), *(step(o, *gradients(10, LARGE)) for o in (ours, theirs))
    assert (one - other).abs().mean() < 0.05 * (other - start).abs().mean()
