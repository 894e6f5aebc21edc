// The rate of an instruction: each thread runs several chains of it, and an SM has enough warps to
// hide their latency. STEP names one of the functions, and VALUE the type that it works on.

#include <base/basics.cuh>

constexpr int kThreads = 512, kChains = 8, kUnroll = 32;
constexpr int kRoundSteps = kChains * kUnroll;  // of one warp
constexpr int kTableWords = 2048;

// What a step may use beside its own chain's value. Entry i of each table is i.
struct Operands {
  VALUE next, after_next;  // the values of two other chains
  const uint32_t* table;
  uint32_t* shared_table;
  uint32_t place;  // this lane's first index
};

template <typename T>
__device__ inline T multiply_add(T x, const Operands& with) {
  return x * x + with.next;
}

template <typename T>
__device__ inline T multiply_add_halves(T x, const Operands& with) {
  asm("fma.rn.f16x2 %0, %0, %0, %1;" : "+r"(x) : "r"(with.next));
  return x;
}

template <typename T>
__device__ inline T logic(T x, const Operands& with) {
  asm("lop3.b32 %0, %0, %1, %2, 0x1e;" : "+r"(x) : "r"(with.next), "r"(with.after_next));
  return x;
}

__device__ inline float power_of_two(float x, const Operands&) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(-x));
  return x;
}

__device__ inline int convert(int x, const Operands&) { return __float2int_rn(__int_as_float(x)); }

__device__ inline uint32_t shuffle(uint32_t x, const Operands&) {
  return __shfl_xor_sync(0xffffffff, x, 1);
}

__device__ inline uint32_t load_shared(uint32_t x, const Operands& with) {
  return with.shared_table[x];
}

__device__ inline uint32_t load_global(uint32_t x, const Operands& with) {
  return __ldca(with.table + x);
}

__device__ inline uint32_t add_in_shared(uint32_t x, const Operands& with) {
  return atomicAdd(with.shared_table + with.place, x);
}

// Neighbouring lanes start `stride` words apart, which sets the banks and lines of a load.
extern "C" __global__ void __launch_bounds__(kThreads)
    probe_rates(int rounds, const uint32_t* table, uint32_t stride, VALUE* never) {
  __shared__ uint32_t shared_table[kTableWords];
  for (int i = threadIdx.x; i < kTableWords; i += kThreads) shared_table[i] = table[i];
  __syncthreads();

  const uint32_t place = lane_index() * stride;
  VALUE x[kChains];
#pragma unroll
  for (int c = 0; c < kChains; ++c) x[c] = shared_table[place + c];
  __syncthreads();

#pragma unroll 1
  for (int round = 0; round < rounds; ++round) {
#pragma unroll
    for (int step = 0; step < kRoundSteps; ++step) {
      const int c = step % kChains;
      x[c] = STEP(x[c], {x[(c + 1) % kChains], x[(c + 2) % kChains], table, shared_table, place});
    }
  }
  VALUE sum = 0;
#pragma unroll
  for (int c = 0; c < kChains; ++c) sum += x[c];
  // `never` is null. Without the barrier's vote, the compiler could skip the loop in that case.
  if (__syncthreads_or(sum == 1) && never) *never = sum;
}
