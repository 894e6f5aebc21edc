"""Races in global memory, in one batch of blocks and in many, and the patterns that are none."""

import tracemalloc

import numpy as np
import pytest

import kernelsteps as ks
from tests.sim.support import diagnosis, kernel, zeros

GRIDS = pytest.mark.parametrize("blocks", [3, 300], ids=["one batch", "two batches"])
# Each block leaves a partial sum in x[1 + block], and takes a ticket from x[0].
TICKET = """__shared__ bool last;
    if (threadIdx.x == 0) {{ {publish} }}
    __syncthreads();
    if (last && threadIdx.x == 33) {{
      int sum = 0;
      for (int b = 0; b < gridDim.x; ++b) sum += ((volatile int*)x)[1 + b];
      x[1] = sum;
      x[0] = 0;
    }}"""
PARTIAL, TAKE = "x[1 + blockIdx.x] = 2;", "last = atomicAdd(x, 1) == gridDim.x - 1;"

# The body, for blocks of 64 threads, and what the message says.
RACES = {
    "a histogram": ("x[t % 4] += 1;", "which read it at\n    kernel.cu:3:  x[t % 4] += 1;"),
    "a stencil in place": ("if (t) x[t] = x[t - 1] + x[t] + x[t + 1];", "a second array"),
    "a load ahead of the branch that uses it": (
        "const int v = __ldcs(x + t + 1);\nif (t % 64 < 40) x[t] = v + 3;",
        "which read it",
    ),
    "two values in one instruction": ("x[0] = t;", "writes element 0 of argument 0 (`x`)"),
    "the first and the last block": (
        "if (t == 0) x[0] = 1;\nif (t == gridDim.x * 64 - 1) x[1] = *(volatile int*)x;",
        "after thread (0, 0, 0) of block (0, 0, 0), which wrote it at\n    kernel.cu:3",
    ),
    "a barrier between blocks": (
        "x[t] = t; __syncthreads(); x[t + 64 * gridDim.x] = x[(t + 64) % (64 * gridDim.x)];",
        "does not reach across",
    ),
    "a reader in another block, hidden behind those of the writer's own": (
        "int v = x[0]; __syncthreads(); if (t == 0) x[0] = v + 1; x[1 + t] = v;",
        "which read it",
    ),
    "clearing beside atomics": (
        "if (t == 0) x[0] = 0; __syncthreads(); atomicAdd(x, 1);",
        "updates",
    ),
    "reading what atomics add up": (
        "atomicAdd(x, 1); __syncthreads(); x[1 + t] = x[0];",
        "updated",
    ),
    "a byte of a word": ("x[t] = 1; __syncthreads(); if (t == 64) ((char*)x)[2] = 7;", "element 0"),
    "a ticket without its fence": (TICKET.format(publish=PARTIAL + TAKE), "`volatile`"),
    "a fence after the ticket": (TICKET.format(publish=f"{PARTIAL}{TAKE}__threadfence();"), "flag"),
    "a fence for the block alone": (
        TICKET.format(publish=f"{PARTIAL}__threadfence_block();{TAKE}"),
        "__threadfence()",
    ),
    "a fence without a ticket": (
        TICKET.format(publish=f"{PARTIAL}__threadfence(); last = blockIdx.x == gridDim.x - 1;"),
        "which wrote it",
    ),
    "one lane's fence for its warp's writes": (
        """if (threadIdx.x >= 32) return;
           if (blockIdx.x == 0) {
             x[1 + t] = 1;
             if (t == 0) __threadfence(), atomicExch(x, 1);
           } else if (t == 64) {
             while (!atomicAdd(x, 0)) {}
             x[64] = x[9];
           }""",
        "after thread (8, 0, 0)",
    ),
    "a counter that is read before all have drawn from it": (
        "x[2 + atomicAdd(x, 1)] = t; __syncthreads(); if (t == 0) x[1] = x[0];",
        "updated",
    ),
    "an atomic for the block alone": ("atomicAdd_block(x, 1);", "scope is the block"),
    "a volatile maximum on one line": (
        "volatile int* v = x + t; v[0] = t; __syncthreads(); if (v[1] > v[0]) v[0] = v[1];",
        "`volatile`",
    ),
    "a variable": ("static __device__ int count; count += 1; x[t] = count;", "`count`"),
}
# The body, and the first two elements as a function of the blocks.
CORRECT = {
    "atomics": ("atomicAdd(x + t % 2, 1);", lambda blocks: [32 * blocks] * 2),
    "one value": ("x[t % 2] = 5;", lambda _: [5, 5]),
    "each its own, again and again": (
        "for (int i = 0; i < 3; ++i) ((volatile int*)x)[t] += 2;",
        lambda _: [6, 6],
    ),
    "a barrier within a block": (
        "x[t] = t; __syncthreads(); int v = x[t ^ 63]; __syncthreads(); x[t] = v;",
        lambda _: [63, 62],
    ),
    "a barrier within a warp": (
        "x[t] = t; __syncwarp(); int v = x[t ^ 1]; __syncwarp(); x[t] = v;",
        lambda _: [1, 0],
    ),
    "a warp's sum in place": (
        "int v = __reduce_add_sync(~0u, x[t] + 1); if (t % 32 == 0) x[t + 1] = v;",
        lambda _: [0, 32],
    ),
    "a load from a clamped index, whose value is dropped": (
        """int* row = x + 64 * blockIdx.x;
           const int v = __ldcs(row + min(threadIdx.x, 40));
           if (threadIdx.x <= 40) row[threadIdx.x] = v + 3;""",
        lambda _: [3, 3],
    ),
    "a fenced ticket": (
        TICKET.format(publish=f"{PARTIAL}__threadfence();{TAKE}"),
        lambda blocks: [0, 2 * blocks],
    ),
    "a chain of flags": (
        """volatile int* flags = x + 2;
           if (threadIdx.x == 0) {
             while (blockIdx.x && !flags[blockIdx.x - 1]) {}
             __threadfence();
             x[1] += 3;
             __threadfence();
             flags[blockIdx.x] = 1;
           }""",
        lambda blocks: [0, 3 * blocks],
    ),
    "a flag that ends the search": (
        "volatile int* found = x; if (*found) return; if (t == 70) *found = 1, x[1] = t;",
        lambda _: [1, 70],
    ),
}


@GRIDS
@pytest.mark.parametrize("name", RACES)
def test_race(name, blocks):
    body, text = RACES[name]
    x = zeros(128 * blocks + 2)
    error = diagnosis(kernel(body).simulate, (blocks,), (64,), (x,))
    assert (error.diagnosis, text in str(error)) == ("data race", True), str(error)
    assert not x.any()


@GRIDS
@pytest.mark.parametrize("name", CORRECT)
def test_no_race(name, blocks):
    body, expected = CORRECT[name]
    kernel(body).simulate((blocks,), (64,), (x := zeros(64 * blocks),))
    assert x[:2].tolist() == expected(blocks)


def test_an_input_that_is_also_the_output():
    shift, x = kernel("y[t] = x[t + 1];", "const int* x, int* y"), np.arange(65, dtype=np.int32)
    shift.simulate((1,), (64,), (x, zeros()))
    assert diagnosis(shift.simulate, (1,), (64,), (x, x)).diagnosis == "data race"


def test_a_pointer_that_has_been_through_memory():
    body = "__shared__ int* p; if (t == 0) p = x; __syncthreads(); p[t] = x[t + 1] + 1;"
    assert "which read it" in str(diagnosis(kernel(body).simulate, (1,), (64,), (zeros(65),)))


def test_an_array_that_is_only_read_has_no_stamps():
    total = kernel("if (x[t]) atomicAdd(y, 1);", "const int* x, int* y")
    total.simulate((1,), (1,), (zeros(), zeros()))
    x = zeros(1 << 21)
    tracemalloc.start()
    total.simulate((len(x) // 256,), (256,), (x, zeros()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * x.nbytes


def test_without_checks_a_race_runs():
    with ks.use_backend("sim", check=False):
        kernel(RACES["a histogram"][0])((2,), (64,), (x := zeros(4),))
    assert x.tolist() == [1] * 4
