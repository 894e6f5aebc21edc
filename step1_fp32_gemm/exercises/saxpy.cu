// Eight elements for each thread (make it fast).
//
// This kernel computes `y = a * x + y`, and each block takes 1024 elements. It is right, but it
// moves eight times the sectors that it must. Keep the work of each block, and change which thread
// does what.
//
// To check it: kernelsteps check saxpy

constexpr int kThreads = 128;
constexpr int kEach = 8;  // elements for each thread

extern "C" __global__ void saxpy(float a, const float* x, float* y, int n) {
  const int first = blockIdx.x * kThreads * kEach;  // of this block
  for (int round = 0; round < kEach; ++round) {
    const int i = first + threadIdx.x * kEach + round;
    if (i < n) y[i] = a * x[i] + y[i];
  }
}
