// Vector loads without bank conflicts: move four floats with each instruction.
//
// A's tile is stored transposed, so that a thread's values of A lie side by side, as its values of
// B do. And a thread's 8 x 8 elements become four patches of 4 x 4, half a tile apart, so that
// neighbouring threads read neighbouring vectors and never meet in a bank.
//
// K and N must be multiples of 4, and the matrices must start on 16-byte boundaries.

#include "gemm/blend.cuh"

constexpr int kTileM = 128, kTileN = 128, kTileK = 8;
constexpr int kThreadM = 8, kThreadN = 8;
constexpr int kThreadsDown = kTileM / kThreadM, kThreadsAcross = kTileN / kThreadN;
constexpr int kThreads = kThreadsDown * kThreadsAcross;
constexpr int kGapM = 4 * kThreadsDown, kGapN = 4 * kThreadsAcross;  // from patch to patch
constexpr int kPad = 4;  // shifts each row of A's tile by four banks, for the transposing stores
static_assert(kTileM % kThreadM == 0 && kTileN % kThreadN == 0, "threads must cover the tile");
static_assert(kThreadM % 4 == 0 && kThreadN % 4 == 0 && kTileK % 4 == 0, "vectors hold 4 floats");
static_assert(kTileM * kTileK % (4 * kThreads) == 0 && kTileK * kTileN % (4 * kThreads) == 0,
              "the threads must share each tile's vectors evenly");

// Four floats of a rows x cols matrix, from (row, col) rightwards; zeros past its edges.
__device__ float4 load4(const float* matrix, int rows, int cols, size_t row, size_t col) {
  if (row >= rows || col >= cols) return {};
  return *reinterpret_cast<const float4*>(matrix + row * cols + col);
}

__device__ float4& as_float4(float& first) { return reinterpret_cast<float4&>(first); }

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    gemm_vector_loads(const float* A, const float* B, float* C, int M, int N, int K, float alpha,
                      float beta) {
  __shared__ __align__(16) float a_tile[kTileK][kTileM + kPad];
  __shared__ __align__(16) float b_tile[kTileK][kTileN];

  const int tile_row = blockIdx.y * kTileM, tile_col = blockIdx.x * kTileN;
  const int thread_row = threadIdx.x / kThreadsAcross * 4;
  const int thread_col = threadIdx.x % kThreadsAcross * 4;

  __align__(16) float acc[kThreadM][kThreadN] = {};
  for (int k0 = 0; k0 < K; k0 += kTileK) {
    for (int first = 0; first < kTileM * kTileK; first += 4 * kThreads) {
      const int i = first + 4 * threadIdx.x, m = i / kTileK, k = i % kTileK;
      const float4 a = load4(A, M, K, tile_row + m, k0 + k);
      a_tile[k + 0][m] = a.x;
      a_tile[k + 1][m] = a.y;
      a_tile[k + 2][m] = a.z;
      a_tile[k + 3][m] = a.w;
    }
    for (int first = 0; first < kTileK * kTileN; first += 4 * kThreads) {
      const int i = first + 4 * threadIdx.x, k = i / kTileN, n = i % kTileN;
      as_float4(b_tile[k][n]) = load4(B, K, N, k0 + k, tile_col + n);
    }
    __syncthreads();

#pragma unroll
    for (int k = 0; k < kTileK; ++k) {
      __align__(16) float a[kThreadM], b[kThreadN];
      for (int m = 0; m < kThreadM; m += 4) {
        as_float4(a[m]) = as_float4(a_tile[k][thread_row + m / 4 * kGapM]);
      }
      for (int n = 0; n < kThreadN; n += 4) {
        as_float4(b[n]) = as_float4(b_tile[k][thread_col + n / 4 * kGapN]);
      }
      for (int m = 0; m < kThreadM; ++m) {
        for (int n = 0; n < kThreadN; ++n) acc[m][n] += a[m] * b[n];
      }
    }
    __syncthreads();
  }

#pragma unroll
  for (int m = 0; m < kThreadM; ++m) {
#pragma unroll
    for (int n = 0; n < kThreadN; n += 4) {
      const size_t row = tile_row + thread_row + m / 4 * kGapM + m % 4;
      const size_t col = tile_col + thread_col + n / 4 * kGapN;
      if (row < M && col < N) blend(as_float4(C[row * N + col]), as_float4(acc[m][n]), alpha, beta);
    }
  }
}
