"""Each mistake gets its name, its lines and its threads. A body's first line is line 3."""

import numpy as np
import pytest

import kernelsteps as ks
from tests.sim.support import diagnosis, kernel, zeros

SHARED = "__shared__ int s[64];"
COPY = 'asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" '
COPY += '::"r"(shared_address(s + t)), "l"(x + t) : "memory");'
BARRIER = "__shared__ Mbarrier b; if (t == 0) b.init(65); __syncthreads();"

# The body, for one block of 64 threads and an array of 64; the diagnosis; what the message says.
MISTAKES = {
    "past the end": (
        "x[t + 3] = 1;",
        "access out of bounds",
        "Thread (61, 0, 0) of block (0, 0, 0) writes element 64 of argument 0 (`x`), which has 64 "
        "elements: 4 bytes past the end, at\n    kernel.cu:3:  x[t + 3] = 1;",
    ),
    "before the start": ("x[t] = x[t - 2];", "access out of bounds", "8 bytes before the start"),
    "a null pointer": ("x[0] = *(int*)(long long)x[1];", "access out of bounds", "a null pointer"),
    "past a shared array": (
        f"{SHARED} s[t + 1] = t; __syncthreads(); x[t] = s[1];",
        "access out of bounds",
        "writes bytes 256 to 259 of `s`",
    ),
    "no dynamic shared memory": (
        "extern __shared__ int d[]; d[t] = t; __syncthreads(); x[t] = d[0];",
        "access out of bounds",
        "`shared_mem`",
    ),
    "past a local array": (
        "int a[4] = {t, 1, 2, 3}; x[t] = a[t];",
        "access out of bounds",
        "its local arrays",
    ),
    "past a constant": ("x[t] = table[t];", "access out of bounds", "of `table`"),
    "after free": (
        "int* volatile p = (int*)malloc(8); free(p); *p = 1;",
        "access out of bounds",
        "leads to no array",
    ),
    "a misaligned vector": (
        "if (t == 9) *(int4*)(x + 1) = {1, 2, 3, 4};",
        "misaligned access",
        "4 bytes past a multiple of 16",
    ),
    "a read before the barrier": (
        f"{SHARED} s[t] = t;\nx[t] = s[63 - t];",
        "data race",
        "Thread (0, 0, 0) of block (0, 0, 0) reads byte 252 of `s`, at\n"
        "    kernel.cu:4:  x[t] = s[63 - t];\n"
        "and nothing orders that after thread (63, 0, 0), which wrote it at\n    kernel.cu:3:",
    ),
    "a write before the barrier": (
        f"{SHARED} s[t] = t; __syncthreads();\nint v = s[63 - t];\ns[t] = v;"
        "__syncthreads(); x[t] = s[1];",
        "data race",
        "which read it at\n    kernel.cu:4:",
    ),
    "within a warp": (f"{SHARED} s[t] = t; x[t] = s[t ^ 1];", "data race", "__syncwarp()"),
    "a warp's barrier for two warps": (
        f"{SHARED} s[t] = t; __syncwarp(); x[t] = s[t ^ 32];",
        "data race",
        "thread (32, 0, 0)",
    ),
    "two writers": (
        f"{SHARED} s[t / 2] = t; __syncthreads(); x[t] = s[0];",
        "data race",
        "thread (1, 0, 0), which wrote",
    ),
    "a count without an atomic": (
        f"{SHARED} s[t] = 0; __syncthreads(); s[0] += 1; __syncthreads(); x[t] = s[0];",
        "data race",
        "atomic",
    ),
    "a read during atomics": (
        f"{SHARED} s[t] = 0; __syncthreads(); atomicAdd(s, 1); x[t] = s[0];",
        "data race",
        "byte 0 of `s`",
    ),
    "a read before atomics": (
        f"{SHARED} s[t] = 0; __syncthreads(); x[t] = s[0]; atomicAdd(s, 1);",
        "data race",
        "which read it",
    ),
    "the last lane overwrites what its warp reads": (
        f"{SHARED} s[t] = t; __syncthreads(); x[t] = s[t / 32]; if (t == 31) s[0] = 9;"
        "__syncthreads(); x[t] += s[0];",
        "data race",
        "Thread (31, 0, 0) of block (0, 0, 0) writes byte 0 of `s`",
    ),
    "a read that the compiler takes out of its condition": (
        f"{SHARED} s[t] = x[t];\nx[t] = t > 4 ? s[0] + 1 : 7;",
        "data race",
        "Thread (5, 0, 0) of block (0, 0, 0) reads byte 0 of `s`, at\n    kernel.cu:4",
    ),
    "never written": (
        f"{SHARED} if (t < 50) s[t] = t; __syncthreads(); x[t] = s[63 - t];",
        "read of unwritten shared memory",
        "byte 252 of `s`, which nothing has written",
    ),
    "atomics on what was never cleared": (
        f"{SHARED} atomicAdd(s + t % 4, 1); __syncthreads(); x[t] = s[0];",
        "read of unwritten shared memory",
        "byte 0 of `s`",
    ),
    "a barrier without the wait": (
        f"{SHARED} {COPY} __syncthreads();\nx[t] = s[t];",
        "asynchronous data used before its wait",
        "kernel.cu:4",
    ),
    "a wait without the commit": (
        f'{SHARED} {COPY} asm volatile("cp.async.wait_group 0;" ::: "memory"); x[t] = s[t];',
        "asynchronous data used before its wait",
        "commit",
    ),
    "a barrier in an if": (
        "if (t < 16) __syncthreads();\nx[t] = 1;",
        "divergent barrier",
        "but thread (16, 0, 0) goes on to the end",
    ),
    "a barrier in a guard": (
        f"{SHARED} if (t < 40) {{ s[t] = t;\n__syncthreads(); x[t] = s[0]; }}",
        "divergent barrier",
        "kernel.cu:4",
    ),
    "a barrier in an if, in a kernel that may return": (
        "if (x[t]) return;\nif (t < 32) __syncthreads();\nx[t] = 1;\n__syncthreads();",
        "divergent barrier",
        "thread (32, 0, 0) waits at another one",
    ),
    "a barrier on either side": (
        "if (t < 32) { x[t] = 1; __syncthreads(); x[t] = x[0] + 2; }\n"
        "else { atomicAdd(x + t, 3); __syncthreads(); }",
        "divergent barrier",
        "waits at another one",
    ),
    "a barrier in an uneven loop": (
        "for (int i = t; i < 100; i += 64) { x[t] += i; __syncthreads(); }",
        "divergent barrier",
        "thread (36, 0, 0)",
    ),
    "a shuffle that some lanes skip": (
        "int v = t; if (t % 32 < 16) v = __shfl_sync(~0u, v, 0);\n__syncthreads(); x[t] = v;",
        "divergent warp",
        "wait for the rest of the warp",
    ),
    "a mask that leaves a lane out": (
        "x[t] = __shfl_sync(0xffff, t, 0);",
        "divergent warp",
        "Thread (16, 0, 0)",
    ),
    "two barriers that wait for each other": (
        'if (t < 32) asm volatile("bar.sync 1, 64;");\nelse asm volatile("bar.sync 2, 64;");',
        "deadlock",
        "and 31 more wait at a barrier, at\n    kernel.cu:4",
    ),
    "an arrival too few": (f"{BARRIER} b.arrive(); b.wait(0);", "deadlock", "lacks 1 arrival and"),
    "a flag that nobody sets": ("while (!*(volatile int*)x) {}", "deadlock", "in a loop"),
    "a loop in which nothing changes": (
        "for (int i = t; i < 70; i += x[0]) x[1] == 7 ? __trap() : void();",
        "endless loop",
        "nothing changes",
    ),
    "a tree that never reaches its top": (
        f"{SHARED} s[t] = 0; __syncthreads();"
        "for (int k = 32; k >= 0; k >>= 1) { if (t < k) s[t] += s[t + k]; __syncthreads(); }",
        "endless loop",
        "nothing changes",
    ),
    "a counter that is never advanced": (
        "volatile int* y = x; for (int i = 0; i < 9;) y[t] = i;",
        "endless loop",
        "nothing changes",
    ),
    "an unsigned index below zero": (
        "x[t] = x[threadIdx.x - 1];",
        "access out of bounds",
        "unsigned index",
    ),
    "a loop that only counts": (
        "for (unsigned i = 1; i != 0; i += 2) ((volatile int*)x)[t] = i;",
        "endless loop",
        "after 30,000 instructions",
    ),
    "an assertion": (
        "assert(t < 60);",
        "failed assertion",
        "(60, 0, 0) of block (0, 0, 0) finds that `t < 60`",
    ),
    "an unknown instruction": (
        'asm volatile("pmevent 1;");',
        "not simulated",
        "instruction `pmevent`, at\n    kernel.cu:3",
    ),
    "an unknown modifier": (
        'asm volatile("prmt.b32.f4e %0, %0, %0, 1;" : "+r"(x[t]));',
        "not simulated",
        "the modifier .f4e of `prmt.b32.f4e`",
    ),
    "an unknown register": (
        'asm volatile("mov.u32 %0, %%pm0;" : "=r"(x[t]));',
        "not simulated",
        "`%pm0`",
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_mistake(name):
    body, expected, text = MISTAKES[name]
    broken = kernel(body, before='#include "ptx/mbarrier.cuh"')
    broken.code = broken.code.replace("extern", "__constant__ int table[8]; extern", 1)
    x = zeros()
    error = diagnosis(broken.simulate, (1,), (64,), (x,), max_steps=30_000)
    assert (error.diagnosis, text in str(error)) == (expected, True), str(error)
    assert str(error).startswith(f"f, in the simulator: {expected}.")
    assert not x.any()


def test_the_block_is_named_when_it_is_in_a_later_batch():
    body = f"{SHARED} s[t % 64] = t; if (blockIdx.y != 77 || blockIdx.x != 3) __syncthreads();"
    error = diagnosis(kernel(body + "atomicAdd(x, s[5]);").simulate, (8, 99), (64,), (zeros(),))
    assert (error.diagnosis, "of block (3, 77, 0)" in str(error)) == ("data race", True)


def test_the_block_is_named_whose_values_differ():
    body = "__shared__ volatile int m; if (threadIdx.x == 0) m = 0; __syncwarp();"
    body += "if (threadIdx.x == 32) (int&)m = blockIdx.x == 2; __syncthreads(); x[0] = m;"
    assert "of block (2, 0, 0)" in str(diagnosis(kernel(body).simulate, (4,), (64,), (zeros(),)))


def test_the_argument_is_named_when_one_instruction_reaches_two():
    either = kernel("(t % 2 ? a : b)[t] = 1;", "int* a, int* b")
    assert "of argument 1 (`b`)" in str(
        diagnosis(either.simulate, (1,), (64,), (zeros(), zeros(9)))
    )


def test_a_line_in_a_function_comes_with_its_call():
    before = "__device__ void put(int* x, int i) { x[i] = 1; }"
    error = diagnosis(kernel("put(x, t + 1);", before=before).simulate, (1,), (64,), (zeros(),))
    assert f"kernel.cu:1:  {before}\n    from kernel.cu:3:  put(x, t + 1);" in str(error)


def test_endless_recursion():
    before = (
        "__device__ __noinline__ int down(int n) { return n ? down(n - 2) * n + down(n - 4) : 1; }"
    )
    error = diagnosis(kernel("x[t] = down(t);", before=before).simulate, (1,), (2,), (zeros(),))
    assert (error.diagnosis, "256 calls deep" in str(error)) == ("endless loop", True)


def test_without_checks_a_shuffle_from_an_absent_thread_gives_a_nan():
    absent = kernel("if (t) return; x[0] = __shfl_down_sync(~0u, 1.0f, 1);", "float* x")
    absent.simulate((1,), (32,), (x := np.zeros(1, np.float32),), check=False)
    assert np.isnan(x[0])


def test_without_checks_early_data_is_not_there_yet():
    early = kernel(f"{SHARED} {COPY} x[t] = s[t];", before='#include "base/basics.cuh"')
    early.simulate((1,), (64,), (x := zeros(),), check=False)
    assert np.isnan(x.view(np.float32)).all()


@pytest.mark.parametrize(
    ("attribute", "grid", "text"),
    [("__launch_bounds__(32)", 1, "allow 32"), ("__cluster_dims__(2)", 3, "clusters of")],
)
def test_a_launch_that_the_driver_would_refuse(attribute, grid, text):
    bounded = ks.RawKernel(f'extern "C" __global__ void {attribute} f() {{}}', "f")
    assert text in str(diagnosis(bounded.simulate, (grid,), (64,), ()))


@pytest.mark.parametrize("arguments", [(), (zeros(), 1, 2), (zeros(), np.int64(1)), (zeros(), 1.5)])
def test_arguments_that_do_not_fit_the_parameters(arguments):
    with pytest.raises(TypeError, match="argument"):
        kernel("x[t] = n;", "int* x, int n").simulate((1,), (64,), arguments)
