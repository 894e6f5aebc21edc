// Kernels whose time goes to arithmetic, some of it divergent or uneven. Grids fit their arrays.

template <typename T>
__global__ void horner(const T* in, T* out, int degree) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  const T x = in[i];
  T value = 1;
#pragma unroll 16
  for (int d = 0; d < degree; ++d) value = value * x + T(0.5);
  out[i] = value;
}

template <bool kFast>
__global__ void damped_waves(const float* in, float* out, int terms) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  const float x = in[i];
  float sum = 0.0f;
  for (int k = 1; k <= terms; ++k) {
    sum += kFast ? __sinf(k * x) * __expf(-k * x) : sinf(k * x) * expf(-k * x);
  }
  out[i] = sum;
}

__global__ void black_scholes(const float* prices, const float* years, float* calls) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  const float price = 50.0f + 100.0f * prices[i], t = 0.25f + years[i], spread = 0.3f * sqrtf(t);
  const float d = (logf(price / 100.0f) + 0.065f * t) / spread;
  const float first = 0.5f + 0.5f * erff(0.70710678f * d);
  const float second = 0.5f + 0.5f * erff(0.70710678f * (d - spread));
  calls[i] = price * first - 100.0f * expf(-0.02f * t) * second;
}

template <typename T>
__global__ void newton_root(const T* in, T* out, int steps) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  const T x = in[i] + 1;
  T root = x;
  for (int step = 0; step < steps; ++step) root = T(0.5) * (root + x / root);
  out[i] = root;
}

__global__ void hash_murmur(int* out, int rounds) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  unsigned h = i;
  for (int round = 0; round < rounds; ++round) {
    h = (h ^ h >> 16) * 0x85ebca6bu;
    h = (h ^ h >> 13) * 0xc2b2ae35u + round;
  }
  out[i] = h;
}

__global__ void hash_splitmix(int* out, int rounds) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  unsigned long long h = i;
  for (int round = 0; round < rounds; ++round) {
    h = (h ^ h >> 30) * 0xbf58476d1ce4e5b9ull;
    h = (h ^ h >> 27) * 0x94d049bb133111ebull + round;
  }
  out[i] = __popcll(h);
}

// The compiler knows the modulus unless kModulus is 0.
template <unsigned kModulus>
__global__ void modular_squares(int* out, unsigned modulus, int rounds) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  unsigned x = i;
  for (int round = 0; round < rounds; ++round) x = (x * x + 1) % (kModulus ? kModulus : modulus);
  out[i] = x;
}

__global__ void euclid(const int* left, const int* right, int* out) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  int a = left[i], b = right[i];
  while (b != 0) {
    const int rest = a % b;
    a = b;
    b = rest;
  }
  out[i] = a;
}

__global__ void collatz(int* out) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  int steps = 0;
  for (unsigned long long x = i + 1; x != 1; ++steps) x = x % 2 ? 3 * x + 1 : x / 2;
  out[i] = steps;
}

template <typename T>
__global__ void mandelbrot(int* out, int n, int limit) {
  const int col = blockIdx.x * blockDim.x + threadIdx.x,
            row = blockIdx.y * blockDim.y + threadIdx.y;
  const T cx = T(3) * col / n - T(2), cy = T(3) * row / n - T(1.5);
  T x = 0, y = 0;
  int steps = 0;
  for (; steps < limit && x * x + y * y < 4; ++steps) {
    const T next = x * x - y * y + cx;
    y = 2 * x * y + cy;
    x = next;
  }
  out[row * n + col] = steps;
}

// Runs of `width` threads take turns among four loops. Below 32, a warp runs them all.
__global__ void four_branches(const float* in, float* out, int width, int steps) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x, branch = i / width % 4;
  float x = in[i];
  if (branch == 0) {
    for (int s = 0; s < steps; ++s) x = 3.7f * x * (1.0f - x);
  } else if (branch == 1) {
    for (int s = 0; s < steps; ++s) x = 1.0f - 1.4f * x * x;
  } else if (branch == 2) {
    for (int s = 0; s < steps; ++s) x = 1.9f * fminf(x, 1.0f - x);
  } else {
    for (int s = 0; s < steps; ++s) x = x * (1.5f - 0.5f * x * x);
  }
  out[i] = x;
}

__device__ void attract(float3& force, float4 self, float4 other) {
  const float dx = other.x - self.x, dy = other.y - self.y, dz = other.z - self.z;
  const float inverse = rsqrtf(dx * dx + dy * dy + dz * dz + 1e-4f);
  const float pull = other.w * inverse * inverse * inverse;
  force.x += pull * dx;
  force.y += pull * dy;
  force.z += pull * dz;
}

__global__ void nbody_global(const float4* targets, const float4* bodies, float4* out, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  const float4 self = targets[i];
  float3 force = {0.0f, 0.0f, 0.0f};
  for (int j = 0; j < n; ++j) attract(force, self, bodies[j]);
  out[i] = make_float4(force.x, force.y, force.z, 0.0f);
}

// A block has 256 threads.
__global__ void nbody_tiled(const float4* targets, const float4* bodies, float4* out, int n) {
  __shared__ float4 tile[256];
  const int i = blockIdx.x * 256 + threadIdx.x;
  const float4 self = targets[i];
  float3 force = {0.0f, 0.0f, 0.0f};
  for (int first = 0; first < n; first += 256) {
    tile[threadIdx.x] = bodies[first + threadIdx.x];
    __syncthreads();
#pragma unroll 8
    for (int j = 0; j < 256; ++j) attract(force, self, tile[j]);
    __syncthreads();
  }
  out[i] = make_float4(force.x, force.y, force.z, 0.0f);
}

// Each point counts its near neighbours among the points before it.
__global__ void close_pairs(const float2* points, int* counts) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  const float2 self = points[i];
  int count = 0;
  for (int j = 0; j < i; ++j) {
    const float dx = points[j].x - self.x, dy = points[j].y - self.y;
    count += dx * dx + dy * dy < 0.01f;
  }
  counts[i] = count;
}

// The most frequent of a thread's values, which lie below kBins. Its table is in local memory.
template <int kBins>
__global__ void mode_local(const int* values, int* out, int each) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
  int counts[kBins] = {}, best = 0;
  for (int j = 0; j < each; ++j) {
    const int value = values[j * threads + i];
    ++counts[value];
    if (counts[value] > counts[best]) best = value;
  }
  out[i] = best;
}

// The median of a thread's 16 values, by an insertion sort in local memory.
__global__ void median_insertion(const int* values, int* out) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
  int sorted[16];
#pragma unroll 1
  for (int j = 0; j < 16; ++j) {
    const int value = values[j * threads + i];
    int at = j;
    for (; at > 0 && sorted[at - 1] > value; --at) sorted[at] = sorted[at - 1];
    sorted[at] = value;
  }
  out[i] = sorted[8];
}

// The same median, by exchanges at fixed places, so that the values stay in registers.
__global__ void median_network(const int* values, int* out) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
  int sorted[16];
#pragma unroll
  for (int j = 0; j < 16; ++j) sorted[j] = values[j * threads + i];
#pragma unroll
  for (int phase = 0; phase < 16; ++phase) {
#pragma unroll
    for (int j = phase % 2; j < 15; j += 2) {
      const int low = min(sorted[j], sorted[j + 1]);
      sorted[j + 1] = max(sorted[j], sorted[j + 1]);
      sorted[j] = low;
    }
  }
  out[i] = sorted[8];
}
