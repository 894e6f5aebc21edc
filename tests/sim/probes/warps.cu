#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>

#include <probe.cuh>

namespace cg = cooperative_groups;

PROBE() {
  const u32 all = ~0u, lane = id % 32, side = lane % 2 ? 0xaaaaaaaa : 0x55555555;
  for (int width = 4; width <= 32; width *= 2) {
    PUT(__shfl_sync(all, a, b, width), __shfl_sync(all, p, 3, width));
    PUT(__shfl_up_sync(all, a, 3, width), __shfl_down_sync(all, f, c % 8, width));
    PUT(__shfl_xor_sync(all, a, 5, width), __shfl_xor_sync(all, x, 16, width));
  }
  PUT(__ballot_sync(all, a & 1), __any_sync(all, a % 50 == 0), __all_sync(all, a % 50));
  PUT(__uni_sync(all, id < 40), __ballot_sync(side, b & 2));
  PUT(__match_any_sync(all, a % 5), __match_any_sync(side, x % 3));
  int same;
  PUT(__match_all_sync(all, id / 48, &same));
  PUT(same);
  PUT(__reduce_add_sync(all, a), __reduce_min_sync(all, int(a)), __reduce_max_sync(side, a));
  PUT(__reduce_and_sync(all, a | 0xff00), __reduce_or_sync(side, a & b & c), __reduce_xor_sync(all, a));
  if (lane < 12) PUT(__shfl_xor_sync(0xfff, a, 1), __ballot_sync(0xfff, b & 1));
  if (lane % 3) {  // one shuffle, reached by two lines
    PUT(__shfl_xor_sync(all, a, 1));
  } else {
    asm volatile("nanosleep.u32 1;");
    PUT(__shfl_xor_sync(all, b, 1), 1);
  }
  __syncwarp();
  u32 elected, below;
  asm("{ .reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  asm("mov.u32 %0, %%lanemask_lt;" : "=r"(below));
  PUT(elected, below, ASM1(u32, "movmatrix.sync.aligned.m8n8.trans.b16", r, r, a));
  const auto tile = cg::tiled_partition<8>(cg::this_thread_block());
  PUT(cg::reduce(tile, a, cg::plus<u32>()), tile.shfl_down(b, 2), tile.ballot(c & 1));
}
