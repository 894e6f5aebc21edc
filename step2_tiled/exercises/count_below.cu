// Two buffers and one barrier (find the bug).
//
// For each element of `x`, this kernel counts the elements that are smaller. It takes them a tile
// at a time, with double buffering, so one barrier a step should be enough. There is one mistake.
// Mend it without adding a barrier.
//
// To check it: kernelsteps check count_below

constexpr int kThreads = 64;

extern "C" __global__ void count_below(const float* x, int* counts, int n) {
  __shared__ float tiles[2][kThreads];
  const int i = blockIdx.x * kThreads + threadIdx.x;
  const float own = i < n ? x[i] : 0.0f;

  int count = 0;
  float next = threadIdx.x < n ? x[threadIdx.x] : 0.0f;
  for (int first = 0; first < n; first += kThreads) {
    const int buffer = first % 2;
    tiles[buffer][threadIdx.x] = next;
    __syncthreads();
    const int ahead = first + kThreads + threadIdx.x;
    if (ahead < n) next = x[ahead];

    for (int j = 0; j < min(kThreads, n - first); ++j) count += tiles[buffer][j] < own;
  }
  if (i < n) counts[i] = count;
}
