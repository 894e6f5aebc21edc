"""Profiles and benchmarks where the times are real."""

import shutil

import numpy as np
import pytest
import torch

import kernelsteps as ks
from kernelsteps.bench import stored
from kernelsteps.measure import occupancy
from kernelsteps.profiling import nsight
from kernelsteps.runtime import cards, gpu
from kernelsteps.runtime.call import Launch
from kernelsteps.runtime.raw import compiled
from tests.course import kernels

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("threads", "shared"), [(32, 0), (96, 9000), (1024, 0), (128, 40000)])
def test_occupancy_is_the_drivers(threads, shared):
    kernel, device = compiled(ks.RawKernel(kernels.TRANSPOSE, "transpose")), gpu.current_device()
    torch.zeros(1, device="cuda")  # which makes a context
    function = cards.driver().CUfunction(gpu.loaded(kernel, device).ptr)
    reply = cards.driver().cuOccupancyMaxActiveBlocksPerMultiprocessor(function, threads, shared)
    launch = Launch(kernel, (1, 1, 1), (threads, 1, 1), shared)
    ours = occupancy.of(launch, cards.multiprocessor(device), 1)
    assert ours.blocks == cards.unwrap(reply)


def test_the_stored_sm_is_an_h100s():
    if cards.card(gpu.current_device()).name != stored.whole().machine.card.partition(" (")[0]:
        pytest.skip("this is another card")
    assert cards.multiprocessor(gpu.current_device()) == stored.SM


def test_a_rung_is_timed_on_this_card():
    found = ks.profile("gemm_shared_tiles", shape=(2048, 2048, 2048), nsight=False)
    assert 0.02 < found.tflops * 1e12 / found.ceilings.roof(found.work.arithmetic).flops < 1
    assert found.bottleneck.busiest.value == "shared memory" and "stored" not in repr(found)


@pytest.mark.parametrize("place", [np.asarray, lambda x: torch.from_numpy(x).cuda()])
def test_a_launch_is_timed_on_copies(place):
    x, y = (place(np.full((2048, 2048), value, "f4")) for value in (1, 0))
    kernel = ks.RawKernel(kernels.TRANSPOSE, "transpose")
    found = ks.profile(kernel, (64, 64), (32, 32), (x, y, 2048), nsight=False)
    assert 0.1 < max(found.bottleneck.shares.values()) < 1.2 and not y.any()


@pytest.mark.skipif(not shutil.which("ncu"), reason="Nsight Compute is not installed")
def test_nsight_counts_the_conflicts_that_the_simulator_does():
    args = np.ones((1024, 1024), "f4"), np.ones((1024, 1024), "f4"), 1024
    found = ks.profile(ks.RawKernel(kernels.TRANSPOSE, "transpose"), (32, 32), (32, 32), args)
    if found.nsight.why_missing == nsight.NOT_PERMITTED:
        pytest.skip("Nsight Compute may not read this card's counters")
    expected = pytest.approx(found.work.counters.shared_load_conflicts, rel=0.2)
    assert found.nsight.values.get("Bank conflicts of loads") == expected, found.nsight.why_missing


@pytest.mark.parametrize("operation", kernels.OPERATIONS)
def test_a_readers_kernel_is_timed_beside_the_peer(operation):
    make, shape, _ = kernels.OPERATIONS[operation]
    found = ks.benchmark(make(), operation, shape=shape, rungs=[])
    assert found.yours.kernel.endswith("(yours)") and 1e-7 < found.yours.seconds.median < 1e-2
