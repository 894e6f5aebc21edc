#include <probe.cuh>

struct Pair { short tag; double value; int list[3]; };
struct Shape { __device__ virtual int area(int n) const { return n; } };
struct Square : Shape { __device__ int area(int n) const override { return n * n; } };

__constant__ float kWeights[2][3] = {{1.5f, -2}, {3, 4, 5}};
__device__ short table[5] = {-1, 2, -3};
__device__ short* middle = table + 2;
__device__ const char* names[] = {"one", "three"};

__device__ __noinline__ int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
__device__ __noinline__ Pair swapped(Pair pair, int i) {
  pair.list[i % 3] += pair.tag, pair.value = -pair.value;
  return pair;
}
__device__ __noinline__ int first(const volatile int* anywhere) { return *anywhere; }
__device__ __noinline__ int area(const Shape& shape, int n) { return shape.area(n); }
__device__ __noinline__ int neighbours(int* words, int value) {
  words[threadIdx.x] = value;
  __syncthreads();
  return words[255 - threadIdx.x];
}
__device__ int twice(int n) { return 2 * n; }
__device__ int negated(int n) { return -n; }
__device__ int (*functions[])(int) = {twice, negated, fibonacci};

PROBE() {
  u32 steps = 0;
  for (u32 n = a % 200 + 1; n != 1; ++steps) {
    if (n == 40) break;
    n = n % 2 ? 3 * n + 1 : n / 2;
  }
  PUT(steps);
  switch (b % 9) {
    case 0: PUT(a + 1); break;
    case 1: PUT(a * 3);
    case 2: PUT(a ^ c); break;
    case 3: PUT(c / 3); break;
    case 4: PUT(a - c); break;
    case 5: PUT(~a); break;
    default: PUT(c, 1);
  }
  u8 counts[13] = {};
  for (u32 i = 0; i < a % 30; ++i) counts[(b + i * i) % 13] += i;
  PUT(counts[c % 13], kWeights[a % 2][b % 3], table[a % 5], *middle, names[a % 2][b % 3]);
  PUT(fibonacci(a % 9), functions[b % 3](c % 7));
  const Pair pair = swapped({short(a), p, {1, 2, 3}}, b % 100);
  PUT(pair.tag, pair.value, pair.list[0], pair.list[1], pair.list[2]);
  const Shape shape;
  const Square square;
  PUT(area(a % 2 ? shape : static_cast<const Shape&>(square), b % 100));
  __shared__ int words[256];
  PUT(neighbours(words, a));
  int own = b;
  const int* places[] = {&own, words + id % 256, reinterpret_cast<int*>(zeros)};
  PUT(first(places[c % 3]), __isShared(places[c % 3]), __isLocal(places[c % 3]), __isGlobal(places[c % 3]));
  PUT(__syncthreads_count(a & 1), __syncthreads_and(id < 600), __syncthreads_or(id == 300));
  if (threadIdx.x < 64) {  // two warps hand values to two others, through a named barrier
    words[threadIdx.x] = c;
    asm volatile("bar.arrive 3, 128;" ::: "memory");
  } else if (threadIdx.x >= 192) {
    asm volatile("bar.sync 3, 128;" ::: "memory");
    PUT(words[threadIdx.x - 192]);
  }
  if (id % 64 == 0) {
    int* heap = static_cast<int*>(malloc(40));
    for (int i = 0; i < 10; ++i) heap[i] = i * i;
    PUT(first(heap + a % 10));
    free(heap);
  }
}
