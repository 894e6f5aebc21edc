// Products of square matrices, as a newcomer writes them. n is a multiple of every tile.

#include <cuda_fp16.h>
#include <mma.h>

template <typename T>
__global__ void matmul_plain(const T* A, const T* B, T* C, int n) {
  const int col = blockIdx.x * blockDim.x + threadIdx.x,
            row = blockIdx.y * blockDim.y + threadIdx.y;
  T sum = 0;
  for (int k = 0; k < n; ++k) sum += A[row * n + k] * B[k * n + col];
  C[row * n + col] = sum;
}

template <int kTile>
__global__ void matmul_tiled(const float* A, const float* B, float* C, int n) {
  __shared__ float a[kTile][kTile], b[kTile][kTile];
  const int x = threadIdx.x, y = threadIdx.y;
  const int col = blockIdx.x * kTile + x, row = blockIdx.y * kTile + y;
  float sum = 0.0f;
  for (int k0 = 0; k0 < n; k0 += kTile) {
    a[y][x] = A[row * n + k0 + x];
    b[y][x] = B[(k0 + y) * n + col];
    __syncthreads();
    for (int k = 0; k < kTile; ++k) sum += a[y][k] * b[k][x];
    __syncthreads();
  }
  C[row * n + col] = sum;
}

// A block of 16 x 16 threads computes 64 x 64 elements.
__global__ void matmul_coarsened(const float* A, const float* B, float* C, int n) {
  __shared__ float a[64][16], b[16][64];
  const int x = threadIdx.x, y = threadIdx.y, left = blockIdx.x * 64, top = blockIdx.y * 64;
  float acc[4][4] = {};
  for (int k0 = 0; k0 < n; k0 += 16) {
    for (int i = 0; i < 64; i += 16) {
      a[y + i][x] = A[(top + y + i) * n + k0 + x];
      b[y][x + i] = B[(k0 + y) * n + left + x + i];
    }
    __syncthreads();
    for (int k = 0; k < 16; ++k) {
      for (int i = 0; i < 4; ++i) {
        for (int j = 0; j < 4; ++j) acc[i][j] += a[y + 16 * i][k] * b[k][x + 16 * j];
      }
    }
    __syncthreads();
  }
  for (int i = 0; i < 4; ++i) {
    for (int j = 0; j < 4; ++j) C[(top + y + 16 * i) * n + left + x + 16 * j] = acc[i][j];
  }
}

// Each of a block's 2 x 2 warps computes kSide x kSide fragments, straight from global memory.
template <int kSide>
__global__ void matmul_wmma_direct(const half* A, const half* B, float* C, int n) {
  using namespace nvcuda::wmma;
  const int warp = threadIdx.x / 32;
  const int top = (2 * blockIdx.y + warp / 2) * 16 * kSide;
  const int left = (2 * blockIdx.x + warp % 2) * 16 * kSide;
  fragment<matrix_a, 16, 16, 16, half, row_major> a[kSide];
  fragment<matrix_b, 16, 16, 16, half, col_major> b[kSide];
  fragment<accumulator, 16, 16, 16, float> acc[kSide * kSide];
  for (auto& one : acc) fill_fragment(one, 0.0f);
  for (int k = 0; k < n; k += 16) {
#pragma unroll
    for (int i = 0; i < kSide; ++i) {
      load_matrix_sync(a[i], A + (top + 16 * i) * n + k, n);
      load_matrix_sync(b[i], B + (left + 16 * i) * n + k, n);
    }
#pragma unroll
    for (int i = 0; i < kSide * kSide; ++i) mma_sync(acc[i], a[i / kSide], b[i % kSide], acc[i]);
  }
#pragma unroll
  for (int i = 0; i < kSide * kSide; ++i) {
    store_matrix_sync(C + (top + i / kSide * 16) * n + left + i % kSide * 16, acc[i], n,
                      mem_row_major);
  }
}
