// Coalesced: neighbouring threads take neighbouring columns.
//
// A warp is 32 threads with consecutive threadIdx.x. When they took 32 rows, each load of A
// fetched 32 sectors. Now they share one element of A and read 32 adjacent ones of B: 5 sectors.

constexpr int kTile = 32;  // a block is kTile x kTile threads

extern "C" __global__ void gemm_coalesced(const float* A, const float* B, float* C, int M, int N,
                                          int K, float alpha, float beta) {
  const size_t row = blockIdx.y * kTile + threadIdx.y;
  const size_t col = blockIdx.x * kTile + threadIdx.x;
  if (row >= M || col >= N) return;

  float sum = 0.0f;
  for (size_t k = 0; k < K; ++k) sum += A[row * K + k] * B[k * N + col];

  // With beta = 0, C may hold anything, and 0 * NaN is NaN: it must not be read.
  float& c = C[row * N + col];
  c = beta == 0.0f ? alpha * sum : alpha * sum + beta * c;
}
