// Work on a matrix's rows or columns: norms, softmax, and dense and sparse products with a vector.

__device__ float sum_of_warp(float value) {
  for (int mask = 16; mask > 0; mask /= 2) value += __shfl_xor_sync(0xffffffff, value, mask);
  return value;
}

__device__ float sum_of_block(float value) {
  __shared__ float parts[32];
  value = sum_of_warp(value);
  __syncthreads();
  if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = value;
  __syncthreads();
  return sum_of_warp(threadIdx.x % 32 < blockDim.x / 32 ? parts[threadIdx.x % 32] : 0.0f);
}

__global__ void layernorm_thread(const float* in, float* out, int cols) {
  const int first = (blockIdx.x * blockDim.x + threadIdx.x) * cols;
  float sum = 0.0f, squares = 0.0f;
  for (int c = 0; c < cols; ++c) {
    sum += in[first + c];
    squares += in[first + c] * in[first + c];
  }
  const float mean = sum / cols, scale = rsqrtf(squares / cols - mean * mean + 1e-5f);
  for (int c = 0; c < cols; ++c) out[first + c] = (in[first + c] - mean) * scale;
}

__global__ void layernorm_warp(const float* in, float* out, int cols) {
  const int first = (blockIdx.x * blockDim.x + threadIdx.x) / 32 * cols, lane = threadIdx.x % 32;
  float sum = 0.0f, squares = 0.0f;
  for (int c = lane; c < cols; c += 32) sum += in[first + c];
  const float mean = sum_of_warp(sum) / cols;
  for (int c = lane; c < cols; c += 32) squares += (in[first + c] - mean) * (in[first + c] - mean);
  const float scale = rsqrtf(sum_of_warp(squares) / cols + 1e-5f);
  for (int c = lane; c < cols; c += 32) out[first + c] = (in[first + c] - mean) * scale;
}

__global__ void layernorm_block(const float* in, float* out, int cols) {
  const int first = blockIdx.x * cols;
  float sum = 0.0f, squares = 0.0f;
  for (int c = threadIdx.x; c < cols; c += blockDim.x) {
    sum += in[first + c];
    squares += in[first + c] * in[first + c];
  }
  const float mean = sum_of_block(sum) / cols;
  const float scale = rsqrtf(sum_of_block(squares) / cols - mean * mean + 1e-5f);
  for (int c = threadIdx.x; c < cols; c += blockDim.x)
    out[first + c] = (in[first + c] - mean) * scale;
}

// A block has 256 threads, and takes one row.
__global__ void softmax_three_pass(const float* in, float* out, int cols) {
  __shared__ float part[256];
  const int first = blockIdx.x * cols, t = threadIdx.x;
  float row_max = -1e30f, sum = 0.0f;
  for (int c = t; c < cols; c += 256) row_max = fmaxf(row_max, in[first + c]);
  part[t] = row_max;
  __syncthreads();
  for (int s = 128; s > 0; s /= 2) {
    if (t < s) part[t] = fmaxf(part[t], part[t + s]);
    __syncthreads();
  }
  row_max = part[0];
  for (int c = t; c < cols; c += 256) sum += expf(in[first + c] - row_max);
  sum = sum_of_block(sum);
  for (int c = t; c < cols; c += 256) out[first + c] = expf(in[first + c] - row_max) / sum;
}

// A warp takes one row.
__global__ void softmax_online(const float* in, float* out, int cols) {
  const int first = (blockIdx.x * blockDim.x + threadIdx.x) / 32 * cols, lane = threadIdx.x % 32;
  float own_max = -1e30f, sum = 0.0f;
  for (int c = lane; c < cols; c += 32) {
    const float x = in[first + c], next = fmaxf(own_max, x);
    sum = sum * __expf(own_max - next) + __expf(x - next);
    own_max = next;
  }
  float row_max = own_max;
  for (int mask = 16; mask > 0; mask /= 2) {
    row_max = fmaxf(row_max, __shfl_xor_sync(0xffffffff, row_max, mask));
  }
  const float scale = 1.0f / sum_of_warp(sum * __expf(own_max - row_max));
  for (int c = lane; c < cols; c += 32) out[first + c] = __expf(in[first + c] - row_max) * scale;
}

__global__ void matvec_thread(const float* A, const float* x, float* y, int n) {
  const int row = blockIdx.x * blockDim.x + threadIdx.x;
  float sum = 0.0f;
  for (int c = 0; c < n; ++c) sum += A[row * n + c] * x[c];
  y[row] = sum;
}

// A is stored by columns.
__global__ void matvec_columns(const float* A, const float* x, float* y, int n) {
  const int row = blockIdx.x * blockDim.x + threadIdx.x;
  float sum = 0.0f;
  for (int c = 0; c < n; ++c) sum += A[c * n + row] * x[c];
  y[row] = sum;
}

__global__ void matvec_warp(const float* A, const float* x, float* y, int n) {
  const int row = (blockIdx.x * blockDim.x + threadIdx.x) / 32, lane = threadIdx.x % 32;
  float sum = 0.0f;
  for (int c = lane; c < n; c += 32) sum += A[row * n + c] * x[c];
  sum = sum_of_warp(sum);
  if (lane == 0) y[row] = sum;
}

// Only the lower triangle counts, so a block's work grows with its number.
__global__ void matvec_triangular(const float* A, const float* x, float* y, int n) {
  const int row = blockIdx.x;
  float sum = 0.0f;
  for (int c = threadIdx.x; c <= row; c += blockDim.x) sum += A[row * n + c] * x[c];
  sum = sum_of_block(sum);
  if (threadIdx.x == 0) y[row] = sum;
}

__global__ void spmv_csr_thread(const int* starts, const int* cols, const float* values,
                                const float* x, float* y) {
  const int row = blockIdx.x * blockDim.x + threadIdx.x;
  float sum = 0.0f;
  for (int i = starts[row]; i < starts[row + 1]; ++i) sum += values[i] * x[cols[i]];
  y[row] = sum;
}

__global__ void spmv_csr_warp(const int* starts, const int* cols, const float* values,
                              const float* x, float* y) {
  const int row = (blockIdx.x * blockDim.x + threadIdx.x) / 32, lane = threadIdx.x % 32;
  float sum = 0.0f;
  for (int i = starts[row] + lane; i < starts[row + 1]; i += 32) sum += values[i] * x[cols[i]];
  sum = sum_of_warp(sum);
  if (lane == 0) y[row] = sum;
}
