// C = alpha * A * B + beta * C, with one thread per element of C.
//
// A is M x K, B is K x N and C is M x N, each stored row after row. A block owns a square tile of
// C, and its thread (x, y) computes the tile's element (x, y) straight from the definition.

constexpr int kTile = 32;  // a block is kTile x kTile threads

extern "C" __global__ void gemm_naive(const float* A, const float* B, float* C, int M, int N, int K,
                                      float alpha, float beta) {
  const size_t row = blockIdx.y * kTile + threadIdx.x;
  const size_t col = blockIdx.x * kTile + threadIdx.y;
  if (row >= M || col >= N) return;

  float sum = 0.0f;
  for (size_t k = 0; k < K; ++k) sum += A[row * K + k] * B[k * N + col];

  // With beta = 0, C may hold anything, and 0 * NaN is NaN: it must not be read.
  float& c = C[row * N + col];
  c = beta == 0.0f ? alpha * sum : alpha * sum + beta * c;
}
