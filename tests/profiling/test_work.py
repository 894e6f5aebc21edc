"""What a profile's dry run counts, and the copies of the arguments on which it runs."""

import dataclasses

import numpy as np
import pytest
import torch

import kernelsteps as ks
from kernelsteps.bench import work
from kernelsteps.bench.suites import problems
from kernelsteps.profiling import replay
from kernelsteps.runtime.dtypes import FLOAT16, INT8
from kernelsteps.runtime.raw import compiled
from tests.profiling.profiles import N, measured, small, topics

pytestmark = pytest.mark.usefixtures("in_simulator")


def test_the_figures_are_those_that_the_first_lesson_works_out():
    found = measured("gemm_coalesced")
    assert found.work.intensity == pytest.approx(64 / (5 * 32), rel=0.01)
    assert found.work.best_intensity == pytest.approx(4096 / 6)
    assert found.tflops == pytest.approx(found.race.rate(found.race.entries[0]))
    assert (found.occupancy.blocks, found.occupancy.share) == (2, 1)


def test_l1_serves_a_blocks_repeated_loads_and_l2_the_rest():
    def counted(index):
        body = f"float s = 0; for (int k = 0; k < 8; ++k) s += x[{index}]; if (s < 0) *x = s;"
        return small(body, threads=32, block=32).work.counters

    again, onwards, apart = map(counted, ("(i + k) % 32", "i + 32 * k", "32 * i + k"))
    assert [work.l2_bytes(one) for one in (again, onwards, apart)] == [128, 8 * 128, 32 * 32]
    assert [one.cache_lines for one in (again, onwards, apart)] == [8, 8, 8 * 32]


@pytest.mark.parametrize(
    ("rung", "shape"), [("gemm_shared_tiles", (64, 64, 1100)), ("gemm_cp_async", (128, 128, 4104))]
)
def test_extrapolated_counts_are_those_of_the_whole_loop(rung, shape):
    problem = problems.for_rungs("test", [rung], None, shape, counted=False)
    short = work.of_rung(problem, rung).report
    ((_, whole),) = work.dry_run(problem.launcher(rung, torch.Generator()))
    assert short.estimated and not whole.estimated
    assert dict(short.counters) == pytest.approx(dict(whole.counters), rel=0.01)


def test_another_kernel_in_the_file_changes_no_verdict():
    code = """#include <mma.h>
    using namespace nvcuda::wmma;
    template <class In, class Sum> __device__ void square(const In* x, Sum* y) {
      fragment<matrix_a, 16, 16, 16, In, row_major> a;
      fragment<matrix_b, 16, 16, 16, In, col_major> b;
      fragment<accumulator, 16, 16, 16, Sum> c;
      fill_fragment(c, 0), load_matrix_sync(a, x, 16), load_matrix_sync(b, x, 16);
      mma_sync(c, a, b, c), store_matrix_sync(y, c, 16, mem_row_major);
    }
    extern "C" __global__ void halves(const half* x, float* y) { square(x, y); }
    extern "C" __global__ void bytes(const signed char* x, int* y) {
      square(x, y);
      asm volatile("cp.async.wait_all;");
    }"""

    def kind(name, *types):
        args = [np.ones(256, one) for one in types]
        found = ks.profile(ks.RawKernel(code, name), (1,), (32,), args).work
        return found.arithmetic, found.asynchronous

    assert kind("halves", "f2", "f4") == (FLOAT16, False)
    assert kind("bytes", "i1", "i4") == (INT8, True)


def test_sectors_that_two_requests_share_come_from_memory_once():
    x, y = np.ones(N + 1, "f4"), np.ones(N, "f4")
    copy = small("y[i] = x[i + 1];", x, y, head="float* x, float* y")
    in_place = small("x[i + 1] *= 2;", x)
    assert copy.work.array_bytes == x.nbytes + y.nbytes
    assert in_place.work.array_bytes == 2 * x.nbytes
    assert topics(copy) == topics(in_place) == ["fewer bytes"]


@pytest.mark.parametrize(
    ("busy", "threads"), [("true", N), (f"i < {N - 256}", N - 256), ("i >= 256", N - 256)]
)
def test_idle_blocks_at_the_ends_do_not_stand_for_the_others(busy, threads):
    counters = small(f"if ({busy}) x[i] = 2;").work.counters
    assert counters.global_store_sectors == threads // 8


def test_blocks_that_wait_for_the_first_are_counted_beside_it():
    body = "if (i == 0) atomicExch(n, 1); __syncthreads(); while (!atomicAdd(n, 0)) {} x[i] = 2;"
    found = small(body, np.zeros(1, "i4"), np.ones(N, "f4"), head="int* n, float* x")
    assert found.work.counters.global_store_sectors == N // 8


def test_a_dry_run_leaves_a_strided_array_alone():
    x = np.arange(64, dtype="f4")
    small("x[2 * i] = 0;", x[::2, None], threads=32, block=32)
    assert x.tolist() == list(range(64))


def test_a_snapshot_keeps_strides_and_overlaps():
    code = """extern "C" __global__ void pick(const int* back, const int* even, int* out, int by) {
      out[threadIdx.x] = back[-2 * int(threadIdx.x)] * by + even[2 * threadIdx.x];
    }"""
    x, kernel = np.arange(8, dtype="i4"), ks.RawKernel(code, "pick")
    args = x.reshape(4, 2)[::-1], x[::2, None], np.zeros(4, "i4"), np.array([10], "i4")
    ((launch, _),) = work.dry_run(lambda: kernel((1,), (4,), args))
    snapshot = replay.Snapshot.of(launch, args)
    assert len(snapshot.buffers) == 2 and replay.array_bytes(launch, args) == 4 * (8 + 4)
    asserting = code.replace("out[threadIdx.x] =", "assert(60 - 18 * threadIdx.x ==")
    checking = compiled(ks.RawKernel(asserting.replace("x];", "x]);"), "pick"))
    dataclasses.replace(snapshot, launch=launch._replace(kernel=checking)).run()
    with pytest.raises(ks.KernelError, match="assertion"):
        values = (*snapshot.values[:3], 11)
        dataclasses.replace(snapshot, launch=launch._replace(kernel=checking), values=values).run()
