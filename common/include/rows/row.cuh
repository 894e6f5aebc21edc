// A row of a matrix, spread over the registers of a team of threads.
//
// A kernel may pass over the row as often as it likes, and memory is still read only once.

#pragma once

#include <base/element.cuh>
#include <base/vector.cuh>

// Where another header also has a kThreads, this one is row_team::kThreads.
inline namespace row_team {

// The launch fits these to the length of the rows.
#ifndef TEAM
#define TEAM 256
#endif
#ifndef CLUSTER
#define CLUSTER 1
#endif
#ifndef VECTORS
#define VECTORS 4
#endif
#ifndef RAGGED
#define RAGGED true
#endif
#ifndef LONG_ROWS
#define LONG_ROWS true
#endif

constexpr int kTeam = TEAM;                   // threads that share a row
constexpr int kCluster = CLUSTER;             // blocks that they are in: step 7 has more than one
constexpr int kVectors = VECTORS;             // that each thread holds
constexpr bool kRagged = RAGGED;              // rows may start and end inside a vector
constexpr bool kLongRows = LONG_ROWS;         // rows may be longer than the team holds
constexpr int kWidth = 16 / sizeof(Element);  // elements in a vector

constexpr int kThreads = kTeam > kWarpSize ? kTeam / kCluster : 128;  // small teams share a block
constexpr int kRows = kCluster * kThreads / kTeam;                    // for each cluster
constexpr int kBlocks = 1024 / kThreads;  // that an SM must hold at once: 64 registers a thread

#if LONG_ROWS
using Column = int64_t;
#else
using Column = int;  // which saves registers and instructions
#endif

// One thread's share of its team's row. Rows of x start `pitch` elements apart, rows of y have no
// gaps, and a row starts at the same place within 16 bytes in both.
class Row {
 public:
  __device__ Row(const Element* x, Element* y, int64_t rows, int64_t cols, int64_t pitch) {
    const int64_t row = static_cast<int64_t>(blockIdx.x / kCluster) * kRows + threadIdx.x / kTeam;
    x_ = x + row * pitch;
    y_ = y + row * cols;
    // A team without a row gets an empty one, and so stays for its neighbours' shuffles.
    const Column length = row < rows ? cols : 0;
    head_ = kRagged ? min(Column(-row * cols & (kWidth - 1)), length) : 0;
    vectors_ = (length - head_) / kWidth;
    ends_ = length - vectors_ * kWidth;
    each_end([&](int e, Column col) { held_ends_[e] = x_[col]; });
    load();
  }

  // Calls visit(value) for each of this thread's elements.
  template <typename Visit>
  __device__ void read(Visit visit) {
    each_end([&](int e, Column) { visit(float(held_ends_[e])); });
    each_vector([&](const Values& values, Column) {
      for (int i = 0; i < kWidth; ++i) visit(float(values[i]));
    });
  }

  // Stores result(value) for each of them. Any further arguments are aligned arrays with an element
  // for each column, and `result` gets those elements too.
  template <typename Result, typename... T>
  __device__ void write(Result result, const T*... arrays) {
    each_end([&](int e, Column col) { y_[col] = result(held_ends_[e], arrays[col]...); });
    each_vector([&](const Values& values, Column col) {
      store_vector(y_ + col, apply(result, values, load_beside(arrays + col)...));
    });
  }

 private:
  using Values = Vector<Element, kWidth>;
  static constexpr int kChunk = kTeam * kVectors;  // vectors that the team holds
  static constexpr int kEnds = ceil_div(2 * (kWidth - 1), kTeam);

  // Neighbours in the team take neighbouring vectors.
  __device__ static int place(int v) {
    return v * kTeam + blockIdx.x % kCluster * kThreads + threadIdx.x % kTeam;
  }
  __device__ Column column(int v) const { return head_ + (first_ + place(v)) * kWidth; }
  __device__ bool has(int v) const {
    return place(v) < int(min(vectors_ - first_, Column{kChunk}));
  }

  __device__ void load() {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      held_[v] = has(v) ? __ldg(reinterpret_cast<const uint4*>(x_ + column(v))) : uint4{};
    }
  }

  // In a ragged row, the columns of an aligned vector are not aligned in other arrays.
  template <typename T>
  __device__ static Vector<T, kWidth> load_beside(const T* first) {
    Vector<T, kWidth> values;
    if constexpr (kRagged) {
      for (int i = 0; i < kWidth; ++i) values[i] = first[i];
    } else {
      values = load_vector<kWidth>(first);
    }
    return values;
  }

  template <typename Result, typename... Vectors>
  __device__ static Values apply(Result result, const Vectors&... vectors) {
    Values results;
    for (int i = 0; i < kWidth; ++i) results[i] = result(vectors[i]...);
    return results;
  }

  // A long row is taken a chunk at a time. Passes go back and forth, so that each starts with the
  // chunk in the registers, and goes on to those most likely to be in the cache still.
  template <typename Visit>
  __device__ void each_vector(Visit visit) {
    const int step = first_ == 0 ? kChunk : -kChunk;
    while (true) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        const uint4 bits = held_[v];
        if (has(v)) visit(reinterpret_cast<const Values&>(bits), column(v));
      }
      if (!kLongRows || first_ + step < 0 || first_ + step >= vectors_) return;
      first_ += step;
      load();
    }
  }

  // The few elements before the first whole vector, and after the last, go one by one.
  template <typename Visit>
  __device__ void each_end(Visit visit) {
#pragma unroll
    for (int e = 0; e < (kRagged ? kEnds : 0); ++e) {
      if (place(e) < ends_) visit(e, place(e) + (place(e) < head_ ? 0 : vectors_ * kWidth));
    }
  }

  const Element* x_;
  Element* y_;
  Column vectors_, first_ = 0;  // the row's whole vectors, and the first that the team holds
  int head_, ends_;             // elements before them, and outside them in all
  uint4 held_[kVectors];        // as bits, so that 16-bit values stay two to a register
  Element held_ends_[kEnds];
};

}  // namespace row_team
