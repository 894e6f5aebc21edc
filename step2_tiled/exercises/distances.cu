// Distances between all pairs (make it fast).
//
// `p` has M points and `q` has N, a column for each. The distance `out[m][n]` is the sum over `d`
// of `|p[d][m] - q[d][n]|`. The tiles are in shared memory, but a thread works out its 16 results
// one after another. Rewrite the part after the barrier, so that each value that a thread reads
// serves several of its sums.
//
// To check it: kernelsteps check distances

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

  for (int i = threadIdx.x; i < kTile * kTile; i += kThreads) {
    const int m = i / kTile, n = i % kTile;
    if (top + m >= M || left + n >= N) continue;
    float sum = 0.0f;
    for (int d = 0; d < kDims; ++d) sum += fabsf(p_tile[d][m] - q_tile[d][n]);
    out[(top + m) * N + left + n] = sum;
  }
}
