// The latency of global memory: one thread follows links, each of which is the index of the next.
// The host decides where they lie, and so which cache holds them. FOLLOW names the access.

#include <base/cycles.cuh>

constexpr int kThreads = 1, kUnroll = 16;

__device__ inline unsigned through_l1(unsigned* link, unsigned) { return __ldca(link); }
__device__ inline unsigned past_l1(unsigned* link, unsigned) { return __ldcg(link); }
__device__ inline unsigned by_atomic(unsigned* link, unsigned zero) {
  return atomicAdd(link, zero);
}

// Each block has `region` words to itself, and starts at the first.
extern "C" __global__ void probe_chase(float* cycles, int passes, int steps, unsigned* links,
                                       unsigned region, unsigned zero) {
  unsigned index = blockIdx.x * region + threadIdx.x;
  cycles[blockIdx.x] =
      cycles_per_step<kUnroll>(passes, steps, [&] { index = FOLLOW(links + index, zero); });
  if (zero) *links = index;
}
