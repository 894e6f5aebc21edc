// Skip what the mask hides (make it fast).
//
// In many models a query sees only the last `window` keys, up to and including its own. This kernel
// does that for keys of four numbers and values of one. It is right, but it loads every tile of
// keys, and the mask then throws most of them away. Load only the tiles that some query of the
// block can see.
//
// To check it: kernelsteps check sliding_window

constexpr int kTile = 32;  // queries for a block, one for each thread, and keys for a step
constexpr float kInfinity = __builtin_bit_cast(float, 0x7f800000);

__device__ float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

extern "C" __global__ void sliding_window(const float4* Q, const float4* K, const float* V,
                                          float* o, int length, int window) {
  __shared__ float4 k[kTile];
  __shared__ float v[kTile];
  const int thread = threadIdx.x, top = blockIdx.x * kTile, query = top + thread;
  const float4 q = query < length ? Q[query] : float4{};

  float row_max = -kInfinity, row_sum = 0, weighted = 0;
  for (int first = 0; first < length; first += kTile) {
    k[thread] = first + thread < length ? K[first + thread] : float4{};
    v[thread] = first + thread < length ? V[first + thread] : 0;
    __syncthreads();
    for (int j = 0; j < kTile; ++j) {
      if (first + j > query || first + j <= query - window) continue;  // the mask
      const float score = dot(q, k[j]), before = row_max;
      row_max = fmaxf(before, score);
      const float rescale_factor = __expf(before - row_max), weight = __expf(score - row_max);
      row_sum = row_sum * rescale_factor + weight;
      weighted = weighted * rescale_factor + weight * v[j];
    }
    __syncthreads();
  }
  if (query < length) o[query] = weighted / row_sum;
}
