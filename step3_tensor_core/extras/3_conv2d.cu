// Convolution as an implicit GEMM: filters times patches, where no patch is ever written out.
//
// A has a row for each filter, and B one for each pixel of the result: the patch of the input under
// it. K runs over a filter's taps, and within a tap over the channels. So a chunk of B is 16 bytes
// of one pixel of the input, and all that differs from a GEMM is how its address is found.

#include "dependent.cuh"
#include "operand.cuh"

#ifndef OFFSET  // the type of the bias
#define OFFSET Output
#endif

struct Axis {
  int inputs, outputs, taps, stride, padding, dilation;
};

struct Convolution {
  const Element* input;    // images x rows x cols x groups x channels
  const Element* weights;  // groups x filters x taps down x taps across x channels
  const OFFSET* bias;      // groups x filters, or null
  Output* result;
  int64_t image_stride, filter_stride, pixel_stride;  // of the result
  int images, groups, filters, channels;              // the last two for each group
  Axis down, across;
};

constexpr int kRowsAtOnce = kThreads / kRowChunks, kPatches = kTileN / kRowsAtOnce;

// Where a patch's first tap lies in the input. With padding, that may be outside the image.
struct Patch {
  int row, col, pixel;
};

extern "C" __global__ void __launch_bounds__(kThreads) conv2d(Convolution c) {
  let_next_kernel_start();
  const int left = blockIdx.x * kTileN, top = blockIdx.y * kTileM, group = blockIdx.z;
  const int pixels = c.down.outputs * c.across.outputs, N = c.images * pixels;
  const int K = c.down.taps * c.across.taps * c.channels;
  const Operand filters{c.weights + int64_t{group} * c.filters * K, K, 1, c.filters, K};

  // A thread fetches the same chunk of the same few patches in every step.
  const int first = threadIdx.x / kRowChunks, chunk = threadIdx.x % kRowChunks;
  Patch patches[kPatches];
  for (int i = 0; i < kPatches; ++i) {
    const int n = min(left + first + i * kRowsAtOnce, N - 1);  // past the last one, that one again
    const int row = n % pixels / c.across.outputs * c.down.stride - c.down.padding;
    const int col = n % c.across.outputs * c.across.stride - c.across.padding;
    patches[i] = {row, col, (n / pixels * c.down.inputs + row) * c.across.inputs + col};
  }
  wait_for_previous_kernel();

  Warp own = multiply_block(K, [&](TileA& a_tile, TileB& b_tile, int k0) {
    filters.copy(a_tile, top, k0);
    const int k = k0 + chunk * kChunkElements, tap = k / c.channels;
    const int down = tap / c.across.taps * c.down.dilation;
    const int across = tap % c.across.taps * c.across.dilation;
    const Element* channel = c.input + group * c.channels + k % c.channels;
    for (int i = 0; i < kPatches; ++i) {
      // As unsigned numbers, those below zero are too large as well.
      const uint32_t row = patches[i].row + down, col = patches[i].col + across;
      const bool inside = k < K && row < c.down.inputs && col < c.across.inputs;
      const int64_t pixel = patches[i].pixel + down * c.across.inputs + across;
      fetch_chunk(b_tile.at(first + i * kRowsAtOnce, chunk),
                  channel + pixel * (c.groups * c.channels), inside);
    }
  });

  for_each_sum(own, [&](int row, int col, Sum sum) {
    const int n = left + col, filter = group * c.filters + top + row;
    const int64_t place = n / pixels * c.image_stride + n % pixels * c.pixel_stride;
    if (n >= N || top + row >= c.filters) return;
    c.result[place + filter * c.filter_stride] = c.bias ? sum + Sum(c.bias[filter]) : sum;
  });
}
