// The way out: draw the next token from softmax(logits / temperature), without taking a softmax.
//
// Add noise of the right kind to each logit, and the largest sum has exactly that distribution.
// This is the Gumbel-max trick. So one search for a maximum serves at any temperature, even 0.

#include "base/element.cuh"
#include "base/reduce.cuh"
#include "ptx/dependent.cuh"

constexpr int kThreads = 1024;
constexpr float kInfinity = __builtin_bit_cast(float, 0x7f800000);

// Each bit of the result depends on every bit of x. The constants are SplitMix64's.
__device__ uint64_t scrambled(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// There is no generator to keep: the noise is a function of the seed, the position and the token.
__device__ float gumbel_noise(uint64_t seed, uint64_t position, int token) {
  const uint64_t bits = scrambled(scrambled(seed) + (position << 32 | token) * 0x9e3779b97f4a7c15);
  const float uniform = (int(bits >> 41) + 0.5f) / (1 << 23);  // never 0 or 1
  return -logf(-logf(uniform));
}

// One block. Of equals the first wins. If any logit is not finite, the token is -1.
extern "C" __global__ void __launch_bounds__(kThreads)
    sample(const Element* logits, int* token, const int* length, int vocab, float temperature,
           uint64_t seed) {
  wait_for_previous_kernel();
  const int position = *length;
  float best = -kInfinity;
  int own = 0;
#pragma unroll 16
  for (int i = threadIdx.x; i < vocab; i += kThreads) {
    float score = isfinite(float(logits[i])) ? float(logits[i]) : kInfinity;
    if (temperature > 0) score += temperature * gumbel_noise(seed, position, i);
    if (score > best) {
      best = score;
      own = i;
    }
  }

  // A float holds any token's number exactly, so a second maximum finds the lowest of the winners.
  const float highest = block_max<kThreads>(best);
  const int winner = -block_max<kThreads>(best == highest ? -own : -kInfinity);
  if (threadIdx.x == 0) *token = highest < kInfinity ? winner : -1;
}
