// The gradient of rope_table's x. The forward pass gave (a cos₁ - b sin₁, a sin₂ + b cos₂), so:
//
//   da = dy₁ cos₁ + dy₂ sin₂
//   db = dy₂ cos₂ - dy₁ sin₁
//
// All heads share a token's angles, so a thread turns the same pairs in several heads.

#include "base/any_vector.cuh"
#include "rows/rope_pairs.cuh"

#ifndef WIDTH
#define WIDTH (16 / sizeof(Element))
#endif

constexpr int kThreads = 128, kHeads = 4;
constexpr int kWidth = WIDTH;  // elements in a vector
// Interleaved partners are neighbours. Otherwise they lie apart, in two vectors.
constexpr int kVectors = INTERLEAVED ? 1 : 2;
constexpr int kPairs = kVectors * kWidth / 2;  // for each thread, in each head

// A thread's pairs, from a row that has an element for each partner.
template <typename T>
struct Pairs {
  Vector<T, kWidth> vectors[kVectors];

  __device__ void load(const T* start, int64_t apart) {
    for (int v = 0; v < kVectors; ++v) vectors[v] = load_vector<kWidth>(start + v * apart);
  }
  __device__ T& first(int p) { return vectors[0][INTERLEAVED ? 2 * p : p]; }
  __device__ T& second(int p) { return vectors[kVectors - 1][INTERLEAVED ? 2 * p + 1 : p]; }
};

// The same pairs' cosines or sines, from one row of a table.
__device__ inline Pairs<TABLE> look_up(const TABLE* row, int64_t pair, int64_t col, int64_t apart) {
  Pairs<TABLE> pairs;
  if (BY_ELEMENT) {
    pairs.load(row + col, apart);
  } else {
    const Vector<TABLE, kPairs> shared = load_vector<kPairs>(row + pair);
    for (int p = 0; p < kPairs; ++p) pairs.first(p) = pairs.second(p) = shared[p];
  }
  return pairs;
}

// dx has no gaps.
extern "C" __global__ void __launch_bounds__(kThreads)
    rope_table_backward(Strided dy, const TABLE* __restrict__ cos, const TABLE* __restrict__ sin,
                        Element* __restrict__ dx, Problem problem) {
  // Read the thread's index as a number with four digits, each in a base of its own.
  size_t index = static_cast<size_t>(blockIdx.x) * kThreads + threadIdx.x;
  const auto digit = [&](size_t base) {
    const size_t last = index % base;
    index /= base;
    return static_cast<int64_t>(last);
  };
  const int64_t pair = digit(problem.dim / 2 / kPairs) * kPairs, token = digit(problem.length);
  const int64_t head = digit((problem.heads + kHeads - 1) / kHeads) * kHeads, batch = index;
  if (batch >= problem.batches) return;

  // Elements that were only copied come last, and are taken as neighbouring vectors.
  const bool turns = pair < problem.turned();
  const int64_t col = INTERLEAVED || !turns ? 2 * pair : pair;
  const int64_t apart = turns ? problem.turned() : kWidth;
  const int heads = min(problem.heads - head, int64_t{kHeads});
  Pairs<Element> values[kHeads];
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    if (h < heads) values[h].load(dy.at(batch, head + h, token) + col, apart);
  }

  const int64_t row = problem.position(batch, token);
  const bool known = 0 <= row && row < problem.rows;  // a position that is no row gives NaN
  Pairs<TABLE> cosines = {}, sines = {};
  if (turns && known) {
    const int64_t start = ((problem.tables > 1 ? batch : 0) * problem.rows + row) * problem.cols;
    cosines = look_up(cos + start, pair, col, apart);
    sines = look_up(sin + start, pair, col, apart);
  }

  dx += ((batch * problem.heads + head) * problem.length + token) * problem.dim + col;
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    if (h >= heads) break;
    for (int p = 0; p < kPairs && turns; ++p) {
      const float dy1 = known ? float(values[h].first(p)) : __int_as_float(0x7fffffff);
      const float dy2 = values[h].second(p);
      values[h].first(p) = dy1 * float(cosines.first(p)) + dy2 * float(sines.second(p));
      values[h].second(p) = dy2 * float(cosines.second(p)) - dy1 * float(sines.first(p));
    }
    for (int v = 0; v < kVectors; ++v) {
      store_any_vector(dx + h * problem.length * problem.dim + v * apart, values[h].vectors[v]);
    }
  }
}
