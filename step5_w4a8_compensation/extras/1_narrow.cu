// Pack int8 weights from -8 to 7 into nibbles, once. A thread makes a word of eight.

#include "base/basics.cuh"

constexpr int kThreads = 256;

extern "C" __global__ void narrow(const uint2* __restrict__ bytes, uint32_t* words, size_t count) {
  const size_t index = static_cast<size_t>(blockIdx.x) * kThreads + threadIdx.x;
  if (index >= count) return;
  const auto [first, second] = bytes[index];
  // In four bits, flipping the top one adds 8.
  words[index] = (first & 0x0f0f0f0f | (second & 0x0f0f0f0f) << 4) ^ 0x88888888;
}
