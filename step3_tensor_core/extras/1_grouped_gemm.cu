// Many products of different sizes in one launch: the grid is all their tiles, end to end.
//
// The host writes a table with a line for each product. A block looks up the one that its tile
// belongs to, and from there on it is an ordinary GEMM block.

#include "gemm/operand.cuh"

struct Problem {
  Operand a, b;
  Output* c;
  int64_t row_stride, col_stride;  // of C
  int first_tile;                  // how many tiles the products before it have
  bool a_in_chunks, b_in_chunks;   // whether Operand::copy can read them
};

extern "C" __global__ void __launch_bounds__(kThreads)
    grouped_gemm(const Problem* problems, int count) {
  int found = 0;  // the last one that starts at or before this tile, by bisection
  for (int step = 1 << (31 - __clz(count)); step > 0; step /= 2) {
    if (found + step < count && problems[found + step].first_tile <= blockIdx.x) found += step;
  }
  const Problem p = problems[found];
  const int tile = blockIdx.x - p.first_tile, down = ceil_div(p.a.rows, kTileM);
  const int top = tile % down * kTileM, left = tile / down * kTileN;

  Warp own = multiply_block(p.a.K, [&](TileA& a_tile, TileB& b_tile, int k0) {
    p.a_in_chunks ? p.a.copy(a_tile, top, k0) : p.a.gather(a_tile, top, k0);
    p.b_in_chunks ? p.b.copy(b_tile, left, k0) : p.b.gather(b_tile, left, k0);
  });

  for_each_sum(own, [&](int row, int col, Sum sum) {
    row += top, col += left;
    if (row < p.a.rows && col < p.b.rows) p.c[row * p.row_stride + col * p.col_stride] = sum;
  });
}
