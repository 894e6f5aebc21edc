// How long a thread waits at a fence, at a barrier or for a copy, when nothing else is going on.
// WAIT names one of the structs.

#include <base/cycles.cuh>
#include <ptx/cluster.cuh>
#include <ptx/tma.cuh>

constexpr int kThreads = 4 * kWarpSize, kUnroll = 16;
constexpr int kRows = 512, kBoxRows = 8, kRowWords = 32;  // of each block's matrix

// One thread stores to one line after another.
struct Fence {
  int* words;
  unsigned count = 0;
  __device__ Fence(int* words, const TensorMap&) : words(words) {}
  __device__ bool takes_part() const { return threadIdx.x == 0; }
  __device__ void step() {
    words[++count % kRows * kRowWords] = 1;
    __threadfence();
  }
};

struct Barrier {
  __device__ Barrier(int*, const TensorMap&) {}
  __device__ bool takes_part() const { return true; }
  __device__ void step() { __syncthreads(); }
};

#if __CUDA_ARCH__ >= 800
#if __CUDA_ARCH__ >= 900
#define TEST_PHASE "mbarrier.try_wait.parity.shared.b64"
#else
#define TEST_PHASE "mbarrier.test_wait.parity.shared.b64"
#endif

// As Mbarrier::wait, but for SM80 too, and it gives up in the end.
__device__ inline void wait_for(Mbarrier& barrier, uint32_t parity) {
  constexpr int kMostTries = 1 << 16;
  const auto has_ended = [&] {
    uint32_t ended;
    asm volatile("{ .reg .pred ended; " TEST_PHASE " ended, [%1], %2; selp.u32 %0, 1, 0, ended; }"
                 : "=r"(ended)
                 : "r"(shared_address(&barrier)), "r"(parity)
                 : "memory");
    return ended;
  };
#pragma unroll 1
  for (int tries = 0; !has_ended(); ++tries) {
    if (tries == kMostTries) __trap();
  }
}

// A thread in each of two warps waits for the other's arrival, and then arrives. So a step, there
// and back, is two latencies.
struct PingPong {
  Mbarrier *own, *other;
  uint32_t parity;
  __device__ PingPong(int*, const TensorMap&) {
    __shared__ Mbarrier barriers[2];
    if (threadIdx.x < 2) barriers[threadIdx.x].init(1);
    __syncthreads();
    const int warp = threadIdx.x / kWarpSize % 2;
    own = &barriers[warp];
    other = &barriers[1 - warp];
    parity = warp;  // so the second warp's first wait returns at once
  }
  __device__ bool takes_part() const { return threadIdx.x == 0 || threadIdx.x == kWarpSize; }
  __device__ void step() {
    wait_for(*own, parity);
    other->arrive();
    parity ^= 1;
  }
};
#endif

#if __CUDA_ARCH__ >= 900
struct ClusterBarrier {
  __device__ ClusterBarrier(int*, const TensorMap&) {}
  __device__ bool takes_part() const { return true; }
  __device__ void step() { cluster_sync(); }
};

// One thread copies one box after another, and waits for each.
struct Tma {
  struct Landing {
    int box[kBoxRows][kRowWords];
    Mbarrier full;
  };
  const TensorMap& map;
  Landing* landing;
  unsigned count = 0;
  __device__ Tma(int*, const TensorMap& map) : map(map) {
    __shared__ __align__(1024) Landing shared;
    landing = &shared;
    if (threadIdx.x == 0) {
      shared.full.init(1);
      publish_mbarriers();
    }
    __syncthreads();
  }
  __device__ bool takes_part() const { return threadIdx.x == 0; }
  __device__ void step() {
    landing->full.arrive_expecting(sizeof(landing->box));
    tma_load(landing->box, map, blockIdx.x, count * kBoxRows % kRows, 0, landing->full);
    wait_for(landing->full, count++ % 2);
  }
};
#endif

#ifdef CLUSTER
#define IN_CLUSTERS __cluster_dims__(CLUSTER)
#else
#define IN_CLUSTERS
#endif

// `map` describes `matrices`, of which each block has one.
extern "C" __global__ void IN_CLUSTERS probe_waits(float* cycles, int passes, int steps,
                                                   int (*matrices)[kRows * kRowWords],
                                                   const __grid_constant__ TensorMap map) {
  WAIT wait(matrices[blockIdx.x], map);
  if (!wait.takes_part()) return;
  const float each = cycles_per_step<kUnroll>(passes, steps, [&] { wait.step(); });
  if (threadIdx.x == 0) cycles[blockIdx.x] = each;
}
