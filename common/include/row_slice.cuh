// One thread's slice of a row, for kernels that read the same row of several arrays.
//
// A team of threads shares the row, as in row.cuh. Here the arrays have no gaps and start on
// 16-byte boundaries, so a row lies alike in all of them, and the kernel itself holds the vectors.

#pragma once

#include <any_vector.cuh>
#include <cluster.cuh>
#include <reduce.cuh>
#include <row.cuh>

using Values = Vector<Element, kWidth>;

// A vector as a register holds it: as bits, so that 16-bit values stay two to a register.
struct Held {
  uint4 bits;

  __device__ float operator[](int i) const { return reinterpret_cast<const Values&>(bits)[i]; }
};

// The number of this thread's team in the grid.
__device__ inline int64_t team_index() {
  return int64_t{blockIdx.x / kCluster} * kRows + threadIdx.x / kTeam;
}

// A team takes kVectors vectors a thread at a time, which is a chunk. Only long rows have several.
// The first and the last vector may reach beyond the row. Those elements are read as zeros, which
// change no sum, and are not written.
class RowSlice {
 public:
  // A row beyond the last is empty, so that its team can stay for its neighbours' shuffles.
  __device__ RowSlice(int64_t row, int64_t rows, int64_t cols) {
    begin_ = kRagged ? row * cols % kWidth : 0;
    end_ = row < rows ? begin_ + cols : 0;
    origin_ = row * cols - begin_;
  }

  __device__ int chunks() const { return kLongRows ? (end_ + kChunk - 1) / kChunk : 1; }

  template <typename T>
  __device__ Vector<T, kWidth> load(const T* matrix, int chunk, int v) const {
    const Column first = place(chunk, v);
    if (is_whole(first)) return load_vector<kWidth>(matrix + origin_ + first);
    return kRagged ? load_one_by_one(matrix + origin_, first) : Vector<T, kWidth>{};
  }

  __device__ void hold(Held (&held)[kVectors], const Element* matrix, int chunk) const {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const Column first = place(chunk, v);
      if (is_whole(first)) {
        held[v].bits = __ldg(reinterpret_cast<const uint4*>(matrix + origin_ + first));
      } else if (kRagged && first < end_) {
        const Values values = load_one_by_one(matrix + origin_, first);
        held[v].bits = reinterpret_cast<const uint4&>(values);
      } else {
        held[v].bits = {};
      }
    }
  }

  // From an array that has one element for each column. A ragged row's vectors are not aligned
  // there.
  template <typename T>
  __device__ Vector<T, kWidth> load_by_column(const T* array, int chunk, int v) const {
    const Column first = place(chunk, v);
    if (kRagged) return load_one_by_one(array - begin_, first);
    return is_whole(first) ? load_vector<kWidth>(array + first) : Vector<T, kWidth>{};
  }

  template <typename T>
  __device__ void store(T* matrix, int chunk, int v, const Vector<T, kWidth>& values) const {
    const Column first = place(chunk, v);
    if (is_whole(first)) {
      store_any_vector(matrix + origin_ + first, values);
    } else if (kRagged && first < end_) {
      for (int i = 0; i < kWidth; ++i) {
        if (is_inside(first + i)) matrix[origin_ + first + i] = values[i];
      }
    }
  }

 private:
  static constexpr int kChunk = kTeam * kVectors * kWidth;  // elements

  // Neighbours in the team take neighbouring vectors.
  __device__ static Column place(int chunk, int v) {
    const int member = blockIdx.x % kCluster * kThreads + threadIdx.x % kTeam;
    return Column{chunk} * kChunk + (v * kTeam + member) * kWidth;
  }
  __device__ bool is_inside(Column element) const { return begin_ <= element && element < end_; }
  __device__ bool is_whole(Column first) const { return begin_ <= first && first + kWidth <= end_; }

  template <typename T>
  __device__ Vector<T, kWidth> load_one_by_one(const T* origin, Column first) const {
    Vector<T, kWidth> values;
    for (int i = 0; i < kWidth; ++i) values[i] = is_inside(first + i) ? origin[first + i] : T{};
    return values;
  }

  int64_t origin_;      // where the vector starts that holds the row's first element
  Column begin_, end_;  // of the row, from there
};

// Replaces each value with its sum over the team. Every thread of the cluster must call this, with
// the number of calls that came before as `round`, and `leave_team` at its end.
template <int kCount>
__device__ inline void team_sums(float (&values)[kCount], int round) {
  for (float& value : values) value = block_sum<kTeam / kCluster>(value);
#if CLUSTER > 1
  // A fast block may write its next sums while a slow one still reads these, so there are two sets.
  __shared__ float of_block[2][kCount];
  if (threadIdx.x == 0) {
    for (int i = 0; i < kCount; ++i) of_block[round % 2][i] = values[i];
  }
  cluster_sync_memory();
  for (int i = 0; i < kCount; ++i) {
    const float part = in_block(of_block[round % 2][i], lane_index() % kCluster);
    values[i] = lanes_reduce<kCluster>(part, [](float a, float b) { return a + b; });
  }
#endif
}

// A block may not end while another has yet to read its sums.
__device__ inline void leave_team() {
#if CLUSTER > 1
  cluster_sync();
#endif
}

#if CLUSTER > 1
#define TEAM_CLUSTER __cluster_dims__(kCluster)
#else
#define TEAM_CLUSTER  // cards before SM90 do not take the attribute
#endif
