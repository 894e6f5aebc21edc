// Lowers `first_bad` to the index of the first value that four bits cannot hold.

#include "base/basics.cuh"

constexpr int kThreads = 256, kValues = 16 * kThreads;  // for one block

extern "C" __global__ void find_wide(const int8_t* __restrict__ values, size_t count,
                                     uint64_t* first_bad) {
  const size_t first = static_cast<size_t>(blockIdx.x) * kValues + threadIdx.x;
  size_t found = count;
  for (int i = kValues - kThreads; i >= 0; i -= kThreads) {
    const int value = first + i < count ? values[first + i] : 0;
    if (value < -8 || value > 7) found = first + i;
  }
  if (found < count) atomicMin(first_bad, found);
}
