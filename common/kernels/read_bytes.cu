// Read memory and do nothing with it: the limit for any kernel that must read those bytes.

#include "ptx/dependent.cuh"

constexpr int kThreads = 256, kVectors = 8;
constexpr int kBytes = kThreads * kVectors * sizeof(uint4);  // for one block

extern "C" __global__ void read_bytes(const uint4* data, size_t count, unsigned* never) {
  let_next_kernel_start();
  const size_t first = static_cast<size_t>(blockIdx.x) * kThreads * kVectors + threadIdx.x;
  unsigned mixed = 0;
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    const uint4 words = __ldcs(data + min(first + v * kThreads, count - 1));
    mixed ^= words.x ^ words.y ^ words.z ^ words.w;
  }
  if (never) *never = mixed;  // null, but the compiler cannot know that
  wait_for_previous_kernel();
}
