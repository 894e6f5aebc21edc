// Chains in which each instruction waits for the one before, so that latency sets the time.

__global__ void chase(const int* next, const int* starts, int* out, int steps) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  int at = starts[i];
  for (int step = 0; step < steps; ++step) at = next[at];
  out[i] = at;
}

__global__ void chase_past_l1(const int* next, const int* starts, int* out, int steps) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  int at = starts[i];
  for (int step = 0; step < steps; ++step) at = __ldcg(next + at);
  out[i] = at;
}

// The table has 1024 entries.
__global__ void chase_shared(const int* next, const int* starts, int* out, int steps) {
  __shared__ int table[1024];
  for (int j = threadIdx.x; j < 1024; j += blockDim.x) table[j] = next[j];
  __syncthreads();
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  int at = starts[i];
  for (int step = 0; step < steps; ++step) at = table[at];
  out[i] = at;
}

__global__ void binary_search(const int* sorted, const int* keys, int* out, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x, key = keys[i];
  int low = 0, high = n;
  while (low < high) {
    const int middle = (low + high) / 2;
    if (sorted[middle] < key) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  out[i] = low;
}

// A thread's multiply-adds form kChains independent chains.
template <int kChains>
__global__ void fma_chains(float* out, float a, int count) {
  float x[kChains], sum = 0.0f;
  for (int c = 0; c < kChains; ++c) x[c] = threadIdx.x + c;
#pragma unroll 16
  for (int step = 0; step < count / kChains; ++step) {
    for (int c = 0; c < kChains; ++c) x[c] = a * x[c] + 1.0f;
  }
  for (int c = 0; c < kChains; ++c) sum += x[c];
  out[blockIdx.x * blockDim.x + threadIdx.x] = sum;
}

__global__ void shuffle_chain(float* out, int steps) {
  float x = threadIdx.x;
  for (int step = 0; step < steps; ++step) x = 0.5f * x + __shfl_xor_sync(0xffffffff, x, 1) * 0.25f;
  out[blockIdx.x * blockDim.x + threadIdx.x] = x;
}

// A thread filters one channel through time. The channels of one moment lie together.
__global__ void moving_average(const float* in, float* out, int moments) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x, channels = gridDim.x * blockDim.x;
  float average = 0.0f;
  for (int t = 0; t < moments; ++t) {
    average = 0.9f * average + 0.1f * in[t * channels + i];
    out[t * channels + i] = average;
  }
}
