// The same product where the matrix is stored the other way round: a thread for a few outputs.
//
// Neighbours in memory now belong to different outputs. So eight lanes take 128 bytes of a row,
// the block's threads take 128 such rows at a time, and each output's 128 sums meet at the end.

#include "base/vector.cuh"
#include "gemm/fused.cuh"
#include "ptx/dependent.cuh"

constexpr int kWidth = 16 / sizeof(Element);  // elements in one load
constexpr int kAcross = 8, kDown = 128, kThreads = kAcross * kDown;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kTileM = 1, kTileN = kAcross * kWidth;

// Each row of x is a vector of length K, and W is K x N.
extern "C" __global__ void __launch_bounds__(kThreads, 1)
    gemv_columns(Matrix<const Element> x, Matrix<const Element> W, Matrix<Output> y,
                 Fused epilogue) {
  __shared__ Sum partial[kWarps][kTileN];
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int down = threadIdx.x / kAcross, across = threadIdx.x % kAcross * kWidth;
  const int left = blockIdx.x * kTileN, K = left + across < W.cols ? W.rows : 0;
  const Element* vector = x.at(blockIdx.z, blockIdx.y, 0);

  Sum sums[kWidth] = {};
#pragma unroll 8
  for (int k = down; k < K; k += kDown) {
    const auto weights = load_vector<kWidth>(W.at(blockIdx.z, k, left + across));
    const Sum value = Sum(vector[k]);
    for (int i = 0; i < kWidth; ++i) sums[i] += Sum(weights[i]) * value;
  }

  for (int i = 0; i < kWidth; ++i) {
    for (int apart = kWarpSize / 2; apart >= kAcross; apart /= 2) {
      sums[i] += __shfl_xor_sync(0xffffffff, sums[i], apart);
    }
    if (lane_index() < kAcross) partial[threadIdx.x / kWarpSize][across + i] = sums[i];
  }
  __syncthreads();
  if (threadIdx.x >= kTileN || left + threadIdx.x >= y.cols) return;
  Sum sum = 0;
  for (int warp = 0; warp < kWarps; ++warp) sum += partial[warp][threadIdx.x];
  epilogue.store(sum, y, blockIdx.z, blockIdx.y, left + threadIdx.x);
}
