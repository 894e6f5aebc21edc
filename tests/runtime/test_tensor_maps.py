"""A reader's own TMA kernel."""

import pickle

import numpy as np
import pytest
import torch

import kernelsteps as ks
from kernelsteps.profiling.replay import Snapshot
from kernelsteps.runtime import backends
from kernelsteps.runtime.call import watching
from kernelsteps.runtime.guarded import GuardedKernel
from tests.support import card, simulated

CODE = r"""
#include <cuda.h>
#include <ptx/tma.cuh>

// Copies the box at the start of row 8 to `out` as it lies in shared memory. With one axis, the
// box starts at element 8.
template <int kAxes>
__device__ void fetch(const CUtensorMap* map, uint8_t* out, int bytes) {
  __shared__ alignas(1024) uint8_t box[1024];
  __shared__ alignas(8) uint64_t barrier;
  const uint32_t to = shared_address(box), full = shared_address(&barrier);
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(full) : "memory");
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  fence_for_tma();
  __syncthreads();
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(full), "r"(bytes));
  if (kAxes == 1) {
    asm volatile("cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2}], [%3];" ::"r"(to), "l"(map), "r"(8), "r"(full) : "memory");
  } else {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3}], [%4];" ::"r"(to), "l"(map), "r"(0), "r"(8), "r"(full)
                 : "memory");
  }
  for (uint32_t done = 0; !done;) {
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0;"
                 " selp.u32 %0, 1, 0, p; }" : "=r"(done) : "r"(full) : "memory");
  }
  for (int i = 0; i < bytes; i += 16) *(uint4*)(out + i) = *(uint4*)(box + i);
}

template <int kAxes = 2>
__global__ void by_value(const __grid_constant__ CUtensorMap map, uint8_t* out, int bytes) {
  fetch<kAxes>(&map, out, bytes);
}

__global__ void by_pointer(const CUtensorMap* map, uint8_t* out, int bytes) {
  fetch<2>(map, out, bytes);
}

__global__ void fill(const __grid_constant__ TensorMap map, float* unused) {
  __shared__ alignas(128) float box[8];
  for (int i = 0; i < 4; ++i) box[i] = 7;  // its second row lies beyond the array, and is not read
  fence_for_tma();
  tma_store(box, map, 0, 1, 4);
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}
"""
BY_VALUE, BY_POINTER, FILL = (ks.RawKernel(CODE, n) for n in ("by_value", "by_pointer", "fill"))
X = np.zeros((16, 64), np.float16)


@pytest.fixture(autouse=True)
def _with_tma():
    with backends.use_backend(ks.backend() if card().sm == 90 else "sim"):
        yield


def fetched(kernel, array, box, swizzle=None):
    out = np.zeros(int(np.prod(box)) * array.itemsize, np.uint8)
    kernel((1,), (1,), (ks.tensor_map(array, box, swizzle=swizzle), out, out.size))
    return out.view(array.dtype).reshape(box)


@pytest.mark.parametrize("kernel", [BY_VALUE, BY_POINTER])
@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "int64"])
def test_a_box_of_a_view_has_zeros_beyond_it(kernel, dtype):
    x = (np.arange(12 * 48) % 100).reshape(12, 48).astype(dtype)[:10, 16:28]
    assert (fetched(kernel, x, (4, 16)) == np.pad(x[8:], ((0, 2), (0, 4)))).all()


def test_one_axis():
    x = np.arange(20, dtype=np.float32)
    assert fetched(ks.RawKernel(CODE, "by_value<1>"), x, (8,)).tolist() == [*range(8, 16)]


@pytest.mark.parametrize("swizzle", [32, 64, 128])
def test_swizzles(swizzle):
    x = np.arange(16 * 32, dtype=np.int32).reshape(16, 32)
    chunks = fetched(BY_VALUE, x, (8, swizzle // 4), swizzle).reshape(-1, 4)
    order = np.arange(len(chunks))
    assert (
        chunks[order ^ (order // 8 % (swizzle // 16))] == x[8:, : swizzle // 4].reshape(-1, 4)
    ).all()


def test_a_store_reaches_the_array_wherever_it_is():
    places = ["cpu"] if simulated() else ["cpu", "cuda"]
    for x in (np.zeros((1, 2, 8), np.float32), *(torch.zeros(1, 2, 8, device=p) for p in places)):
        FILL((1,), (1,), (ks.tensor_map(x, (1, 2, 4)), None))
        assert x.tolist() == [[[0] * 8, [0] * 4 + [7] * 4]]


@pytest.mark.parametrize("name", ["by_value", "by_pointer"])
def test_a_cells_kernel_and_a_profile_take_one(name):
    kernel, out = GuardedKernel(CODE, name), np.zeros(256, np.uint8)
    args = ks.tensor_map(X + 1, (4, 32)), out, 256
    with watching() as launches:
        kernel((1,), (1,), args)
    assert (out.view(np.float16) == 1).all()
    pickle.loads(pickle.dumps(Snapshot.of(launches[-1], args))).run()


@pytest.mark.parametrize(
    ("array", "box", "swizzle", "error", "text"),
    [
        ([1], (1,), None, TypeError, "array is of type list"),
        (X, 8, None, TypeError, "box is 8"),
        (X, (8,), None, ValueError, "as many axes"),
        (X, (300, 8), None, ValueError, "between 1 and 256"),
        (X, (8, 4), None, ValueError, "has 8 bytes, but must have a multiple of 16"),
        (X, (8, 32), 128, ValueError, "make its last size 64"),
        (X, (8, 8), True, ValueError, "32, 64, 128 or None"),
        (X.T, (8, 8), None, ValueError, "last axis must be contiguous"),
        (X[::-1], (8, 8), None, ValueError, "positive multiples of 16"),
        (X[:, :20].copy(), (8, 8), None, ValueError, r"\(40, 2\) bytes"),
        (X[:0], (8, 8), None, ValueError, "none of them empty"),
        (X.astype(complex), (8, 8), None, ValueError, "1, 2, 4 or 8 bytes"),
    ],
)
def test_refused_maps(array, box, swizzle, error, text):
    with pytest.raises(error, match=f"tensor_map: .*{text}"):
        ks.tensor_map(array, box, swizzle=swizzle)


def test_a_map_and_an_array_are_not_mistaken_for_each_other():
    tiles, out = ks.tensor_map(X, (8, 8)), np.zeros(128, np.uint8)
    for kernel in (BY_VALUE, BY_POINTER):
        with pytest.raises(TypeError, match=r"0 \(`map`\) is an array.*pass ks.tensor_map"):
            kernel((1,), (1,), (X, out, 128))
    with pytest.raises(TypeError, match=r"2 \(`bytes`\) is a tensor map"):
        BY_VALUE((1,), (1,), (tiles, out, tiles))
    with pytest.raises(TypeError, match=r"1 \(`unused`\) is a tensor map"):
        FILL((1,), (1,), (tiles, tiles))


def test_only_the_edge_block_may_leave_part_of_its_box_unwritten():
    code = """#include "ptx/tma.cuh"
    __global__ void rows(const __grid_constant__ TensorMap map, int count) {
      __shared__ alignas(128) float box[8];
      for (int i = 0; i < 8 && 2 * blockIdx.x + i / 4 < count; ++i) box[i] = 7;
      fence_for_tma();
      tma_store(box, map, 0, 2 * blockIdx.x, 0);
      asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
    }"""
    kernel, x = ks.RawKernel(code, "rows"), np.zeros((1, 5, 4), np.float32)
    kernel.simulate((3,), (1,), (ks.tensor_map(x, (1, 2, 4)), 5))
    assert (x == 7).all()
    with pytest.raises(ks.KernelError, match="nothing has written"):
        kernel.simulate((3,), (1,), (ks.tensor_map(x, (1, 2, 4)), 3))
