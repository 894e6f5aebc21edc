// Shared tiles: fetch each element once per block, not once per thread.
//
// The block walks along K. At each step its threads copy one tile of A and one of B into shared
// memory, an element each, and then every thread uses a whole row and column of those tiles.

#include "gemm/blend.cuh"

constexpr int kTile = 32;  // a block is kTile x kTile threads

extern "C" __global__ void gemm_shared_tiles(const float* A, const float* B, float* C, int M, int N,
                                             int K, float alpha, float beta) {
  __shared__ float a_tile[kTile][kTile];
  __shared__ float b_tile[kTile][kTile];

  const int x = threadIdx.x, y = threadIdx.y;
  const size_t row = blockIdx.y * kTile + y;
  const size_t col = blockIdx.x * kTile + x;

  // A thread outside C cannot leave early: the others need its share of the copying.
  float sum = 0.0f;
  for (size_t k0 = 0; k0 < K; k0 += kTile) {
    // Zeros stand in for what lies past an edge, and add nothing to the sum.
    a_tile[y][x] = row < M && k0 + x < K ? A[row * K + k0 + x] : 0.0f;
    b_tile[y][x] = k0 + y < K && col < N ? B[(k0 + y) * N + col] : 0.0f;
    __syncthreads();  // nobody reads the tiles until everybody has written

    for (int k = 0; k < kTile; ++k) sum += a_tile[y][k] * b_tile[k][x];
    __syncthreads();  // nobody overwrites them until everybody has read
  }

  if (row < M && col < N) blend(C[row * N + col], sum, alpha, beta);
}
