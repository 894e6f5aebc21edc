// The latency of an instruction: one warp runs a chain of them, each on the result of the last.
//
// CHAIN names one of the structs. Its `zero` is 0, but the compiler cannot know that, nor that it
// is the same in every lane. So it can neither shorten a chain nor move it to uniform registers.

#include <base/basics.cuh>
#include <base/cycles.cuh>

constexpr int kThreads = kWarpSize, kUnroll = 64;

struct Sfu {
  float value;
  __device__ Sfu(uint32_t zero, uint64_t*) : value(zero) {}
  __device__ void step() { asm volatile("ex2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(-value)); }
};

struct Fp64 {
  double value;
  __device__ Fp64(uint32_t zero, uint64_t*) : value(zero) {}
  __device__ void step() { value = fma(value, value, 0.125); }
};

struct Shuffle {
  uint32_t value;
  __device__ Shuffle(uint32_t zero, uint64_t*) : value(zero) {}
  __device__ void step() { value = __shfl_xor_sync(0xffffffff, value, 1); }
};

// Each load below finds its own address, so no arithmetic comes between two of them.

__constant__ uint32_t offsets[1] = {0};

struct Constant {
  uint32_t value;
  __device__ Constant(uint32_t zero, uint64_t*) : value(zero) {}
  __device__ void step() {
    value = *reinterpret_cast<const uint32_t*>(reinterpret_cast<const char*>(offsets) + value);
  }
};

struct Shared {
  uint32_t value;
  __device__ Shared(uint32_t zero, uint64_t*) {
    __shared__ uint32_t words[kThreads];
    words[threadIdx.x] = shared_address(&words[threadIdx.x]);
    value = shared_address(&words[threadIdx.x]) + zero;
  }
  __device__ void step() { asm volatile("ld.shared.u32 %0, [%0];" : "+r"(value)::"memory"); }
};

struct L1 {
  uint64_t value;
  __device__ L1(uint32_t zero, uint64_t* word) : value(__cvta_generic_to_global(word) + zero) {
    if (threadIdx.x == 0) *word = value;
    __syncwarp();
  }
  __device__ void step() { asm volatile("ld.global.ca.u64 %0, [%0];" : "+l"(value)::"memory"); }
};

// `words` has one for each block.
extern "C" __global__ void probe_latency(float* cycles, int passes, int steps, uint64_t* words,
                                         uint32_t zero) {
  CHAIN chain(zero * threadIdx.x, words + blockIdx.x);
  const float each = cycles_per_step<kUnroll>(passes, steps, [&] { chain.step(); });
  if (threadIdx.x == 0) cycles[blockIdx.x] = each;
  if (zero) words[threadIdx.x] = chain.value;
}
