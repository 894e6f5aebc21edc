// RoPE with its cosines and sines from tables, for models whose angles follow no simple rule.
//
// A thread takes one pair. A table with fewer columns than there are pairs turns only the first
// elements of each head, and the others are copied.

#include "base/element.cuh"

#ifndef INTERLEAVED
#define INTERLEAVED false
#endif
#ifndef TABLE
#define TABLE float
#endif
#ifndef POSITION
#define POSITION int
#endif

constexpr int kThreads = 256;

// x is (batches, heads, length, dim), with these strides. y has that shape, and no gaps.
struct Layout {
  int64_t batches, heads, length, dim;
  int64_t batch_stride, head_stride, token_stride, stride;
  int64_t position_stride;  // from one batch entry's positions to the next's
};

// Its columns are the pairs, or if there are `dim` of them, the elements.
struct Table {
  const TABLE* data;
  int64_t batch_stride, row_stride, col_stride, rows, cols;

  // A position that the table lacks gives NaN.
  __device__ float at(int64_t batch, int64_t row, int64_t col) const {
    if (row < 0 || row >= rows) return __int_as_float(0x7fffffff);
    return data[batch * batch_stride + row * row_stride + col * col_stride];
  }
};

extern "C" __global__ void __launch_bounds__(kThreads)
    rope_table(const Element* x, Element* y, const POSITION* positions, Layout layout, Table cos,
               Table sin) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t pair = index % (layout.dim / 2), line = index / (layout.dim / 2);
  const int64_t token = line % layout.length, head = line / layout.length % layout.heads;
  const int64_t batch = line / layout.length / layout.heads;
  if (batch >= layout.batches) return;
  x += batch * layout.batch_stride + head * layout.head_stride + token * layout.token_stride;
  y += line * layout.dim;

  const bool by_element = cos.cols == layout.dim;
  const int64_t turned = by_element ? layout.dim / 2 : cos.cols;  // pairs
  const bool neighbours = INTERLEAVED || pair >= turned;
  const int64_t first = neighbours ? 2 * pair : pair, second = first + (neighbours ? 1 : turned);
  const float a = x[first * layout.stride], b = x[second * layout.stride];
  if (pair >= turned) {
    y[first] = a, y[second] = b;
    return;
  }

  const int64_t row = positions ? positions[batch * layout.position_stride + token] : token;
  const int64_t i = by_element ? first : pair, j = by_element ? second : pair;
  y[first] = a * cos.at(batch, row, i) - b * sin.at(batch, row, i);
  y[second] = a * sin.at(batch, row, j) + b * cos.at(batch, row, j);
}
