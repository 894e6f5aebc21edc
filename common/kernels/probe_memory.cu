// The rate of L2 or of DRAM, whichever the array fits. Blocks take one chunk of items after
// another, and start again at the array's end. No load is served by L1.
//
// ITEM is the type that a lane moves, PLACE says where an item lies, and ACCESS what is done there.

#include <base/basics.cuh>

constexpr int kThreads = THREADS, kItems = 4;  // a thread has so many in flight
constexpr int kChunkItems = kThreads * kItems;
constexpr uint32_t kLineBytes = 128, kSectorBytes = 32, kOdd = 0x9e3779b1;

// Each of these gives the offset in bytes of one of `count` items.

__device__ inline size_t in_order(uint32_t item, uint32_t) { return item * sizeof(ITEM); }

// Each item has a line to itself, far from its neighbours'. `count` is a power of two.
__device__ inline size_t scattered(uint32_t item, uint32_t count) {
  const uint32_t hash = item * kOdd;
  return size_t{hash & (count - 1)} * kLineBytes + (hash >> 30) * kSectorBytes;
}

__device__ inline size_t all_at_one(uint32_t, uint32_t) { return 0; }

enum class Access { kRead, kWrite, kCopy, kAdd, kAddInOneLane };

__device__ inline uint32_t mixed(uint32_t word) { return word; }
__device__ inline uint32_t mixed(uint4 words) { return words.x ^ words.y ^ words.z ^ words.w; }

__device__ inline void fill(uint32_t& word, uint32_t seed) { word = seed; }
__device__ inline void fill(uint4& words, uint32_t seed) { words = {seed, ~seed, -seed, seed * 3}; }

// A copy goes to the `count` items that follow the array's own.
extern "C" __global__ void __launch_bounds__(kThreads)
    probe_memory(int rounds, char* array, uint32_t count, uint32_t* never) {
  constexpr Access kAccess = Access::ACCESS;
  const uint32_t chunks = count / kChunkItems;
  uint32_t chunk = blockIdx.x * rounds % chunks, seen = 0;
#pragma unroll 1
  for (int round = 0; round < rounds; ++round) {
    ITEM *places[kItems], values[kItems];
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      const uint32_t item = chunk * kChunkItems + i * kThreads + threadIdx.x;
      places[i] = reinterpret_cast<ITEM*>(array + PLACE(item, count));
      if (kAccess == Access::kRead || kAccess == Access::kCopy) {
        values[i] = __ldcg(places[i]);
      } else {
        fill(values[i], item * kOdd);
      }
    }
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (kAccess == Access::kRead) seen ^= mixed(values[i]);
      if (kAccess == Access::kWrite) *places[i] = values[i];
      if (kAccess == Access::kCopy) places[i][count] = values[i];
      if (kAccess == Access::kAdd || (kAccess == Access::kAddInOneLane && lane_index() == 0)) {
        atomicAdd(reinterpret_cast<float*>(places[i]), 1.0f);
      }
    }
    if (++chunk == chunks) chunk = 0;
  }
  if (seen == kOdd && never) *never = seen;  // null, but the compiler cannot know that
}
