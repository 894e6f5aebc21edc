#include <probe.cuh>

// Only what does not depend on the threads' order is recorded.
template <typename Put>
__device__ void update(u32* words, u32 a, u64 x, Put put) {
  const int t = threadIdx.x;
  auto* wide = reinterpret_cast<u64*>(words + 128);
  atomicAdd(words + t % 40, a), atomicSub(words + 40, a), atomicXor(words + 41 + t % 3, a);
  atomicMin(reinterpret_cast<int*>(words) + 44, a), atomicMax(words + 45, a), atomicOr(words + 46, a & 0x1111);
  atomicInc(words + 47, 99), atomicDec(words + 48, 77), atomicAnd(words + 49, a);
  atomicAdd(reinterpret_cast<float*>(words) + 50 + t % 2, a % 16 * 0.25f);
  atomicAdd(reinterpret_cast<__half2*>(words) + 52, __floats2half2_rn(a % 4, 1));
  atomicAdd(reinterpret_cast<__nv_bfloat16*>(words + 54) + t % 8, __nv_bfloat16(float(a % 4)));
  atomicAdd(wide, x), atomicMax(wide + 1, x), atomicAdd(reinterpret_cast<double*>(wide + 2), a);
  for (u32 seen = 0, old; (old = atomicCAS(words + 60 + t % 20, seen, seen + 3)) != seen;) seen = old;
  atomicAdd(words + 90, atomicAdd(words + 91, 1) * 5);
  atomicAdd(words + 92, atomicExch(words + 92 + 1, t + 1));
  __syncthreads();
  if (t == 0) words[92] += words[93], words[93] = 0;
  __syncthreads();
  put(words[t]);
}

PROBE() {
  __shared__ __align__(16) u32 words[256];
  words[threadIdx.x] = 0;
  __syncthreads();
  update(words, a, x, [&](u32 word) { PUT(word); });
  update(zeros + 256 * blockIdx.x, a, x, [&](u32 word) { PUT(word, 0); });
  auto* pairs = reinterpret_cast<float2*>(zeros + kAll) + 4 * blockIdx.x;
  atomicAdd(pairs + id % 4, float2{float(a % 8), 1});
  __syncthreads();
  PUT(__ldcg(pairs + id % 4).x, __ldcg(pairs + id % 4).y);
}
