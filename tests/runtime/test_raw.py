import subprocess
import sys

import numpy as np
import pytest
import torch

import kernelsteps as ks
from kernelsteps.runtime import gpu
from tests.support import card, simulated

SCALE = ks.RawKernel(
    """extern "C" __global__ void scale(const float* x, float* y, float by, int n) {
         int i = blockIdx.x * blockDim.x + threadIdx.x;
         if (i < n) y[i] = by * x[i];
       }""",
    "scale",
)
SHARED = ks.RawKernel(
    """extern "C" __global__ void last(int* out, int bytes) {
         extern __shared__ char dynamic[];
         __shared__ volatile char one;
         one = 1;
         dynamic[bytes - 1] = 41;
         __syncthreads();
         *out = dynamic[bytes - 1] + one;
       }""",
    "last",
)


@pytest.mark.parametrize("scalars", [(2.0, 100), (2, np.int32(100)), (np.float32(2), 100)])
def test_every_kind_of_array(scalars):
    x = np.arange(100, dtype=np.float32)
    on_device = () if simulated() else (lambda x: torch.tensor(x).cuda(), gpu.cupy().array)
    for convert in (np.array, torch.tensor, *on_device):
        y = convert(0 * x)
        SCALE((2,), (64,), (convert(x), y, *scalars))
        assert y.tolist() == (2 * x).tolist()


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("view", [lambda x: x.T, lambda x: x[:, ::2], lambda x: x[:, 0]])
def test_an_array_whose_last_axis_is_not_contiguous_is_refused(convert, view):
    x, y = view(convert(np.ones((4, 4), np.float32))), np.zeros(4, np.float32)
    with pytest.raises(ValueError, match=r"last axis is not contiguous.*x\.contiguous\(\)"):
        SCALE((1,), (4,), (x, y, 1.0, 4))


def test_rows_with_gaps_between_them_are_the_kernel_s_business():
    x, y = np.arange(16, dtype=np.float32).reshape(4, 4), np.zeros(6, np.float32)
    SCALE((1,), (6,), (x[1:3, :2], y, 1.0, 6))
    assert y.tolist() == [4, 5, 6, 7, 8, 9]


def test_host_arrays_that_share_memory_share_it_on_the_device():
    x = np.arange(8, dtype=np.float32)
    SCALE((1,), (8,), (x, x, 2.0, 8))
    SCALE((1,), (8,), (x, x[4:], -1.0, 4))
    assert x.tolist() == [0, 2, 4, 6, 0, -2, -4, -6]


def test_a_record_goes_by_value_and_options_reach_the_compiler():
    code = """struct Pair { int a; float b; };
              extern "C" __global__ void add(Pair p, float* out) { *out = p.a + p.b + EXTRA; }"""
    pair, out = np.array([(2, 0.5)], [("a", "i4"), ("b", "f4")]), np.zeros(1, np.float32)
    ks.RawKernel(code, "add", options=("-DEXTRA=10",))((1,), (1,), (pair, out))
    assert out[0] == 12.5


def test_static_and_dynamic_shared_memory_together_opt_in():
    out = np.zeros(1, np.int32)
    SHARED((1,), (1,), (out, 48 * 1024), shared_mem=48 * 1024)
    assert out[0] == 42
    with pytest.raises(ValueError, match=f"at most {card().shared_bytes}"):
        SHARED((1,), (1,), (out, 1), shared_mem=card().shared_bytes)


@pytest.mark.parametrize(
    ("grid", "block", "text"),
    [((1, 65536), (1,), "grid is"), ((1,), (0,), "block is"), ((1,), (64, 32), "2048 threads")],
)
def test_limits(grid, block, text):
    y = np.zeros(4, np.float32)
    with pytest.raises(ValueError, match=text):
        SCALE(grid, block, (y + 1, y, 1.0, 4))
    assert not y.any()


def test_an_empty_grid_does_nothing():
    y = np.zeros(4, np.float32)
    SCALE((0,), (4,), (y + 1, y, 1.0, 4))
    assert not y.any()


def test_a_compile_error_names_its_line():
    with pytest.raises(ks.CompileError, match=r"kernel\.cu:2: error"):
        ks.RawKernel('extern "C" __global__ void f() {\n  oops;\n}', "f")((1,), (1,), ())


@pytest.mark.gpu
def test_a_fault_is_a_kernel_error_that_says_what_to_do():
    program = """
import numpy as np, kernelsteps as ks
code = 'extern "C" __global__ void f(int* x) { x[1ll << 40] = 1; }'
try:
    ks.RawKernel(code, "f")((1,), (1,), (np.zeros(2, np.int32),))
except ks.KernelError as error:
    print(error)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "restart Python" in done.stdout


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: SCALE(4, (1,), ()), "grid is 4"),
        (lambda: SCALE((1,), (2.5,), ()), r"block is \(2.5,\)"),
        (lambda: SCALE((1,), (1,), np.ones(3)), "args must be a tuple"),
        (lambda: ks.RawKernel("", "f", options="-DX"), "tuple of strings"),
        (lambda: ks.RawKernel(None, "f"), "code is of type NoneType"),
    ],
)
def test_refused(call, text):
    with pytest.raises(TypeError, match=text):
        call()


def test_overlapping_host_arrays_keep_their_alignment():
    code = 'extern "C" __global__ void f(const float* x, float4* y) { *y = {*x, *x, *x, *x}; }'
    x = torch.arange(8.0).numpy()
    ks.RawKernel(code, "f")((1,), (1,), (x[1:], x[4:]))
    assert x.tolist() == [0, 1, 2, 3, 1, 1, 1, 1]


@pytest.mark.parametrize("dtype", ["float64", "int64", "float16"])
def test_an_array_of_the_wrong_type_is_refused(dtype):
    y = np.zeros(4, np.float32)
    with pytest.raises(TypeError, match=rf"0 \(`x`\) is an array of {dtype}.*float\*.*to float32"):
        SCALE((1,), (4,), (np.ones(4, dtype), y, 1.0, 4))


def test_nothing_is_public_by_accident():
    names = dir(ks.RawKernel("", "nothing"))
    public = ["code", "from_file", "name", "options", "simulate"]
    assert [name for name in names if name[0] != "_"] == public
    assert [name for name in dir(ks) if name[0] != "_"] == sorted(ks.__all__)
