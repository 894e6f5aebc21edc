// Transpose a matrix (make it fast).
//
// This kernel turns each tile round in shared memory, so that both its loads and its stores are
// coalesced. But it has only moved the trouble to the banks. Get rid of the conflicts, and move no
// more sectors than it does now.
//
// To check it: kernelsteps check transpose

constexpr int kTile = 32;  // a block is kTile x kTile threads

extern "C" __global__ void transpose(const float* in, float* out, int rows, int cols) {
  __shared__ float tile[kTile][kTile];
  const int x = threadIdx.x, y = threadIdx.y;
  const size_t top = blockIdx.y * kTile, left = blockIdx.x * kTile;  // of the tile, within `in`

  if (top + y < rows && left + x < cols) tile[y][x] = in[(top + y) * cols + left + x];
  __syncthreads();
  if (left + y < cols && top + x < rows) out[(left + y) * rows + top + x] = tile[x][y];
}
