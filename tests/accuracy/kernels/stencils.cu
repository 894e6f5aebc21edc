// Stencils and convolutions. Every side is a multiple of the block's.

template <int kRadius>
__global__ void blur_1d(const float* in, float* out, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  float sum = 0.0f;
  for (int d = -kRadius; d <= kRadius; ++d) sum += in[min(max(i + d, 0), n - 1)];
  out[i] = sum / (2 * kRadius + 1);
}

// A block has 256 threads.
template <int kRadius>
__global__ void blur_1d_shared(const float* in, float* out, int n) {
  __shared__ float tile[256 + 2 * kRadius];
  const int first = blockIdx.x * 256;
  for (int i = threadIdx.x; i < 256 + 2 * kRadius; i += 256) {
    tile[i] = in[min(max(first + i - kRadius, 0), n - 1)];
  }
  __syncthreads();
  float sum = 0.0f;
  for (int d = 0; d <= 2 * kRadius; ++d) sum += tile[threadIdx.x + d];
  out[first + threadIdx.x] = sum / (2 * kRadius + 1);
}

__global__ void jacobi_2d(const float* in, float* out, int n) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x == 0 || y == 0 || x == n - 1 || y == n - 1) return;
  const int i = y * n + x;
  out[i] = 0.25f * (in[i - 1] + in[i + 1] + in[i - n] + in[i + n]);
}

template <int kSide>
__global__ void convolve_2d(const float* in, const float* filter, float* out, int n) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  float sum = 0.0f;
  for (int j = 0; j < kSide; ++j) {
    for (int i = 0; i < kSide; ++i) {
      const int row = y + j - kSide / 2, col = x + i - kSide / 2;
      if (row >= 0 && row < n && col >= 0 && col < n)
        sum += filter[j * kSide + i] * in[row * n + col];
    }
  }
  out[y * n + x] = sum;
}

// A block is 16 x 16 threads.
template <int kSide>
__global__ void convolve_2d_shared(const float* in, const float* filter, float* out, int n) {
  constexpr int kSpan = 16 + kSide - 1;
  __shared__ float tile[kSpan][kSpan], taps[kSide * kSide];
  const int t = threadIdx.y * 16 + threadIdx.x, left = blockIdx.x * 16, top = blockIdx.y * 16;
  if (t < kSide * kSide) taps[t] = filter[t];
  for (int i = t; i < kSpan * kSpan; i += 256) {
    const int row = top + i / kSpan - kSide / 2, col = left + i % kSpan - kSide / 2;
    const bool inside = row >= 0 && row < n && col >= 0 && col < n;
    tile[i / kSpan][i % kSpan] = inside ? in[row * n + col] : 0.0f;
  }
  __syncthreads();
  float sum = 0.0f;
  for (int j = 0; j < kSide; ++j) {
    for (int i = 0; i < kSide; ++i)
      sum += taps[j * kSide + i] * tile[threadIdx.y + j][threadIdx.x + i];
  }
  out[(top + threadIdx.y) * n + left + threadIdx.x] = sum;
}

__global__ void laplace_3d(const float* in, float* out, int n) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  const int z = blockIdx.z * blockDim.z + threadIdx.z, i = (z * n + y) * n + x;
  if (min(x, min(y, z)) == 0 || max(x, max(y, z)) == n - 1) return;
  out[i] =
      in[i - 1] + in[i + 1] + in[i - n] + in[i + n] + in[i - n * n] + in[i + n * n] - 6 * in[i];
}

// A thread walks along z, and keeps three planes' values in registers.
__global__ void laplace_3d_marching(const float* __restrict__ in, float* __restrict__ out, int n) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  if (min(x, y) == 0 || max(x, y) == n - 1) return;
  float below = in[y * n + x], here = in[(n + y) * n + x];
  for (int z = 1; z < n - 1; ++z) {
    const int i = (z * n + y) * n + x;
    const float above = in[i + n * n];
    out[i] = in[i - 1] + in[i + 1] + in[i - n] + in[i + n] + below + above - 6 * here;
    below = here;
    here = above;
  }
}

// Many steps of diffusion on a ring of one cell for each thread, in dynamic shared memory.
__global__ void diffuse_ring(const float* in, float* out, int steps) {
  extern __shared__ float ring[];
  const int t = threadIdx.x, last = blockDim.x - 1;
  float value = in[blockIdx.x * blockDim.x + t];
  for (int step = 0; step < steps; ++step) {
    ring[t] = value;
    __syncthreads();
    value = 0.5f * value + 0.25f * (ring[(t + last) & last] + ring[(t + 1) & last]);
    __syncthreads();
  }
  out[blockIdx.x * blockDim.x + t] = value;
}
