// Sums, scans, histograms and sorts. Blocks have kBlock threads, unless a kernel says otherwise.

constexpr int kBlock = 256;
constexpr unsigned kAll = 0xffffffff;

__device__ float sum_of_warp(float value) {
  for (int offset = 16; offset > 0; offset /= 2) value += __shfl_down_sync(kAll, value, offset);
  return value;
}

__global__ void reduce_interleaved(const float* in, float* sums, int n) {
  __shared__ float part[kBlock];
  const int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
  part[t] = i < n ? in[i] : 0.0f;
  __syncthreads();
  for (int s = 1; s < blockDim.x; s *= 2) {
    if (t % (2 * s) == 0) part[t] += part[t + s];
    __syncthreads();
  }
  if (t == 0) sums[blockIdx.x] = part[0];
}

__global__ void reduce_strided(const float* in, float* sums, int n) {
  __shared__ float part[kBlock];
  const int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
  part[t] = i < n ? in[i] : 0.0f;
  __syncthreads();
  for (int s = 1; s < blockDim.x; s *= 2) {
    const int at = 2 * s * t;
    if (at < blockDim.x) part[at] += part[at + s];
    __syncthreads();
  }
  if (t == 0) sums[blockIdx.x] = part[0];
}

__global__ void reduce_sequential(const float* in, float* sums, int n) {
  __shared__ float part[kBlock];
  const int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
  part[t] = i < n ? in[i] : 0.0f;
  __syncthreads();
  for (int s = blockDim.x / 2; s > 0; s /= 2) {
    if (t < s) part[t] += part[t + s];
    __syncthreads();
  }
  if (t == 0) sums[blockIdx.x] = part[0];
}

__global__ void reduce_shuffle(const float* in, float* sums, int n) {
  __shared__ float part[kBlock / 32];
  float sum = 0.0f;
  for (int i = blockIdx.x * kBlock + threadIdx.x; i < n; i += gridDim.x * kBlock) sum += in[i];
  sum = sum_of_warp(sum);
  if (threadIdx.x % 32 == 0) part[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x >= 32) return;
  sum = sum_of_warp(threadIdx.x < kBlock / 32 ? part[threadIdx.x] : 0.0f);
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

__global__ void reduce_warp_atomic(const float* in, float* sums, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  const float sum = sum_of_warp(i < n ? in[i] : 0.0f);
  if (threadIdx.x % 32 == 0) atomicAdd(sums, sum);
}

__global__ void reduce_atomic(const float* in, float* sums, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) atomicAdd(sums, in[i]);
}

// Each scan gives the running sums within every kBlock elements.
__global__ void scan_hillis_steele(const float* in, float* out) {
  __shared__ float part[2][kBlock];
  const int t = threadIdx.x, i = blockIdx.x * kBlock + t;
  int side = 0;
  part[0][t] = in[i];
  __syncthreads();
  for (int s = 1; s < kBlock; s *= 2, side ^= 1) {
    part[side ^ 1][t] = part[side][t] + (t >= s ? part[side][t - s] : 0.0f);
    __syncthreads();
  }
  out[i] = part[side][t];
}

// A block has kBlock / 2 threads.
__global__ void scan_brent_kung(const float* in, float* out) {
  __shared__ float part[kBlock];
  const int t = threadIdx.x, i = blockIdx.x * kBlock + t;
  part[t] = in[i];
  part[t + kBlock / 2] = in[i + kBlock / 2];
  for (int s = 1; s < kBlock; s *= 2) {
    __syncthreads();
    const int at = 2 * s * (t + 1) - 1;
    if (at < kBlock) part[at] += part[at - s];
  }
  for (int s = kBlock / 4; s > 0; s /= 2) {
    __syncthreads();
    const int at = 2 * s * (t + 1) - 1;
    if (at + s < kBlock) part[at + s] += part[at];
  }
  __syncthreads();
  out[i] = part[t];
  out[i + kBlock / 2] = part[t + kBlock / 2];
}

__global__ void scan_shuffle(const float* in, float* out) {
  __shared__ float totals[kBlock / 32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, i = blockIdx.x * kBlock + threadIdx.x;
  float sum = in[i];
  for (int s = 1; s < 32; s *= 2) {
    const float before = __shfl_up_sync(kAll, sum, s);
    if (lane >= s) sum += before;
  }
  if (lane == 31) totals[warp] = sum;
  __syncthreads();
  for (int w = 0; w < warp; ++w) sum += totals[w];
  out[i] = sum;
}

__global__ void histogram_global(const int* values, int* bins, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) atomicAdd(&bins[values[i]], 1);
}

// There are kBlock bins.
__global__ void histogram_shared(const int* values, int* bins, int n) {
  __shared__ int own[kBlock];
  own[threadIdx.x] = 0;
  __syncthreads();
  for (int i = blockIdx.x * kBlock + threadIdx.x; i < n; i += gridDim.x * kBlock) {
    atomicAdd(&own[values[i]], 1);
  }
  __syncthreads();
  atomicAdd(&bins[threadIdx.x], own[threadIdx.x]);
}

// Each sort orders every kBlock keys.
__global__ void sort_bitonic(const int* in, int* out) {
  __shared__ int keys[kBlock];
  const int t = threadIdx.x;
  keys[t] = in[blockIdx.x * kBlock + t];
  __syncthreads();
  for (int size = 2; size <= kBlock; size *= 2) {
    for (int s = size / 2; s > 0; s /= 2) {
      if (const int other = t ^ s; other > t) {
        const int a = keys[t], b = keys[other];
        if ((a > b) == ((t & size) == 0)) {
          keys[t] = b;
          keys[other] = a;
        }
      }
      __syncthreads();
    }
  }
  out[blockIdx.x * kBlock + t] = keys[t];
}

// A block has kBlock / 2 threads.
__global__ void sort_odd_even(const int* in, int* out) {
  __shared__ int keys[kBlock];
  for (int i = threadIdx.x; i < kBlock; i += blockDim.x) keys[i] = in[blockIdx.x * kBlock + i];
  __syncthreads();
  for (int phase = 0; phase < kBlock; ++phase) {
    if (const int at = 2 * threadIdx.x + phase % 2; at + 1 < kBlock) {
      const int a = keys[at], b = keys[at + 1];
      keys[at] = min(a, b);
      keys[at + 1] = max(a, b);
    }
    __syncthreads();
  }
  for (int i = threadIdx.x; i < kBlock; i += blockDim.x) out[blockIdx.x * kBlock + i] = keys[i];
}

__global__ void sort_by_rank(const int* in, int* out) {
  __shared__ int keys[kBlock];
  const int t = threadIdx.x, key = in[blockIdx.x * kBlock + t];
  keys[t] = key;
  __syncthreads();
  int rank = 0;
  for (int i = 0; i < kBlock; ++i) rank += keys[i] < key || (keys[i] == key && i < t);
  out[blockIdx.x * kBlock + rank] = key;
}
