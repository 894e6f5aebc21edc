// Put a convolution's images, or its filters, in the order in which conv2d reads them.
//
// The channels of one pixel become neighbours, and each group's are padded with zeros to whole
// chunks of 16 bytes. A thread collects one chunk. Neighbouring pairs of threads take neighbouring
// pixels, so the loads are coalesced, and a pair's stores fill a sector.

#include "base/element.cuh"
#include "base/vector.cuh"
#include "ptx/dependent.cuh"

constexpr int kThreads = 256, kWidth = 16 / sizeof(Element);
using Chunk = Vector<Element, kWidth>;

struct Images {
  const Element* data;
  int64_t image_stride, channel_stride, row_stride, col_stride;
  uint32_t images, groups, channels, rows, cols;  // the channels are those of one group
};

// The result is images x rows x cols x groups x chunks.
extern "C" __global__ void __launch_bounds__(kThreads) channels_last(Images x, Chunk* result) {
  const uint32_t chunks = ceil_div(x.channels, kWidth), pairs = ceil_div(chunks, 2);
  uint32_t rest = blockIdx.x * kThreads + threadIdx.x;
  const auto digit = [&](uint32_t base) {
    const uint32_t last = rest % base;
    rest /= base;
    return last;
  };
  const uint32_t odd = digit(2), col = digit(x.cols), row = digit(x.rows);
  const uint32_t chunk = 2 * digit(pairs) + odd, group = digit(x.groups), image = rest;
  // The next kernel is not let in early: its blocks would crowd onto the SMs that are free first.
  wait_for_previous_kernel();
  if (image >= x.images || chunk >= chunks) return;

  const Element* pixel = x.data + image * x.image_stride + row * x.row_stride + col * x.col_stride;
  Chunk values;
  for (int i = 0; i < kWidth; ++i) {
    const uint32_t channel = chunk * kWidth + i;
    const int64_t offset = (group * x.channels + channel) * x.channel_stride;
    values[i] = channel < x.channels ? pixel[offset] : Element{};
  }
  result[(((image * x.rows + row) * x.cols + col) * x.groups + group) * chunks + chunk] = values;
}
