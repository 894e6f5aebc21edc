// One thread's slice of a row, for kernels that read the same row of several arrays.
//
// A team of threads shares the row, as in rows/row.cuh. Here the arrays have no gaps and start on
// 16-byte boundaries, so a row lies alike in all of them, and the kernel itself holds the vectors.

#pragma once

#include <base/any_vector.cuh>
#include <base/reduce.cuh>
#include <ptx/cluster.cuh>
#include <rows/row.cuh>

inline namespace row_team {

using Values = Vector<Element, kWidth>;

// A vector as a register holds it: as bits, so that 16-bit values stay two to a register.
struct Held {
  uint4 bits;

  __device__ float operator[](int i) const {
    if constexpr (kSameType<Element, __nv_bfloat16>) {
      // It is the upper half of a float. Written so, each takes one instruction.
      const uint32_t pair = reinterpret_cast<const uint32_t*>(&bits)[i / 2];
      return __uint_as_float(i % 2 ? pair & 0xffff0000 : pair << 16);
    } else {
      return reinterpret_cast<const Values&>(bits)[i];
    }
  }
};

// The number of this thread's team in the grid.
__device__ inline int64_t team_index() {
  return int64_t{blockIdx.x / kCluster} * kRows + threadIdx.x / kTeam;
}

// The number of this thread in its team.
__device__ inline int member_index() {
  return blockIdx.x % kCluster * kThreads + threadIdx.x % kTeam;
}

// A team takes kVectors vectors a thread at a time, which is a chunk. Only long rows have several.
// The first and the last vector may reach into a neighbouring row. Those elements are not written,
// and a sum must leave them out.
class RowSlice {
 public:
  // A row beyond the last reads as zeros, so that its team can stay for its neighbours' shuffles.
  __device__ RowSlice(int64_t row, int64_t rows, int64_t cols)
      : row_(row), rows_(rows), cols_(cols) {
    begin_ = kRagged ? row * cols % kWidth : 0;
    end_ = begin_ + cols;
  }

  // The same columns, further down in a matrix of so many rows. That row must start like this one.
  __device__ RowSlice below(int64_t distance, int64_t rows) const {
    RowSlice other = *this;
    other.row_ += distance;
    other.rows_ = rows;
    return other;
  }

  __device__ bool exists() const { return row_ < rows_; }
  __device__ int chunks() const { return kLongRows ? (end_ + kChunk - 1) / kChunk : 1; }

  template <typename T>
  __device__ Vector<T, kWidth> load(const T* matrix, int chunk, int v) const {
    const Column first = place(chunk, v);
    if (is_whole(first)) return load_vector<kWidth>(matrix + origin() + first);
    return kRagged ? load_one_by_one(matrix + origin(), first) : Vector<T, kWidth>{};
  }

  // Whether element i of a vector belongs to the row.
  __device__ bool has(int chunk, int v, int i) const {
    return kRagged ? is_inside(place(chunk, v) + i) : place(chunk, v) < end_;
  }

  __device__ void hold(Held (&held)[kVectors], const Element* matrix, int chunk) const {
    const Element* start = matrix + origin();
    if (kRagged && exists() && origin() + end_ + kWidth > rows_ * cols_) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {  // a whole vector might reach beyond the matrix
        const Values values = load_one_by_one(start, place(chunk, v));
        held[v].bits = reinterpret_cast<const uint4&>(values);
      }
      return;
    }
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const Column first = place(chunk, v);
      const bool wanted = exists() && first < end_;
      held[v].bits = wanted ? __ldg(reinterpret_cast<const uint4*>(start + first)) : uint4{};
    }
  }

  // Starts the row's first chunk on its way into the L2 cache, which takes no register.
  __device__ void prefetch(const Element* matrix) const {
    constexpr int kLine = 64 / sizeof(Element);  // what one instruction fetches
#pragma unroll
    for (int start = 0; start < kChunk; start += kTeam * kLine) {
      const int first = start + member_index() * kLine;
      if (exists() && first < end_)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(matrix + origin() + first));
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
    if (!exists()) return;
    const Column first = place(chunk, v);
    if (is_whole(first)) {
      store_any_vector(matrix + origin() + first, values);
    } else if (kRagged && first < end_) {
      for (int i = 0; i < kWidth; ++i) {
        if (is_inside(first + i)) matrix[origin() + first + i] = values[i];
      }
    }
  }

 private:
  static constexpr int kChunk = kTeam * kVectors * kWidth;  // elements

  // Neighbours in the team take neighbouring vectors.
  __device__ static Column place(int chunk, int v) {
    return Column{chunk} * kChunk + (v * kTeam + member_index()) * kWidth;
  }
  __device__ bool is_inside(Column element) const { return begin_ <= element && element < end_; }
  __device__ bool is_whole(Column first) const { return begin_ <= first && first + kWidth <= end_; }

  template <typename T>
  __device__ Vector<T, kWidth> load_one_by_one(const T* origin, Column first) const {
    Vector<T, kWidth> values;
    for (int i = 0; i < kWidth; ++i) values[i] = is_inside(first + i) ? origin[first + i] : T{};
    return values;
  }

  // Where the vector starts that holds the row's first element.
  __device__ int64_t origin() const { return row_ * cols_ - begin_; }

  int64_t row_, rows_, cols_;
  Column begin_, end_;  // of the row, from its origin
};

#if CLUSTER > 1
#define TEAM_CLUSTER __cluster_dims__(kCluster)
// No block may write to another's shared memory before that one has started.
__device__ inline void join_team() { cluster_sync(); }
__device__ inline void sync_team() { cluster_sync_memory(); }
__device__ inline float& in_team_block(float& own, int rank) {
  return *static_cast<float*>(__cluster_map_shared_rank(&own, rank));
}
#else
#define TEAM_CLUSTER  // cards before SM90 do not take the attribute
__device__ inline void join_team() {}
__device__ inline void sync_team() { __syncthreads(); }
__device__ inline float& in_team_block(float& own, int) { return own; }
#endif

// Replaces each value with its sum over the team. Every thread must have called `join_team`, and
// must call this, with the number of calls that came before as `round`.
template <int kCount>
__device__ inline void team_sums(float (&values)[kCount], int round) {
  const auto add = [](float a, float b) { return a + b; };
  constexpr int kLanes = kTeam < kWarpSize ? kTeam : kWarpSize, kWarps = kTeam / kLanes;
  for (float& value : values) value = lanes_reduce<kLanes>(value, add);
  if constexpr (kWarps > 1) {
    // Each warp leaves its sums in every block of the team, and after one barrier adds up all that
    // its own block has got. A fast warp may write its next sums meanwhile, so there are two sets.
    __shared__ float sets[2][kCount][kWarps];
    auto& of_warp = sets[round % 2];
    const int warp = member_index() / kWarpSize, lane = lane_index();
    if (lane < kCluster) {
      for (int i = 0; i < kCount; ++i) in_team_block(of_warp[i][warp], lane) = values[i];
    }
    sync_team();
    for (int i = 0; i < kCount; ++i) {
      float sum = 0.0f;
      for (int first = 0; first < kWarps; first += kWarpSize)
        sum += of_warp[i][(first + lane) % kWarps];
      values[i] = lanes_reduce<(kWarps < kWarpSize ? kWarps : kWarpSize)>(sum, add);
    }
  }
}

}  // namespace row_team
