// The last thread's window reaches kWindow - 1 elements past the block's own, so the tile is longer
// than the block, and some threads carry twice. A thread past the end of x still carries its zeros,
// and reaches the barrier. One barrier is enough, because the tile is never filled again.

constexpr int kThreads = 128;
constexpr int kWindow = 16;
constexpr int kTile = kThreads + kWindow - 1;  // all the elements that a block needs

extern "C" __global__ void moving_sum(const float* x, float* y, int n) {
  __shared__ float tile[kTile];
  const int first = blockIdx.x * kThreads;  // of this block

  for (int i = threadIdx.x; i < kTile; i += kThreads) {
    tile[i] = first + i < n ? x[first + i] : 0.0f;
  }
  __syncthreads();

  float sum = 0.0f;
  for (int j = 0; j < kWindow; ++j) sum += tile[threadIdx.x + j];
  if (first + threadIdx.x < n) y[first + threadIdx.x] = sum;
}
