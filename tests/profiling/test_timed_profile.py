"""The paths that a profile takes on a GPU, in the simulator with the timer mocked."""

import numpy as np
import pytest

import kernelsteps as ks
from kernelsteps.bench import work
from kernelsteps.profiling import api as profiling
from kernelsteps.profiling import nsight
from tests.bench.pretence import SECONDS
from tests.cli.test_commands import NAIVE
from tests.profiling.profiles import small
from tests.support import T4

pytestmark = pytest.mark.usefixtures("races")


@pytest.fixture
def jobs(monkeypatch):
    """Those that would have gone to Nsight Compute."""
    found = []

    def read(kernel, job):
        found.append(job)
        return nsight.Reading({"L2 hits, %": 12.5})

    monkeypatch.setattr(nsight, "read", read)
    return found


def test_on_a_gpu_a_rung_is_raced_and_handed_to_nsight(races, jobs):
    found = ks.profile("gemm_coalesced", shape=(64, 96, 32))
    assert races[0] == ["gemm_coalesced", "cuBLAS"]
    assert found.seconds == SECONDS and found.ceilings.bandwidth == 1e12
    assert "L2 hits, %  12.5" in repr(found) and "stored" not in repr(found)
    assert [report.kernel for _, report in work.dry_run(jobs[0].run)] == ["gemm_coalesced"]


def test_on_a_gpu_a_wrong_rung_gets_no_time(edit):
    edit(NAIVE, "sum = 0.0f", "sum = 1.0f")
    with pytest.raises(ks.KernelError, match="gemm_naive is wrong"):
        ks.profile("gemm_naive", shape=(32, 32, 32))


def test_a_rung_that_the_card_lacks_is_profiled_for_the_stored_one(races, monkeypatch):
    monkeypatch.setattr(profiling.backends, "card", lambda: T4)
    found = ks.profile("w4a16_wgmma")
    assert not races and "needs a Hopper card" in found.markdown() and "stored run" in repr(found)


def test_on_a_gpu_a_launch_is_timed_on_copies_and_its_counters_start_afresh(
    races, monkeypatch, jobs
):
    times = profiling.timer.in_graphs
    monkeypatch.setattr(
        profiling.timer, "in_graphs", lambda *given: times(*given) and times(*given)
    )
    count, out = np.zeros(1, "i4"), np.zeros(64, "i4")
    found = small(
        "x[atomicAdd(n, 1)] = i;", count, out, threads=64, block=32, head="int* n, int* x"
    )
    assert ["small"] in races and found.seconds == SECONDS and len(jobs) == 1
    assert not count.any() and not out.any() and "resetting" in found.markdown()


def test_a_faulty_launch_is_never_timed(races):
    with pytest.raises(ks.KernelError, match="out of bounds"):
        small("x[i + 1] = 0;")
    assert not races
