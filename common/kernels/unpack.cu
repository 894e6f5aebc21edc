// The reverse of repack.cu: one thread gathers one Q4_0 block from its tile.

#include "quant/packed.cuh"

constexpr int kThreads = 128;

extern "C" __global__ void unpack(const PackedTile* __restrict__ tiles, Q4_0* W, int N, int K) {
  const size_t index = static_cast<size_t>(blockIdx.x) * kThreads + threadIdx.x;
  const size_t n = index / (K / kBlockSize), column = index % (K / kBlockSize);
  if (n >= N) return;

  const PackedTile& tile = tiles[n / kPackedRows * ceil_div(K, kPackedK) + column / 2];
  const int row = n % kPackedRows, half = column % 2;
  const auto code = [&](int i) {
    const CodePlace place(row, half * kBlockSize + i);
    return (&tile.codes[place.lane].x)[place.word] >> place.shift & 15;
  };
  Q4_0 block;
  block.d = reinterpret_cast<const __half*>(&tile.scales[row % 8])[2 * half + row / 8];
#pragma unroll
  for (int j = 0; j < 16; ++j) block.codes.bytes[j] = code(j) | code(j + 16) << 4;
  W[index] = block;
}
