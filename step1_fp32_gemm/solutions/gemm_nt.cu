// A stored row of B is K long, not N. The two are equal in a square matrix, which is why a test
// needs three different sizes.

constexpr int kTile = 32;  // a block is kTile x kTile threads

extern "C" __global__ void gemm_nt(const float* A, const float* B, float* C, int M, int N, int K) {
  const size_t row = blockIdx.y * kTile + threadIdx.y;
  const size_t col = blockIdx.x * kTile + threadIdx.x;
  if (row >= M || col >= N) return;

  float sum = 0.0f;
  for (size_t k = 0; k < K; ++k) sum += A[row * K + k] * B[col * K + k];
  C[row * N + col] = sum;
}
