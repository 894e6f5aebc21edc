// RoPE: take a token's elements in pairs, and turn each pair by an angle that grows with position.
//
// No table of sines is read, so the kernel moves the bytes that a copy would. An angle costs more
// than its use does, but all heads share it, so a thread turns the same pairs in several heads.

#include "base/element.cuh"
#include "base/vector.cuh"

#ifndef INTERLEAVED
#define INTERLEAVED false
#endif
#ifndef WIDTH
#define WIDTH (16 / sizeof(Element))
#endif
#ifndef POSITION
#define POSITION int
#endif
#ifndef HEADS
#define HEADS 4
#endif

constexpr int kThreads = 128, kHeads = HEADS;
constexpr int kWidth = WIDTH;  // elements in a vector
// Interleaved partners are neighbours. Otherwise they lie half a head apart, in two vectors.
constexpr int kVectors = INTERLEAVED ? 1 : 2;
constexpr int kPairs = kVectors * kWidth / 2;  // for each thread, in each head
constexpr double kRadiansInTurn = 6.283185307179586;

using Values = Vector<Element, kWidth>;

// x is (batches, heads, length, dim), with these strides. y has that shape, and no gaps.
struct Layout {
  int64_t batches, heads, length, dim;
  int64_t batch_stride, head_stride, token_stride;
  int64_t position_stride;  // from one batch entry's positions to the next's
};

// Pair i turns by ratio^i radians for each step in position. Null positions count from 0.
extern "C" __global__ void __launch_bounds__(kThreads)
    rope(const Element* __restrict__ x, Element* __restrict__ y, const POSITION* positions,
         Layout layout, double ratio, double log2_ratio) {
  // Read the thread's index as a number with four digits, each in a base of its own.
  size_t index = static_cast<size_t>(blockIdx.x) * kThreads + threadIdx.x;
  const auto digit = [&](size_t base) {
    const size_t last = index % base;
    index /= base;
    return static_cast<int64_t>(last);
  };
  const int64_t half = layout.dim / 2, pair = digit(half / kPairs) * kPairs;
  const int64_t token = digit(layout.length);
  const int64_t head = digit((layout.heads + kHeads - 1) / kHeads) * kHeads, batch = index;
  if (batch >= layout.batches) return;

  const int64_t col = INTERLEAVED ? 2 * pair : pair;
  x += batch * layout.batch_stride + head * layout.head_stride + token * layout.token_stride + col;
  y += ((batch * layout.heads + head) * layout.length + token) * layout.dim + col;
  const int heads = min(layout.heads - head, int64_t{kHeads});

  // Start the loads, and work out the angles while they are on their way. A thread with heads to
  // spare loads its last one again.
  Values values[kHeads][kVectors];
  for (int h = 0; h < kHeads; ++h) {
    const Element* row = x + min(h, heads - 1) * layout.head_stride;
    for (int v = 0; v < kVectors; ++v) values[h][v] = load_vector<kWidth>(row + v * half);
  }

  // Near 100,000 radians, floats lie 0.008 apart. So an angle stays a double until its whole turns,
  // which change nothing, have been dropped.
  const double position = positions ? positions[batch * layout.position_stride + token] : token;
  double turns = position * (1 / kRadiansInTurn) * exp2(pair * log2_ratio);
  float sine[kPairs], cosine[kPairs];
#pragma unroll
  for (int p = 0; p < kPairs; ++p, turns *= ratio) {
    __sincosf(float(kRadiansInTurn) * float(turns - rint(turns)), &sine[p], &cosine[p]);
  }

#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    if (h >= heads) break;
    for (int p = 0; p < kPairs; ++p) {
      Element& first = values[h][0][INTERLEAVED ? 2 * p : p];
      Element& second = values[h][kVectors - 1][INTERLEAVED ? 2 * p + 1 : p];
      const float a = first, b = second;
      first = a * cosine[p] - b * sine[p];
      second = a * sine[p] + b * cosine[p];
    }
    for (int v = 0; v < kVectors; ++v) {
      Element* place = y + h * layout.length * layout.dim + v * half;
      if constexpr (sizeof(Values) >= 8) {
        store_vector(place, values[h][v]);
      } else {
        *reinterpret_cast<Values*>(place) = values[h][v];
      }
    }
  }
}
