// A matrix times a vector, where the matrix's rows are contiguous: a warp for each row.
//
// Every element of the matrix is used once, so there is nothing to tile. All that counts is that
// the loads are coalesced, and that many of them are under way at once.

#include "base/vector.cuh"
#include "gemm/fused.cuh"
#include "ptx/dependent.cuh"

constexpr int kTileM = 1, kTileN = 4;  // a block takes one vector, and four rows of the matrix
constexpr int kThreads = kTileN * kWarpSize;
constexpr int kWidth = 16 / sizeof(Element);  // elements in one load

// Each row of x is a vector of length K, and W is N x K.
extern "C" __global__ void __launch_bounds__(kThreads)
    gemv_rows(Matrix<const Element> x, Matrix<const Element> W, Matrix<Output> y, Fused epilogue) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int n = blockIdx.x * kTileN + threadIdx.x / kWarpSize;
  if (n >= W.rows) return;
  const Element *vector = x.at(blockIdx.z, blockIdx.y, 0), *row = W.at(blockIdx.z, n, 0);

  Sum sum = 0;
#pragma unroll 8
  for (int k = lane_index() * kWidth; k < W.cols; k += kWarpSize * kWidth) {
    const auto weights = load_vector<kWidth>(row + k), values = load_vector<kWidth>(vector + k);
    for (int i = 0; i < kWidth; ++i) sum += Sum(weights[i]) * Sum(values[i]);
  }

  for (int apart = kWarpSize / 2; apart > 0; apart /= 2) {
    sum += __shfl_xor_sync(0xffffffff, sum, apart);
  }
  if (lane_index() == 0) epilogue.store(sum, y, blockIdx.z, blockIdx.y, n);
}
