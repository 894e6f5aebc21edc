"""A dependent launch is held to what the kernels ahead of it have done, also in other calls."""

import pytest
import torch

from tests.sim.support import diagnosis, kernel, zeros

WAIT, START = "cudaGridDependencySynchronize();", "cudaTriggerProgrammaticLaunchCompletion();"
ARRAYS = "int* x, int* y, int* z"
FIRST = kernel("if (t < 32) y[t] = x[t] + 1;", ARRAYS)


def after_first(body, between=None, dependent=True):
    _, _, z = arrays = zeros(), zeros(), zeros()
    FIRST.simulate((1,), (64,), arrays)
    if between:
        kernel(between, ARRAYS).simulate((1,), (64,), arrays, dependent=True)
    kernel(body, ARRAYS).simulate((1,), (64,), arrays, dependent=dependent)
    return z[0]


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ("z[t] = y[t];", "reads element 0 of argument 1 (`y`) before it has waited"),
        (f"int v = y[t]; {WAIT} z[t] = v;", "and f, which was launched ahead of it, writes that"),
        (f"x[t] = 5; {WAIT}", "launched ahead of it, reads around that"),
        (f"if (t >= 32) {WAIT} z[t] = y[t % 32];", "Thread (0, 0, 0)"),
        (f"{WAIT} z[t] = __ldg(y + t);", "with a non-coherent load"),
    ],
)
def test_mistake(body, text):
    error = diagnosis(after_first, body)
    assert (error.diagnosis, text in str(error)) == ("race with the previous kernel", True), error


@pytest.mark.parametrize(
    "body",
    [
        f"{WAIT} z[t] = y[t];",
        f"int v = __ldg(x + t) + y[32 + t % 32]; {WAIT} z[t] = v + y[t];",
        f"if (t == 63) {WAIT} __syncthreads(); z[t] = y[t];",
    ],
)
def test_correct(body):
    assert after_first(body) == 1


def test_an_ordinary_launch_needs_no_wait():
    assert after_first("z[t] = __ldg(y + t);", dependent=False) == 1


def test_a_kernel_that_lets_the_next_start_before_its_own_wait_hands_the_hazard_on():
    assert after_first("z[t] = y[t];", between=f"{WAIT} {START}") == 1
    error = diagnosis(after_first, "z[t] = y[t];", between=f"{START} {WAIT}")
    assert error.diagnosis == "race with the previous kernel"


def test_an_array_that_the_host_has_refilled_is_a_new_one():
    _, y, z = arrays = zeros(), zeros(), zeros()
    FIRST.simulate((1,), (64,), arrays)
    y[:] = 7
    kernel("z[t] = y[t];", ARRAYS).simulate((1,), (64,), arrays, dependent=True)
    assert z[0] == 7


@pytest.mark.gpu
def test_on_a_gpu():
    arrays = [torch.zeros(64, dtype=torch.int32, device="cuda") for _ in range(3)]
    FIRST((1,), (64,), arrays)
    kernel(f"{WAIT} z[t] = y[t];", ARRAYS)((1,), (64,), arrays, dependent=True)
    assert arrays[2].tolist() == [1] * 32 + [0] * 32


def test_the_runtimes_own_header_may_be_included():
    headers = "#include <cuda_device_runtime_api.h>\n#include <cooperative_groups.h>"
    kernel(f"{WAIT} x[t] = uint(2);", before=headers).simulate((1,), (64,), (x := zeros(),))
    assert (x == 2).all()
