// A product that passed its tests (find the bug).
//
// This kernel computes `C = A @ B.T`, where A is M × K and B is stored as N × K. Its author tested
// it on square matrices, and it was right every time. It has one mistake.
//
// To check it: kernelsteps check gemm_nt

constexpr int kTile = 32;  // a block is kTile x kTile threads

extern "C" __global__ void gemm_nt(const float* A, const float* B, float* C, int M, int N, int K) {
  const size_t row = blockIdx.y * kTile + threadIdx.y;
  const size_t col = blockIdx.x * kTile + threadIdx.x;
  if (row >= M || col >= N) return;

  float sum = 0.0f;
  for (size_t k = 0; k < K; ++k) sum += A[row * K + k] * B[col * N + k];
  C[row * N + col] = sum;
}
