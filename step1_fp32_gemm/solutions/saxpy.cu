// Eight neighbours for each thread suit a CPU, but put a warp's lanes eight floats apart: a sector
// each. Here the threads take turns, so in every round the block covers one unbroken stretch.

constexpr int kThreads = 128;
constexpr int kEach = 8;  // elements for each thread

extern "C" __global__ void saxpy(float a, const float* x, float* y, int n) {
  const int first = blockIdx.x * kThreads * kEach;  // of this block
  for (int round = 0; round < kEach; ++round) {
    const int i = first + round * kThreads + threadIdx.x;
    if (i < n) y[i] = a * x[i] + y[i];
  }
}
