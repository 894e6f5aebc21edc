// The lanes of a warp take neighbouring columns, so all three accesses are coalesced. The guard
// needs both halves: without the second, a thread past the end of one row would write into the
// next.

constexpr int kTile = 32;  // a block is kTile x kTile threads

extern "C" __global__ void add_bias(const float* x, const float* bias, float* y, int rows,
                                    int cols) {
  const size_t row = blockIdx.y * kTile + threadIdx.y;
  const size_t col = blockIdx.x * kTile + threadIdx.x;
  if (row >= rows || col >= cols) return;
  y[row * cols + col] = x[row * cols + col] + bias[col];
}
