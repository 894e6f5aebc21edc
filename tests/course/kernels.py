"""A reader's kernels, for the tests of profiles and benchmarks."""

import kernelsteps as ks

GEMM = """extern "C" __global__ void mine(const float* A, const float* B, float* C, int N, int K) {
  const int row = blockIdx.y, col = blockIdx.x * 32 + threadIdx.x;
  if (col >= N) return;
  float sum = 0;
  for (int k = 0; k < K; ++k) sum += A[row * K + k] * B[k * N + col];
  C[row * N + col] = sum;
}"""

ATTENTION = """extern "C" __global__ void attend(const float* Q, const float* K, const float* V,
    float* O, int group, int queries, int keys, int dim, int causal) {
  const int head = blockIdx.y, query = blockIdx.x, own = head / group, lane = threadIdx.x;
  const int at = (head * queries + query) * dim + lane;
  const int seen = causal ? query + keys - queries + 1 : keys;
  float largest = -1e30f, total = 0, sum = 0;
  for (int key = 0; key < seen; ++key) {
    const int there = (own * keys + key) * dim + lane;
    float score = Q[at] * K[there] / sqrtf(dim);
    for (int step = 16; step; step /= 2) score += __shfl_xor_sync(~0u, score, step);
    const float next = fmaxf(largest, score), shrink = expf(largest - next);
    const float weight = expf(score - next);
    total = total * shrink + weight, sum = sum * shrink + weight * V[there], largest = next;
  }
  O[at] = seen > 0 ? sum / total : 0;
}"""

W4A16 = """#include <cuda_fp16.h>
#include "quant/blocks.cuh"
extern "C" __global__ void layer(const half* x, const Q4_0* W, half* y, int N, int K) {
  const int row = blockIdx.x * 32 + threadIdx.x, token = blockIdx.y;
  if (row >= N) return;
  float sum = 0;
  for (int k = 0; k < K; k += 32) {
    const Q4_0 block = W[(row * K + k) / 32];
#pragma unroll
    for (int i = 0; i < 32; ++i) sum += block.weight(i) * float(x[token * K + k + i]);
  }
  y[token * N + row] = sum;
}"""

W4A8 = """#include "quant/blocks.cuh"
extern "C" __global__ void layer(const Q8_1* x, const Q4_0* W, float* y, int N, int blocks) {
  const int row = blockIdx.x * 32 + threadIdx.x, token = blockIdx.y;
  if (row >= N) return;
  float sum = 0;
  for (int b = 0; b < blocks; ++b) {
    const Q4_0 w = W[row * blocks + b];
    const Q8_1 a = x[token * blocks + b];
    int sumi = 0;
#pragma unroll
    for (int i = 0; i < 32; ++i) sumi += w.codes[i] * a.codes[i];
    sum += float(w.d) * (float(a.d) * sumi - 8 * a.sum());
  }
  y[token * N + row] = sum;
}"""

TRANSPOSE = """extern "C" __global__ void transpose(const float* x, float* y, int n) {
  __shared__ float tile[32][32];
  const int left = blockIdx.x * 32, top = blockIdx.y * 32;
  tile[threadIdx.y][threadIdx.x] = x[(top + threadIdx.y) * n + left + threadIdx.x];
  __syncthreads();
  y[(left + threadIdx.y) * n + top + threadIdx.x] = tile[threadIdx.x][threadIdx.y];
}"""


def edited(code, old="", new=""):
    assert old in code
    return code.replace(old, new) if old else code


def gemm(*edit):
    kernel = ks.RawKernel(edited(GEMM, *edit), "mine")

    def launch(A, B, C):
        M, N = C.shape
        kernel((-(-N // 32), M), (32,), (A, B, C, N, A.shape[1]))

    return launch


def attention(*edit, causal=False):
    """For heads of 32."""
    kernel = ks.RawKernel(edited(ATTENTION, *edit), "attend")

    def launch(Q, K, V, result):
        batch, heads, queries, dim = Q.shape
        sizes = heads // K.shape[1], queries, K.shape[2], dim, int(causal)
        kernel((queries, batch * heads), (32,), (Q, K, V, result, *sizes))

    return launch


def w4a16(*edit):
    kernel = ks.RawKernel(edited(W4A16, *edit), "layer")
    return lambda x, W, y: kernel((-(-len(W) // 32), len(x)), (32,), (x, W, y, len(W), x.shape[1]))


def w4a8(*edit):
    kernel = ks.RawKernel(edited(W4A8, *edit), "layer")

    def launch(x, W, y):
        kernel((-(-len(W) // 32), len(x)), (32,), (x, W, y, len(W), W.shape[1] // 18))

    return launch


# For each operation: the maker of a launch function, a shape, and a rung to race it with.
OPERATIONS = {
    "gemm": (gemm, (96, 128, 64), "gemm_coalesced"),
    "attention": (attention, (1, 4, 2, 64, 128, 32), "attention_flash"),
    "w4a16": (w4a16, (2, 256, 512), "w4a16_warp"),
    "w4a8": (w4a8, (1, 256, 512), "w4a8_dp4a"),
}
