// What the consumers of a warp-specialized kernel need: barriers of their own, and registers.

#pragma once

#include <ptx/wgmma.cuh>

// As __syncthreads, but among so many threads. A block has 16 barriers, of which __syncthreads uses
// number 0.
__device__ inline void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// How many registers each consumer thread can claim, in a block that has its SM to itself, if the
// threads of one more warpgroup keep only `kept`. A thread gets its registers in eights.
__device__ constexpr int consumer_registers(int consumers, int kept) {
  const int threads = consumers + kWarpgroupSize, at_launch = 65536 / threads / 8 * 8;
  return (threads * at_launch - kWarpgroupSize * kept) / consumers / 8 * 8;
}
