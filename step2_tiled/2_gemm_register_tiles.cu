// Register tiles: one thread computes 8 x 8 elements of C.
//
// With one element a thread, every multiply-add needs two reads of shared memory. A thread that
// holds 8 values of A and 8 of B in registers gets 64 multiply-adds from 16 reads.

#include "gemm/blend.cuh"

constexpr int kTileM = 128, kTileN = 128, kTileK = 8;  // the block's tile, and its step along K
constexpr int kThreadM = 8, kThreadN = 8;              // one thread's part of that tile
constexpr int kThreadsAcross = kTileN / kThreadN;
constexpr int kThreads = kTileM / kThreadM * kThreadsAcross;
static_assert(kTileM % kThreadM == 0 && kTileN % kThreadN == 0, "threads must cover the tile");
static_assert(kTileM * kTileK % kThreads == 0 && kTileK * kTileN % kThreads == 0,
              "the threads must share each tile's elements evenly");

extern "C" __global__ void __launch_bounds__(kThreads)
    gemm_register_tiles(const float* A, const float* B, float* C, int M, int N, int K, float alpha,
                        float beta) {
  __shared__ float a_tile[kTileM][kTileK];
  __shared__ float b_tile[kTileK][kTileN];

  const size_t tile_row = blockIdx.y * kTileM, tile_col = blockIdx.x * kTileN;
  const int thread_row = threadIdx.x / kThreadsAcross * kThreadM;
  const int thread_col = threadIdx.x % kThreadsAcross * kThreadN;

  float acc[kThreadM][kThreadN] = {};
  for (size_t k0 = 0; k0 < K; k0 += kTileK) {
    // The tiles have more elements than the block has threads, so each thread copies several.
    for (int first = 0; first < kTileM * kTileK; first += kThreads) {
      const int i = first + threadIdx.x, m = i / kTileK, k = i % kTileK;
      a_tile[m][k] = tile_row + m < M && k0 + k < K ? A[(tile_row + m) * K + k0 + k] : 0.0f;
    }
    for (int first = 0; first < kTileK * kTileN; first += kThreads) {
      const int i = first + threadIdx.x, k = i / kTileN, n = i % kTileN;
      b_tile[k][n] = k0 + k < K && tile_col + n < N ? B[(k0 + k) * N + tile_col + n] : 0.0f;
    }
    __syncthreads();

    // An array can live in registers only if its indices are constants, so these loops unroll.
#pragma unroll
    for (int k = 0; k < kTileK; ++k) {
      float a[kThreadM], b[kThreadN];
      for (int m = 0; m < kThreadM; ++m) a[m] = a_tile[thread_row + m][k];
      for (int n = 0; n < kThreadN; ++n) b[n] = b_tile[k][thread_col + n];
      for (int m = 0; m < kThreadM; ++m) {
        for (int n = 0; n < kThreadN; ++n) acc[m][n] += a[m] * b[n];
      }
    }
    __syncthreads();
  }

#pragma unroll
  for (int m = 0; m < kThreadM; ++m) {
#pragma unroll
    for (int n = 0; n < kThreadN; ++n) {
      const size_t row = tile_row + thread_row + m, col = tile_col + thread_col + n;
      if (row < M && col < N) blend(C[row * N + col], acc[m][n], alpha, beta);
    }
  }
}
