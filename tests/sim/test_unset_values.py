"""A value that nothing has set is named where it does harm, and nowhere else."""

import numpy as np
import pytest

import kernelsteps as ks
from tests.sim.support import diagnosis, kernel

PARAMETERS, BEFORE = "float* x, int n", "#include <mma.h>"
# The body, for one warp with n = 5 and x all ones, and what the message says.
MISTAKES = {
    "a sum": (
        "float sum;\nfor (int i = 0; i < n; ++i) sum += x[32 + i];\nx[t] = sum;",
        "stores an undefined value, at\n    kernel.cu:5:  x[t] = sum;\nand that comes from a "
        "variable that has not been set, and is first used at\n    kernel.cu:4",
    ),
    "a sum of fixed length": (
        "float sum;\nfor (int i = 0; i < 16; ++i) sum += x[32 + i];\nx[t] = sum;",
        "stores an undefined value, at\n    kernel.cu:5:  x[t] = sum;\nand that comes from a "
        "variable that has not been set, and is first used at\n    kernel.cu:4",
    ),
    "sums of fixed length that a function adds to": (
        """auto add = [&](float* to, int i) { to[i % 4] += x[128 + i] * x[200]; };
           float4 sums;
           for (int i = 0; i < 16; ++i) add(&sums.x, i);
           reinterpret_cast<float4*>(x)[t] = sums;""",
        "a variable",
    ),
    "a sum of doubles, of which only a NaN is left": (
        "double sum; for (int i = 0; i < 8; ++i) sum += x[64 + i]; ((double*)x)[t] = sum;",
        "a variable",
    ),
    "a product of fixed length, beside a NaN that is meant": (
        """float product;
           for (int i = 0; i < 4; ++i) product = product * x[32 + i];
           x[t] = n ? product : __int_as_float(0x7fffffff);""",
        "a variable",
    ),
    "a maximum": (
        "float m; for (int i = 0; i < n; ++i) m = fmaxf(m, x[32 + i]); x[t] = m;",
        "a variable",
    ),
    "a minimum": (
        "float m; for (int i = 0; i < n; ++i) m = fminf(m, -x[32 + i]); x[t] = m;",
        "a variable",
    ),
    "an index": (
        "int at; for (int i = 0; i < n; ++i) at += x[32 + i]; x[t] = x[at];",
        "takes an address from",
    ),
    "a condition": (
        "int c; for (int i = 0; i < n; ++i) c += x[32 + i]; if (c > 9) x[t] = 0;",
        "branches on",
    ),
    "a local array": (
        "float a[16]; for (int i = 0; i < n; ++i) a[i] = x[32 + i]; x[t] = a[t % 8];",
        "Thread (5, 0, 0) of block (0, 0, 0) stores an undefined value",
    ),
    "a sum in a local array": (
        "float a[16]; for (int i = 0; i < n; ++i) a[i % 3] += 1; x[t] = a[t % 2];",
        "a local array or variable",
    ),
    "a sum that passes through shared memory": (
        "__shared__ int s[32]; int v;\nfor (int i = 0; i < n; ++i) v += x[32 + i];\n"
        "s[t] = v; __syncthreads(); x[t] = s[31 - t];",
        "first used at\n    kernel.cu:4",
    ),
    "a test for equality": (
        "int c; for (int i = 0; i < n; ++i) c += x[32 + i]; if (c == 3) x[t] = 0;",
        "branches on",
    ),
    "an atomic": ("float v; for (int i = 0; i < n; ++i) v += x[32]; atomicAdd(x, v);", "stores"),
    "a fragment": (
        """using namespace nvcuda::wmma;
           fragment<matrix_a, 16, 16, 16, half, row_major> a;
           fragment<matrix_b, 16, 16, 16, half, row_major> b;
           fragment<accumulator, 16, 16, 16, float> c;
           fill_fragment(a, 1), fill_fragment(b, 1);
           mma_sync(c, a, b, c);
           store_matrix_sync(x, c, 16, mem_row_major);""",
        "first used at\n    kernel.cu:8:  mma_sync",
    ),
    "a lane that has ended": (
        "if (t >= n) return;\nfloat v = __shfl_down_sync(~0u, x[t], 1);\nx[32 + t] = v;",
        "Thread (4, 0, 0) of block (0, 0, 0) stores an undefined value, at\n    kernel.cu:5",
    ),
    "a lane outside the mask": (
        "x[32 + t] = __shfl_down_sync(t < 16 ? 0xffff : 0xffff0000, x[t], 1);",
        "Thread (15, 0, 0)",
    ),
    "garbage that further shuffles hand on": (
        """if (t >= 8) return;
           float v = x[t];
           for (int d = 16; d; d /= 2) v += __shfl_down_sync(0xff, v, d);
           if (t == 0) x[0] = v;""",
        "in the shuffle at\n    kernel.cu:5",
    ),
}
# The body, and x[0] after it.
CORRECT = {
    "garbage only in lanes that drop it": (
        """if (t >= 8) return;
           float v = x[t];
           for (int d = 4; d; d /= 2) v += __shfl_down_sync(0xff, v, d);
           if (t == 0) x[0] = v;""",
        8,
    ),
    "garbage that a selection drops": (
        """if (t >= n) return;
           float v = x[t];
           for (int d = 16; d; d /= 2) {
             const float other = __shfl_down_sync(0x1f, v, d);
             v += t + d < n ? other : 0;
           }
           x[t] = v;""",
        5,
    ),
    "a sum of fixed length that is dropped": (
        "float sum; for (int i = 0; i < 4; ++i) sum += x[32 + i]; x[t] = n > 9 ? sum : 2;",
        2,
    ),
    "the part of a local array that is set": (
        "float a[16]; for (int i = 0; i < n; ++i) a[i] = i + 2; x[t] = a[t % n];",
        2,
    ),
    "a vector from a local array, half of it used": (
        """alignas(16) float a[16];
           for (int i = 0; i < n; ++i) a[i] = i;
           const float4 v = reinterpret_cast<float4*>(a)[n / 4];
           x[t] = n % 4 > 1 ? v.x + v.y + v.z + v.w : v.x;""",
        4,
    ),
    "a variable that the first turn sets": (
        "float last; for (int i = 0; i < n; ++i) { if (i) x[t] += last; last = x[32 + i]; }",
        5,
    ),
    "a ragged tile's tail in shared memory": (
        """__shared__ float s[32];
           float a[16];
           for (int i = 0; i < n; ++i) a[i] = i;
           s[t] = a[t % 16];
           __syncthreads();
           if (t < n) x[t] = s[n - 1 - t];""",
        4,
    ),
    "a struct's padding": (
        """struct alignas(16) Point { float x, y, z; } a[8];
           for (int i = 0; i < n; ++i) a[i].x = a[i].y = a[i].z = 3;
           reinterpret_cast<Point*>(x)[t] = a[t % n];""",
        3,
    ),
    "half of a register": (
        """unsigned word;
           asm volatile("{ .reg .b16 u; mov.b32 %0, {%1, u}; }" : "=r"(word) : "h"(short(n)));
           x[t] = word & 0xffff;""",
        5,
    ),
    "the maths library's own local array": ("x[t] = lrintf(sinf(x[t] * 1e30f) * 0);", 0),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_mistake(name):
    body, text = MISTAKES[name]
    x = np.ones(256, np.float32)
    error = diagnosis(kernel(body, PARAMETERS, BEFORE).simulate, (1,), (32,), (x, 5))
    assert (error.diagnosis, text in str(error)) == ("use of an unset value", True), str(error)


@pytest.mark.parametrize("options", [(), ("-G",)], ids=["optimized", "debug"])
@pytest.mark.parametrize("name", CORRECT)
def test_correct(name, options):
    body, expected = CORRECT[name]
    x = np.ones(256, np.float32)
    ks.RawKernel(kernel(body, PARAMETERS).code, "f", options).simulate((1,), (32,), (x, 5))
    assert x[0] == expected


@pytest.mark.parametrize(
    "body",
    [
        "x[t] = NAN;",
        'x[t] += nanf("");',
        "x[t] *= __int_as_float(0x7fc00000);",
        "x[t] += __int_as_float(0x7fffffff);",
        "double zero = 0; x[t] = zero / zero;",
        "float sum; sum = x[t]; sum += 1; x[t] = n ? FILL : sum;",
        "x[t] = pow(-1.0, 0.5) + fmod(double(x[t]), 0.0) + logf(-x[t]);",
    ],
)
def test_a_nan_that_is_meant(body):
    x, options = np.ones(32, np.float32), ("-DFILL=__int_as_float(0x7fc00000)",)
    ks.RawKernel(kernel(body, PARAMETERS).code, "f", options).simulate((1,), (32,), (x, 5))
    assert np.isnan(x).all()


def test_a_folded_sum_is_a_nan_without_checks():
    summing, x = kernel(MISTAKES["a sum of fixed length"][0], PARAMETERS), np.ones(64, np.float32)
    summing.simulate((1,), (32,), (x, 5), check=False)
    assert np.isnan(x[:32]).all()


HALF_WRITTEN = "__shared__ float4 v[32]; float* s = &v->x; if (t < n) s[t] = 1; __syncthreads();\n"


@pytest.mark.parametrize(
    "body",
    [
        "float a = s[t]; a += __shfl_down_sync(~0u, a, 1); if (t == 0) x[0] = a;",
        "float4 a = v[t]; a.x += __shfl_down_sync(~0u, a.x, 1); if (t == 0) x[0] = a.x;",
        "s[32 + t] = s[t] * 2; __syncthreads(); if (t == 0) x[0] = s[33];",
        "x[t] = n > 9 ? s[9] : 2;",
    ],
)
def test_unwritten_shared_memory_that_is_dropped(body):
    x = np.zeros(32, np.float32)
    kernel(HALF_WRITTEN + body, PARAMETERS).simulate((1,), (32,), (x, 5))
    assert x[0] == 2


@pytest.mark.parametrize(
    "body",
    [
        "float a = s[t]; a += __shfl_down_sync(~0u, a, 5); if (t == 0) x[0] = a;",
        "s[32 + t] = s[t] * 2; __syncthreads(); if (t == 0) x[0] = s[40];",
        "x[t] = n < 9 ? s[9] : 2;",
        "x[t] = fmaxf(s[t], 0);",
        "x[t] = s[t] * 0;",
        "((char*)x)[t] = ((char*)s)[t];",
        "((float4*)x)[t] = v[t];",
        "if (s[t] > 0) x[t] = 1;",
        "x[((int*)s)[32 + t] & 31] = 1;",
        "atomicAdd(x, s[t]);",
        "x[t] = ((unsigned*)s)[32 + t] < 100;",
        "x[t] = ((char*)s)[33 + 2 * t] & 1;",
    ],
)
def test_unwritten_shared_memory_that_is_used(body):
    reading, x = kernel(HALF_WRITTEN + body, PARAMETERS), np.zeros(128, np.float32)
    error = diagnosis(reading.simulate, (1,), (32,), (x, 5))
    assert error.diagnosis == "read of unwritten shared memory", str(error)
    assert "kernel.cu:4" in str(error)


def test_the_block_is_named_that_uses_unwritten_shared_memory():
    body = "__shared__ int s[9]; if (threadIdx.x < 2) s[threadIdx.x] = 1; __syncthreads();"
    reading, x = kernel(body + "x[t] = s[blockIdx.x];"), np.zeros(96, np.int32)
    assert "of block (2, 0, 0)" in str(diagnosis(reading.simulate, (3,), (32,), (x,)))


def test_garbage_comes_back_from_a_call():
    before = "__device__ __noinline__ float sum(float* x, int n) {"
    before += " float s; for (int i = 0; i < n; ++i) s += x[i]; return s; }"
    summing = kernel("x[t] = sum(x + 32, n);", PARAMETERS, before)
    error = diagnosis(summing.simulate, (1,), (32,), (np.ones(64, np.float32), 5))
    assert error.diagnosis == "use of an unset value"
