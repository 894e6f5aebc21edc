// Convolution as an implicit GEMM: filters times patches, where no patch is ever written out.
//
// A has a row for each filter, and B one for each pixel of the result: the patch of the input under
// it. K runs over a filter's taps, and within a tap over the channels. So a chunk of B is 16 bytes
// of one pixel of the input, and all that differs from a GEMM is how its address is found.

#include "gemm/operand.cuh"
#include "ptx/dependent.cuh"

#ifndef OFFSET  // the type of the bias
#define OFFSET Output
#endif

struct Axis {
  int inputs, outputs, taps, stride, padding, dilation;
};

struct Convolution {
  const Chunk* input;      // images x rows x cols x groups x chunks
  const Element* weights;  // groups x filters x taps down x taps across x chunks
  const OFFSET* bias;      // groups x filters, or null
  Output* result;
  int64_t image_stride, filter_stride, pixel_stride;  // of the result
  int images, groups, filters, chunks;                // the last two for each group
  Axis down, across;
};

constexpr int kRowsAtOnce = kThreads / kRowChunks, kPatches = kTileN / kRowsAtOnce;

// Where a patch's first tap lies in the input. With padding, that may be outside the image.
struct Patch {
  int row, col, index;
};

// A place along K. Counting on from the last one is much cheaper than dividing anew.
struct Tap {
  int down = 0, across = 0, chunk = 0;

  __device__ void advance(int chunks, const Convolution& c) {
    for (chunk += chunks; chunk >= c.chunks; chunk -= c.chunks) {
      if (++across == c.across.taps) across = 0, ++down;
    }
  }
};

extern "C" __global__ void __launch_bounds__(kThreads) conv2d(Convolution c) {
  const int left = blockIdx.x * kTileN, top = blockIdx.y * kTileM, group = blockIdx.z;
  const int pixels = c.down.outputs * c.across.outputs, N = c.images * pixels;
  const int K = c.down.taps * c.across.taps * c.chunks * kChunkElements;
  const int pixel_chunks = c.groups * c.chunks;
  const Operand filters{c.weights + int64_t{group} * c.filters * K, K, 1, c.filters, K};

  // A thread fetches the same chunk of the same few rows of B in every step.
  const int first = threadIdx.x / kRowChunks, chunk = threadIdx.x % kRowChunks;
  Patch patches[kPatches];
  for (int i = 0; i < kPatches; ++i) {
    const int n = min(left + first + i * kRowsAtOnce, N - 1);  // past the last one, that one again
    const int row = n % pixels / c.across.outputs * c.down.stride - c.down.padding;
    const int col = n % c.across.outputs * c.across.stride - c.across.padding;
    const int pixel = (n / pixels * c.down.inputs + row) * c.across.inputs + col;
    patches[i] = {row, col, pixel * pixel_chunks + group * c.chunks};
  }
  Tap tap;
  tap.advance(chunk, c);
  wait_for_previous_kernel();

  Warp own = multiply_block(K, [&](TileA& a_tile, TileB& b_tile, int k0) {
    filters.copy(a_tile, top, k0);
    const int down = tap.down * c.down.dilation, across = tap.across * c.across.dilation;
    const int offset = (down * c.across.inputs + across) * pixel_chunks + tap.chunk;
    for (int i = 0; i < kPatches; ++i) {
      // As unsigned numbers, those below zero are too large as well.
      const uint32_t row = patches[i].row + down, col = patches[i].col + across;
      const bool inside = tap.down < c.down.taps && row < c.down.inputs && col < c.across.inputs;
      fetch_chunk(b_tile.at(first + i * kRowsAtOnce, chunk), c.input + (patches[i].index + offset),
                  inside);
    }
    tap.advance(kRowChunks, c);
  });

  // Where each pixel goes takes a division too. It is done once, and kept where the tiles were.
  auto& places = dynamic_shared<int64_t[kTileN]>();
  const int filter = group * c.filters + top, rows = c.filters - top, cols = N - left;
  __syncthreads();
  for (int i = threadIdx.x; i < kTileN; i += kThreads) {
    places[i] = (left + i) / pixels * c.image_stride + (left + i) % pixels * c.pixel_stride;
  }
  __syncthreads();

#pragma unroll
  for (int i = 0; i < kWarpM / 8; ++i) {  // the lane's rows: see gemm/fragments.cuh
    const int row = own.row + 8 * i + lane_index() / 4;
    if (row >= rows) return;
    const Sum bias = c.bias ? Sum(c.bias[filter + row]) : 0;
    Output* plane = c.result + (filter + row) * c.filter_stride;
#pragma unroll
    for (int j = 0; j < kWarpN / 4; ++j) {
      const int col = own.col + j / 2 * 8 + lane_index() % 4 * 2 + j % 2;
      if (col >= cols) break;
      plane[places[col]] = own.acc[i / 2][j / 2][i % 2 * 2 + j % 2] + bias;
    }
  }
}
