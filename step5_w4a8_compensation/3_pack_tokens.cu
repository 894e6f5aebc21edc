// Put activations into tiles for the int8 tensor cores. A thread takes one block of one token.
//
// The source is Q8_1 blocks, or else floats, which are quantized on the way.

#include "base/vector.cuh"
#include "ptx/dependent.cuh"
#include "quant/encode_bytes.cuh"
#include "quant/token_tile.cuh"

#ifndef SOURCE
#define SOURCE Q8_1
#endif

constexpr int kThreads = 128, kColumns = kThreads / kTileTokens;  // blocks of K

// As words. An assignment would take the codes apart, and put them together again.
__device__ void fetch(Q8_1& block, const Q8_1* x, size_t index) {
  memcpy(&block, __builtin_assume_aligned(x + index, 4), sizeof(block));
}

template <typename Float>
__device__ void fetch(Q8_1& block, const Float* x, size_t index) {
  const auto loaded = load_vector<kBlockSize>(x + index * kBlockSize);
  float values[kBlockSize];
  for (int i = 0; i < kBlockSize; ++i) values[i] = loaded[i];
  encode(values, block);
}

// Each block of K has `across` tiles. Zeros fill them up, and pad K as far as the weights go.
extern "C" __global__ void __launch_bounds__(kThreads)
    pack_tokens(const SOURCE* x, TokenTile* tiles, int M, int K, int across) {
  // Eight neighbouring threads make a tile, so that they write whole sectors.
  const int g = threadIdx.x % kTileTokens, token = blockIdx.x % across * kTileTokens + g;
  const int column = blockIdx.x / across * kColumns + threadIdx.x / kTileTokens;
  const int blocks = K / kBlockSize;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (column >= blocks + blocks % 2) return;

  Q8_1 block = {};
  if (token < M && column < blocks) fetch(block, x, static_cast<size_t>(token) * blocks + column);

  TokenTile& tile = tiles[static_cast<size_t>(column) * across + token / kTileTokens];
  for (int half = 0; half < 2; ++half) {  // 16 codes, in the order 0, 8, 1, 9, and so on
    uint32_t w[4];
    for (int i = 0; i < 4; ++i) w[i] = block.word(4 * half + i);
    store_vector<4>(&tile.codes[half][4 * g],
                    {__byte_perm(w[0], w[2], 0x5140), __byte_perm(w[0], w[2], 0x7362),
                     __byte_perm(w[1], w[3], 0x5140), __byte_perm(w[1], w[3], 0x7362)});
  }
  tile.scales[g] = {block.d, -8 * block.sum()};
}
