// An outer product needs no multiplication: any sum over pairs has the same shape. With the loop
// over d outermost, 4 values of p and 4 of q serve 16 sums. A thread's points lie kSide apart, so
// that neighbouring lanes read neighbouring banks and write neighbouring floats.

constexpr int kDims = 16;  // coordinates of a point
constexpr int kTile = 64;  // a block takes this many points of p, and as many of q
constexpr int kThreads = 256;

extern "C" __global__ void distances(const float* p, const float* q, float* out, int M, int N) {
  __shared__ float p_tile[kDims][kTile], q_tile[kDims][kTile];
  const size_t top = blockIdx.y * kTile, left = blockIdx.x * kTile;
  for (int i = threadIdx.x; i < kDims * kTile; i += kThreads) {
    const size_t d = i / kTile, point = i % kTile;
    p_tile[d][point] = top + point < M ? p[d * M + top + point] : 0.0f;
    q_tile[d][point] = left + point < N ? q[d * N + left + point] : 0.0f;
  }
  __syncthreads();

  constexpr int kSide = 16, kEach = kTile / kSide;  // the threads form a square
  const int y = threadIdx.x / kSide, x = threadIdx.x % kSide;
  float sums[kEach][kEach] = {};
  for (int d = 0; d < kDims; ++d) {
    float a[kEach], b[kEach];
    for (int m = 0; m < kEach; ++m) a[m] = p_tile[d][y + m * kSide];
    for (int n = 0; n < kEach; ++n) b[n] = q_tile[d][x + n * kSide];
    for (int m = 0; m < kEach; ++m) {
      for (int n = 0; n < kEach; ++n) sums[m][n] += fabsf(a[m] - b[n]);
    }
  }
  for (int m = 0; m < kEach; ++m) {
    for (int n = 0; n < kEach; ++n) {
      const size_t row = top + y + m * kSide, col = left + x + n * kSide;
      if (row < M && col < N) out[row * N + col] = sums[m][n];
    }
  }
}
