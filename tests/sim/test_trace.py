"""What the trace notes of a launch's first block, in kernels that no lesson has."""

import numpy as np
import pytest

from tests.sim.support import kernel, zeros


@pytest.mark.parametrize("number", ["1", "1U", "01", "0x1"])
@pytest.mark.parametrize("wait", ["cp.async.wait_group", "wgmma.wait_group.sync.aligned"])
def test_a_waits_number_in_any_spelling(wait, number):
    report = kernel(f'asm volatile("{wait} {number};");').simulate((1,), (128,), (zeros(),))
    assert [event.newest for event in report.trace.events] == [1]


@pytest.mark.parametrize("choice", ["a : b", "b : a"])
def test_lanes_in_two_shared_arrays_are_all_there(choice):
    body = f"""__shared__ int a[32], b[32];
      a[t] = b[t] = t;
      __syncthreads();
      x[t] = (x[t] ? {choice})[t];"""
    report = kernel(body).simulate((1,), (32,), (np.arange(32, dtype=np.int32) % 2,))
    (read,) = (one for one in report.trace.requests if one.space == "shared" and not one.writes)
    assert (read.offsets >= 0).all()


@pytest.mark.parametrize(("choice", "lanes"), [("blockIdx.x", [32]), ("t % 4", [8, 24])])
def test_one_instruction_that_reaches_two_arrays(choice, lanes):
    choosing = kernel(f"({choice} ? y : x)[t] = 1;", "int* x, int* y")
    report = choosing.simulate((2,), (32,), (zeros(), zeros()))
    assert sorted((one.offsets >= 0).sum() for one in report.trace.requests) == lanes
    assert report.counters.global_store_requests == 2
