// One barrier a step is enough only if the steps take turns with the two buffers. `first` goes up
// by kThreads and is always even, so it is the number of the step that must choose. A second
// barrier would also end the race, but it would waste the second buffer.

constexpr int kThreads = 64;

extern "C" __global__ void count_below(const float* x, int* counts, int n) {
  __shared__ float tiles[2][kThreads];
  const int i = blockIdx.x * kThreads + threadIdx.x;
  const float own = i < n ? x[i] : 0.0f;

  int count = 0;
  float next = threadIdx.x < n ? x[threadIdx.x] : 0.0f;
  for (int first = 0; first < n; first += kThreads) {
    const int buffer = first / kThreads % 2;
    tiles[buffer][threadIdx.x] = next;
    __syncthreads();
    const int ahead = first + kThreads + threadIdx.x;
    if (ahead < n) next = x[ahead];

    for (int j = 0; j < min(kThreads, n - first); ++j) count += tiles[buffer][j] < own;
  }
  if (i < n) counts[i] = count;
}
