// The Tensor Memory Accelerator (SM90): one thread asks, and an engine copies a whole box.

#pragma once

#include <ptx/mbarrier.cuh>

// Written by the host: a batch of matrices, the size of a box, and the swizzle. Kernels take it as
// a __grid_constant__ parameter, because the engine reads it by its address.
struct __align__(64) TensorMap {
  uint64_t opaque[16];
};

// Copies the box whose corner is (row, col) to shared memory, with zeros for what lies outside the
// matrix, and reports all of the box's bytes to the barrier.
__device__ inline void tma_load(void* box, const TensorMap& map, int batch, int row, int col,
                                Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared_address(box)),
      "l"(&map), "r"(col), "r"(row), "r"(batch), "r"(shared_address(&barrier))
      : "memory");
}

// The same, delivered to that address and barrier in each of the cluster's kBlocks blocks.
template <int kBlocks>
__device__ inline void tma_multicast(void* box, const TensorMap& map, int batch, int row, int col,
                                     Mbarrier& barrier) {
  constexpr uint16_t kEveryBlock = (1 << kBlocks) - 1;
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(box)),
      "l"(&map), "r"(col), "r"(row), "r"(batch), "r"(shared_address(&barrier)), "h"(kEveryBlock)
      : "memory");
}

// Copies a box to global memory, leaving out what lies outside the matrix, as a group of its own.
__device__ inline void tma_store(const void* box, const TensorMap& map, int batch, int row,
                                 int col) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%1, {%2, %3, %4}], [%0];" ::"r"(
          shared_address(box)),
      "l"(&map), "r"(col), "r"(row), "r"(batch)
      : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until all of this thread's stores but the newest kPending have finished reading their box.
template <int kPending>
__device__ inline void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// The engine has its own path to shared memory. This lets it see what this thread wrote there.
__device__ inline void fence_for_tma() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Fetches a map ahead of the first copy that needs it.
__device__ inline void prefetch(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// For a map in global memory: the engine may remember an older one from the same address.
__device__ inline void refresh(const TensorMap& map) {
  asm volatile("fence.proxy.tensormap::generic.acquire.sys [%0], 128;" ::"l"(&map) : "memory");
}
