// Sum a moving window (fill in).
//
// `y[i]` is the sum of the 16 elements of `x` from `x[i]` on, with zeros past the end. Neighbouring
// threads want nearly the same elements, so the block should fetch them once. The adding is written
// already. Fill the tile for it.
//
// To check it: kernelsteps check moving_sum

constexpr int kThreads = 128;
constexpr int kWindow = 16;
constexpr int kTile = kThreads + kWindow - 1;  // all the elements that a block needs

extern "C" __global__ void moving_sum(const float* x, float* y, int n) {
  __shared__ float tile[kTile];
  const int first = blockIdx.x * kThreads;  // of this block

  // TODO: about four lines.

  float sum = 0.0f;
  for (int j = 0; j < kWindow; ++j) sum += tile[threadIdx.x + j];
  if (first + threadIdx.x < n) y[first + threadIdx.x] = sum;
}
