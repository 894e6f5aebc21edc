// Add a vector to every row (fill in).
//
// Make `y[row][col] = x[row][col] + bias[col]`, with one thread for each element. The matrices are
// row-major. A block has `kTile` × `kTile` threads, and the grid's `x` counts tiles across. Keep
// the accesses coalesced.
//
// To check it: kernelsteps check add_bias

constexpr int kTile = 32;  // a block is kTile x kTile threads

extern "C" __global__ void add_bias(const float* x, const float* bias, float* y, int rows,
                                    int cols) {
  // TODO: about four lines.
}
