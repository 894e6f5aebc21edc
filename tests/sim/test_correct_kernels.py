"""Correct kernels, many of them close to a mistake, give the right answer and raise no alarm.

They run on the current backend, so a GPU shows that the expected values are right.
"""

import numpy as np
import pytest

import kernelsteps as ks
from tests.sim.support import kernel, zeros

T = np.arange(128)
LOCAL = T % 64

# Each runs in two blocks of 64 threads, on an array of 128 zeros.
CASES = {
    "an early return before a barrier": (
        """__shared__ int s[64];
           if (threadIdx.x >= 40) return;
           s[threadIdx.x] = t;
           __syncthreads();
           x[t] = s[39 - threadIdx.x];""",
        np.where(LOCAL < 40, T - 2 * LOCAL + 39, 0),
    ),
    "an early return that stores too": (
        """__shared__ int s[64];
           if (threadIdx.x >= 40) { x[t] = -1; return; }
           s[threadIdx.x] = t;
           __syncthreads();
           x[t] = s[0];""",
        np.where(LOCAL < 40, T - LOCAL, -1),
    ),
    "a barrier in a condition that a whole block shares": (
        """__shared__ int s[64];
           s[threadIdx.x] = t;
           int v = 5;
           if (blockIdx.x == 1) { __syncthreads(); v = s[3]; }
           x[t] = v;""",
        np.where(T < 64, 5, 67),
    ),
    "blocks that loop for different times": (
        """__shared__ int s[64];
           int v = threadIdx.x;
           for (int i = 0; i <= 2 * blockIdx.x; ++i) {
             s[threadIdx.x] = v; __syncthreads();
             v = s[(threadIdx.x + 1) % 64]; __syncthreads();
           }
           x[t] = v;""",
        (LOCAL + np.where(T < 64, 1, 3)) % 64,
    ),
    "a tree with a warp at its top": (
        """__shared__ int s[64];
           s[threadIdx.x] = t;
           __syncthreads();
           if (threadIdx.x < 32) {
             for (int d = 32; d; d /= 2) {
               if (threadIdx.x < d) s[threadIdx.x] += s[threadIdx.x + d];
               __syncwarp();
             }
             if (threadIdx.x == 0) x[t] = s[0];
           }""",
        np.where(LOCAL == 0, 64 * T + 2016, 0),
    ),
    "a block's sum by shuffles": (
        """__shared__ int s[32];
           int v = t, lane = t % 32;
           for (int d = 16; d; d /= 2) v += __shfl_down_sync(~0u, v, d);
           if (lane == 0) s[threadIdx.x / 32] = v;
           __syncthreads();
           v = threadIdx.x < blockDim.x / 32 ? s[lane] : 0;
           if (threadIdx.x < 32) for (int d = 16; d; d /= 2) v += __shfl_xor_sync(~0u, v, d);
           if (threadIdx.x == 0) x[t] = v;""",
        np.where(LOCAL == 0, 64 * T + 2016, 0),
    ),
    "many threads set one flag": (
        """__shared__ int found;
           if (threadIdx.x == 0) found = 0;
           __syncthreads();
           if (t % 7 == 0 && t > 70) found = 1;
           __syncthreads();
           x[t] = found;""",
        T // 64,
    ),
    "only the writer uses a variable": (
        """__shared__ int total;
           if (threadIdx.x == 0) total = x[t] + 9;
           __syncwarp();
           x[t] = threadIdx.x == 0 ? total : 0;""",
        9 * (LOCAL == 0),
    ),
    "neighbouring bytes of one word": (
        """__shared__ __align__(4) unsigned char s[64];
           s[threadIdx.x] = 1;
           __syncthreads();
           x[t] = reinterpret_cast<int*>(s)[t % 16];""",
        0x01010101 + 0 * T,
    ),
    "a struct with padding": (
        """struct __align__(16) P { float a; char b; double c; };
           __shared__ P s[64];
           s[threadIdx.x].a = t, s[threadIdx.x].b = 2, s[threadIdx.x].c = 3;
           __syncthreads();
           const P p = s[63 - threadIdx.x];
           x[t] = p.a + p.b + p.c;""",
        T - 2 * LOCAL + 68,
    ),
    "a histogram in shared memory": (
        """__shared__ int s[4];
           if (threadIdx.x < 4) s[threadIdx.x] = 0;
           __syncthreads();
           atomicAdd(&s[t % 4], 1);
           __syncthreads();
           if (threadIdx.x < 4) atomicAdd(&x[threadIdx.x], s[threadIdx.x]);""",
        32 * (T < 4),
    ),
    "a lock in global memory": (
        """while (atomicCAS(&x[0], 0, 1)) {}
           __threadfence();
           *(volatile int*)&x[1] += 1;
           __threadfence();
           atomicExch(&x[0], 0);""",
        128 * (T == 1),
    ),
    "a lock in shared memory": (
        """__shared__ int lock, count;
           if (threadIdx.x == 0) lock = count = 0;
           __syncthreads();
           while (atomicCAS(&lock, 0, 1)) {}
           __threadfence_block();
           count += 1;
           __threadfence_block();
           atomicExch(&lock, 0);
           __syncthreads();
           x[t] = count;""",
        64 + 0 * T,
    ),
    "one warp waits for another's flag": (
        """__shared__ volatile int flag;
           __shared__ int value;
           if (threadIdx.x == 0) flag = 0;
           __syncthreads();
           if (threadIdx.x == 0) { while (!flag) {} __threadfence_block(); x[t] = value; }
           if (threadIdx.x == 63) { value = t; __threadfence_block(); flag = 1; }""",
        np.where(LOCAL == 0, T + 63, 0),
    ),
    "a shuffle whose other members have ended": (
        """if (t % 32 >= 8) return;
           x[t] = __shfl_sync(~0u, t, 7);""",
        np.where(T % 32 < 8, T // 32 * 32 + 7, 0),
    ),
    "the writer alone tests a variable": (
        """__shared__ int k;
           if (threadIdx.x == 0) k = x[t + 1] + 5;
           if (threadIdx.x == 0 && k > 3) x[t] = 1;""",
        1 * (LOCAL == 0),
    ),
    "a loop around atomicCAS, twice": (
        """__shared__ int top;
           if (threadIdx.x == 0) top = 0;
           __syncthreads();
           for (int v = t; v < 256; v += 128) {
             int old = top, seen;
             do { seen = old, old = atomicCAS(&top, seen, max(seen, v)); } while (old != seen);
           }
           __syncthreads();
           x[t] = top;""",
        T - LOCAL + 191,
    ),
    "an early return in a function": (
        "reverse<40>(x + 64 * blockIdx.x);",
        np.where(LOCAL < 40, 39 - LOCAL, 0),
    ),
    "a loop that watches the clock": (
        "for (long long start = clock64(); clock64() - start < 100000;) {} x[t] = 1;",
        1 + 0 * T,
    ),
}
REVERSE = """template <int kCount> __device__ void reverse(int* x) {
  __shared__ int s[64];
  if (threadIdx.x >= kCount) return;
  s[threadIdx.x] = threadIdx.x;
  __syncthreads();
  x[threadIdx.x] = s[kCount - 1 - threadIdx.x];
}"""


@pytest.mark.thorough
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("options", [(), ("-G",)], ids=["optimized", "debug"])
def test_case(name, options):
    body, expected = CASES[name]
    x = zeros(128)
    ks.RawKernel(kernel(body, before=REVERSE).code, "f", options)((2,), (64,), (x,))
    assert x.tolist() == expected.tolist()


@pytest.mark.parametrize("options", [(), ("-G",)], ids=["optimized", "debug"])
def test_blocks_of_different_batches_wait_for_each_other(options):
    body = """if (threadIdx.x == 0) {
                atomicAdd(x, 1);
                while (atomicAdd(x, 0) < gridDim.x) {}
              }
              __syncthreads();
              if (threadIdx.x == 1) x[1 + blockIdx.x] = *(volatile int*)x;"""
    x = zeros(41)
    ks.RawKernel(kernel(body).code, "f", options)((40,), (1024,), (x,))
    assert (x == 40).all()


def test_three_dimensions_and_a_block_that_is_not_whole_warps():
    body = """const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
              const int own = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
              x[block * 105 + own] = __syncthreads_count(1) * 10000 + block * 105 + own;"""
    x = zeros(24 * 105)
    kernel(body)((2, 3, 4), (3, 5, 7), (x,))
    assert (x == 105 * 10000 + np.arange(x.size)).all()


def test_a_device_variable_keeps_its_value_between_launches():
    counter, x = kernel("x[0] = ++calls;", before="__device__ int calls = 5;"), zeros(1)
    for expected in (6, 7):
        counter((1,), (1,), (x,))
        assert x[0] == expected


@pytest.mark.thorough
def test_cub():
    body = """using Scan = cub::BlockScan<int, 128>;
              using Sort = cub::BlockRadixSort<int, 128, 2>;
              __shared__ union { Scan::TempStorage scan; Sort::TempStorage sort; } storage;
              int keys[2] = {x[t], x[t + 128]};
              Sort(storage.sort).Sort(keys);
              __syncthreads();
              Scan(storage.scan).InclusiveSum(keys, keys);
              x[2 * t] = keys[0], x[2 * t + 1] = keys[1];"""
    before = "#include <cub/block/block_scan.cuh>\n#include <cub/block/block_radix_sort.cuh>"
    x = np.random.default_rng(0).integers(-99, 99, 256, np.int32)
    expected = np.sort(x).cumsum()
    kernel(body, before=before)((1,), (128,), (x,))
    assert (x == expected).all()


@pytest.mark.thorough
def test_complex_numbers_as_cupy_spells_them():
    parameters = "const complex<float>* a, complex<float>* b, complex<float> by"
    a = (np.arange(25) + 2j).astype(np.complex64).reshape(5, 5)
    b = np.zeros_like(a)
    scale = kernel("b[t] = conj(a[t]) * by + 1.0f;", parameters, "#include <cupy/complex.cuh>")
    scale(grid=(5,), block=(5,), args=(a, b, np.complex64(3j)))
    assert (b == a.conj() * 3j + 1).all()
