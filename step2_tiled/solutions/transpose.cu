// A warp writes a row of the tile and reads a column. With rows of 32 floats a column lies in one
// bank. One float of padding starts each row a bank further on, so a column is in all 32.

constexpr int kTile = 32;  // a block is kTile x kTile threads

extern "C" __global__ void transpose(const float* in, float* out, int rows, int cols) {
  __shared__ float tile[kTile][kTile + 1];
  const int x = threadIdx.x, y = threadIdx.y;
  const size_t top = blockIdx.y * kTile, left = blockIdx.x * kTile;  // of the tile, within `in`

  if (top + y < rows && left + x < cols) tile[y][x] = in[(top + y) * cols + left + x];
  __syncthreads();
  if (left + y < cols && top + x < rows) out[(left + y) * rows + top + x] = tile[x][y];
}
