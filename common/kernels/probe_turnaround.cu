// Each block notes its SM, and when it began and ended. With so much shared memory that an SM holds
// one block, the gaps between those times are what it takes to replace a block.

constexpr int kThreads = 128, kSharedBytes = SHARED_BYTES;

extern "C" __global__ void probe_turnaround(long long (*stamps)[3]) {
  const long long start = clock64();
  if (threadIdx.x > 0) return;
  unsigned sm;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(sm));
  stamps[blockIdx.x][0] = sm;
  stamps[blockIdx.x][1] = start;
  __nanosleep(2000);  // so that few blocks wait to be handed out at any one time
  stamps[blockIdx.x][2] = clock64();
}
