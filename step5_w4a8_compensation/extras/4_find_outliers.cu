// Mark the columns of x that hold an outlier, in a mask with a bit for each column.
//
// A warp looks down 32 neighbouring columns, and a vote turns its 32 answers into one word.

#include "base/element.cuh"

constexpr int kThreads = 256;

// The mask starts as zeros. Blocks with the same columns take turns with the rows.
extern "C" __global__ void find_outliers(const Element* __restrict__ x, uint32_t* mask, int M,
                                         int K, float threshold) {
  const int k = blockIdx.x * kThreads + threadIdx.x;
  bool found = false;
  for (size_t row = blockIdx.y; row < M && k < K; row += gridDim.y) {
    found |= !(fabsf(x[row * K + k]) < threshold);  // written so that a NaN counts too
  }
  const uint32_t word = __ballot_sync(0xffffffff, found);
  if (lane_index() == 0 && word) atomicOr(&mask[k / kWarpSize], word);
}
