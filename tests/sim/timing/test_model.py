"""Small kernels whose time follows from a card's figures by plain arithmetic."""

import dataclasses
import re

import numpy as np
import pytest
from pytest import approx

import kernelsteps as ks
from kernelsteps.bench import estimating, probed_cards
from kernelsteps.runtime import disassembler, raw
from kernelsteps.runtime.errors import NoEstimateError
from kernelsteps.sim.timing import excerpt, machine_code, reuse, sampling
from kernelsteps.sim.timing.sm import Unit, Wait

H100 = probed_cards.find("test", "H100")
SPEEDS, SMS = H100.speeds, H100.card.multiprocessors
INDEX = "const int i = blockIdx.x * blockDim.x + threadIdx.x;"


def kernel(body, head="float* x, int n"):
    return ks.RawKernel(f'extern "C" __global__ void k({head}) {{\n{INDEX}\n{body}\n}}', "k")


def estimate(kernel, blocks, threads, *args, card=H100, warm=False):
    (found,) = estimating.of_call(lambda: kernel((blocks,), (threads,), args), card, warm)
    return found


def cycles(found):
    return found.seconds * (1 - found.overhead) * found.clock


def floats(count):
    return np.ones(count, np.float32)


def mostly(found):
    waits = found.waits()
    return max(waits, key=lambda wait: sum(waits[wait].values()))


CHAIN = "float v = x[i]; for (int k = 0; k < n; ++k) v = v * v + 1; x[i] = v;"
DOUBLE = kernel("float4 v = x[i]; v.x *= 2; v.y *= 2; v.z *= 2; v.w *= 2; x[i] = v;", "float4* x")


def test_one_warp_waits_for_each_result_and_many_fill_the_scheduler():
    chain, steps = kernel(CHAIN), 20_000
    assert 4 * steps < cycles(estimate(chain, 1, 32, floats(32), steps)) < 5 * steps
    full = estimate(chain, 2 * SMS, 1024, floats(2048 * SMS), steps)
    assert 16 * steps < cycles(full) < 20 * steps
    assert next(iter(full.units)) == Unit.ISSUE


def test_a_last_wave_of_one_block_takes_as_long_as_a_whole_one():
    chain, x = kernel(CHAIN), floats(1024 * (2 * SMS + 1))
    two, three = (cycles(estimate(chain, n, 1024, x, 4000)) for n in (2 * SMS, 2 * SMS + 1))
    assert three / two == approx(1.5, rel=0.05)


def test_a_stream_moves_at_the_rate_of_the_cards_dram():
    x = floats(1 << 23)
    found = estimate(DOUBLE, x.size // 1024, 256, x)
    assert cycles(found) == approx(2 * x.nbytes / SPEEDS.dram_copy_bytes, rel=0.08)
    assert mostly(found) == Wait.GLOBAL and (x == 1).all()

    names = "dram_read_bytes", "dram_write_bytes", "dram_copy_bytes"
    slow = dataclasses.replace(SPEEDS, **{name: getattr(SPEEDS, name) / 2 for name in names})
    other = estimate(DOUBLE, x.size // 1024, 256, x, card=H100.model_copy(update={"speeds": slow}))
    assert cycles(other) / cycles(found) == approx(2, rel=0.08)


@pytest.mark.parametrize(
    ("stride", "lines", "warm", "latency"),
    [
        (32, 16, False, SPEEDS.l1_latency),
        (32, 4096, True, SPEEDS.l2_latency),
        (32, 4096, False, SPEEDS.dram_latency),
    ],
)
def test_a_chase_takes_the_latency_of_where_it_finds_its_data(stride, lines, warm, latency):
    chase = kernel(
        "int at = 0; for (int k = 0; k < n; ++k) at = x[at]; x[1] = at;", "int* x, int n"
    )
    links = ((np.arange(stride * lines) + stride) % (stride * lines)).astype(np.int32)
    found = estimate(chase, 1, 1, links, 2000, warm=warm)
    assert cycles(found) / 2000 == approx(latency + 10, rel=0.12)
    assert "depend on the data" in found.doubts[0]


def test_bank_conflicts_are_charged_to_their_line():
    def reading(stride):
        body = f"""__shared__ volatile float s[1024]; s[threadIdx.x] = 1; __syncthreads();
          float v = 0;
          for (int k = 0; k < n; ++k) v += s[threadIdx.x % 32 * {stride}];
          x[i] = v;"""
        return estimate(kernel(body), SMS, 1024, floats(1024 * SMS), 500)

    plain, clashing = reading(1), reading(8)
    assert (
        cycles(clashing) == approx(8 * 32 * 500, rel=0.05) and cycles(plain) < cycles(clashing) / 6
    )
    lines = clashing.busy[Unit.L1]
    assert max(lines, key=lines.get) == 5


def test_a_barrier_makes_all_wait_for_the_slowest():
    body = """float v = x[i];
      for (int turn = 0; turn < 4; ++turn) {
        if (threadIdx.x / 32 == turn) for (int k = 0; k < n; ++k) v = v * v + 1;
        BARRIER
      }
      x[i] = v;"""
    free, held = (
        estimate(kernel(body.replace("BARRIER", one)), 1, 128, floats(128), 5000)
        for one in ("", "__syncthreads();")
    )
    assert cycles(held) / cycles(free) == approx(4, rel=0.1)
    assert mostly(held) == Wait.BARRIER


def test_both_sides_of_a_divergent_branch_take_their_time():
    body = """float v = x[i];
      if (i / n % 2) for (int k = 0; k < blockDim.x; ++k) v = v * v + 1;
      else for (int k = 0; k < blockDim.x; ++k) v = v * v * v;
      x[i] = v;"""
    branching, x = kernel(body), floats(2048 * SMS)
    lanes, warps = (cycles(estimate(branching, 2 * SMS, 1024, x, n)) for n in (1, 128))
    assert lanes / warps == approx(2, rel=0.15)


def test_atomics_on_one_address_take_turns_over_the_whole_card():
    found = estimate(kernel("atomicAdd(x, 1.0f);", "float* x"), 1024, 256, floats(1))
    assert cycles(found) == approx(1024 * 256 * SPEEDS.atomic_lane_cycles, rel=0.02)
    assert "atomics" in found.doubts[0]
    spread = estimate(kernel("atomicAdd(x + i, 1.0f);", "float* x"), 1024, 256, floats(1 << 18))
    assert cycles(spread) < cycles(found) / 100 and not spread.doubts


@pytest.mark.parametrize("long", ["blockIdx.x == 0", "blockIdx.x == 777", "blockIdx.x % 128 == 5"])
def test_a_rare_long_block_sets_the_time(long):
    uneven = kernel(CHAIN.replace("k < n", f"k < ({long} ? n : 10)"))
    found = estimate(uneven, 4096, 128, floats(1 << 19), 10_000)
    assert 4 * 10_000 < cycles(found) < 5.5 * 10_000


def test_a_grid_too_large_to_survey_is_in_doubt_if_its_blocks_differ():
    uneven = kernel(CHAIN.replace("k < n", "k < blockIdx.x % n * 100"))
    assert "differ in their work" in estimate(uneven, 20_000, 128, floats(1 << 22), 50).doubts[0]


@pytest.mark.parametrize("sizes", [(64, 72, 1), (64, 89, 1), (1, 64, 144), (64, 8, 9)])
def test_the_sample_is_spread_along_every_axis(sizes):
    """With one golden stride, 72 or 89 rows would each be met at the same few places."""
    places = np.unravel_index(sampling._spread(sizes, 24), sizes, order="F")
    for along, size in zip(places, sizes, strict=True):
        assert np.diff(np.unique(along), prepend=0).max() <= max(size / 8, 1)


@pytest.mark.parametrize(("block", "doubts"), [("n + 1", 1), ("0", 0)])
def test_a_block_that_is_singled_out_and_not_found_is_a_doubt(block, doubts):
    uneven = kernel(CHAIN.replace("k < n", f"k < (blockIdx.x == {block} ? 1001 : 1000)"))
    found = estimate(uneven, 8192, 256, floats(1 << 21), 5000)
    assert sum("singles out" in one for one in found.doubts) == len(found.doubts) == doubts


@pytest.mark.parametrize("place", ["blockIdx.x", "blockIdx.x / 8"])
def test_atomics_of_blocks_with_addresses_of_their_own_do_not_all_take_turns(place):
    own = kernel(f"if (threadIdx.x % 32 == 0) atomicAdd(x + {place}, 1.0f);", "float* x")
    found = estimate(own, 4096, 256, floats(4096))
    assert cycles(found) < 4096 * 8 * SPEEDS.atomic_cycles / 10 and not found.doubts


def test_the_lanes_of_an_exchange_take_turns_too():
    found = estimate(kernel("atomicExch(x, i);", "int* x"), 256, 256, np.zeros(1, np.int32))
    assert cycles(found) == approx(256 * 256 * SPEEDS.atomic_lane_cycles, rel=0.02)


def test_blocks_that_share_each_sector_with_a_neighbour_still_read_the_whole_array():
    columns = kernel("if (x[threadIdx.x * n + blockIdx.x] == 2) *x = 0;")
    x = floats(1024 * 4096)
    found = estimate(columns, 4096, 1024, x, 4096)
    dram = found.units[Unit.DRAM] * found.seconds * found.clock
    assert dram >= 0.95 * x.nbytes / SPEEDS.dram_read_bytes


@pytest.mark.parametrize(("stride", "sign", "doubts"), [(1, "=", 0), (8, "=", 1), (8, "+=", 0)])
def test_stores_to_parts_of_unread_sectors_are_a_doubt(stride, sign, doubts):
    fill = kernel(f"for (int k = 0; k < 8; ++k) x[(k * gridDim.x * blockDim.x + i) * n] {sign} 1;")
    found = estimate(fill, 1024, 256, floats(stride << 21), stride)
    assert sum("part of each sector" in one for one in found.doubts) == doubts


def test_a_loop_with_spills_is_replayed_once_a_turn():
    code = f"""__global__ void k(float* x, int n) {{ {INDEX} float a[48];
        _Pragma("unroll") for (int j = 0; j < 48; ++j) a[j] = x[i + j];
        _Pragma("unroll 1") for (int k = 0; k < n; ++k) {{
          _Pragma("unroll") for (int j = 0; j < 48; ++j) a[j] = a[j] * a[(j + 17) % 48] + 1;
        }}
        _Pragma("unroll") for (int j = 0; j < 48; ++j) x[i] += a[j]; }}"""
    spilling = ks.RawKernel(code, "k", ["--maxrregcount=24"])
    found = estimate(spilling, SMS, 512, floats(1 << 17), 100)
    built = found.launch.kernel
    blocks = machine_code.parse(disassembler.with_encodings(built), built.name)
    [loop] = [one for one in blocks if one in one.successors and len(one.instructions) > 1]
    assert sum(one.name == "STL" for one in loop.instructions) > 10
    issued = found.units[Unit.ISSUE] * found.seconds * found.clock
    assert issued == approx(100 * len(loop.instructions) * 512 / 32 / 4, rel=0.1)
    assert "local memory" in found.doubts[0]


def test_stores_that_steer_the_kernel_are_undone_once_for_the_whole_census(monkeypatch):
    saves, leaving = [], sampling._leaving_memory
    monkeypatch.setattr(sampling, "_leaving_memory", lambda *a: saves.append(a) or leaving(*a))
    body = """const int turns = x[i]; x[i] = 1000 * turns; int v = i;
      for (int k = 0; k < turns; ++k) v = v * v + 1;
      y[i] = v;"""
    x = np.full(1 << 18, 5, np.int32)
    found = estimate(kernel(body, "int* x, int* y"), 1024, 256, x, x.copy())
    assert len(saves) == 2 and cycles(found) < 5000 and (x == 5).all()


def test_constant_memory_serves_one_address_at_a_time():
    code = f"""__constant__ float table[1024];
      __global__ void k(float* x, int mask) {{ {INDEX} float v = 0;
        for (int k = 0; k < 32; ++k) v += table[32 * k + (i & mask)];
        x[i] = v; }}"""
    reading, x = ks.RawKernel(code, "k"), floats(1 << 18)
    same, apart = (estimate(reading, 1024, 256, x, mask) for mask in (0, 31))
    assert next(iter(apart.units)) == Unit.CONSTANT and cycles(apart) > 10 * cycles(same)


def test_blocks_that_share_out_their_work_all_run():
    body = """__shared__ int tile;
      while (true) {
        if (threadIdx.x == 0) tile = atomicAdd(next, 1);
        __syncthreads();
        const int mine = tile;
        __syncthreads();
        if (mine >= n) return;
        x[mine * 128 + threadIdx.x] *= 2;
      }"""
    arguments = floats(128 * 20 * SMS), np.zeros(1, np.int32), 20 * SMS
    found = estimate(kernel(body, "float* x, int* next, int n"), SMS, 128, *arguments)
    assert 20 * SPEEDS.dram_latency < cycles(found) < 20 * 3 * SPEEDS.dram_latency
    assert "depend on each other" in found.doubts[0]


def test_it_does_not_know_how_long_a_wait_for_a_later_block_takes():
    body = "if (blockIdx.x == gridDim.x - 1) *x = 1; while (*(volatile int*)x == 0);"
    with pytest.raises(NoEstimateError, match="cannot be estimated"):
        estimate(kernel(body, "int* x"), 10_000, 32, np.zeros(1, np.int32))


@pytest.mark.parametrize(
    ("body", "doubt"), [('printf("%d", i);', "printf"), ("__nanosleep(100000);", "sleeps")]
)
def test_what_it_cannot_time_is_named(body, doubt, capsys):
    assert doubt in estimate(kernel(body, ""), 1, 32).doubts[0]
    assert not capsys.readouterr().out


def test_a_call_costs_what_the_same_code_does_in_line():
    function = "float f(float v) { for (int k = 0; k < 100; ++k) v = v * v + 1; return v; }"
    main = f"__global__ void k(float* x) {{ {INDEX} x[i] = f(f(f(x[i]))); }}"
    called, inlined = (
        estimate(
            ks.RawKernel(f"__device__ {how} {function}\n{main}", "k"), 4096, 256, floats(1 << 20)
        )
        for how in ("__noinline__", "__forceinline__")
    )
    assert called.seconds == approx(inlined.seconds, rel=0.15)


def test_ptx_without_line_numbers_takes_as_long_as_its_source():
    source = kernel(CHAIN)
    with ks.use_backend("sim"):
        ptx = re.sub(r"\t\.(loc|file)\s.*", "", raw.compiled(source).ptx)
    times = [
        estimate(one, SMS, 256, floats(256 * SMS), 5000).seconds
        for one in (source, ks.RawKernel(ptx, "k"))
    ]
    assert times[1] == approx(times[0], rel=0.1)


def test_an_excerpt_stands_for_all_the_work_and_keeps_both_ends():
    places = np.array([0, *[1, 2, 3] * 5000, 4])
    costs = np.array([7.0, 1, 10, 2, 30])[places]
    weights = excerpt.weights(costs, places, 2000)
    kept = places[weights > 0]
    assert (weights * costs).sum() == approx(costs.sum())
    assert costs[weights > 0].sum() < 2200 and weights[0] == weights[-1] == 1
    assert kept.tolist() == [0, *[1, 2, 3] * (len(kept) // 3), 4]


def test_code_that_warps_pass_one_after_another_does_not_stand_for_the_main_loop():
    places = np.array([*[0] * 3, *[1, 2] * 500] * 8)  # three producers start each of eight tiles
    costs = np.array([1.0, 10, 10])[places]
    weights = excerpt.weights(costs, places, 10000)
    assert (weights * costs).sum() == approx(costs.sum())
    assert (weights * costs)[places == 0].sum() < 100


@pytest.mark.parametrize(("room", "missed"), [(100, 100), (90, 1000)])
def test_a_cache_keeps_a_cycle_only_if_all_of_it_fits(room, missed):
    keys = np.tile(np.arange(100), 10)
    assert reuse.misses(keys, keys, room)[0].sum() == missed


def test_wgmmas_behind_a_branch_are_not_left_out():
    """The assembler gives them the lines of their neighbours, so the route needs other marks."""
    code = """#include "base/swizzle.cuh"
    #include "ptx/wgmma.cuh"
    extern "C" __global__ void k(float* x, int n, int wanted) {
      __shared__ SwizzledTile<256> tile;
      const uint64_t a = wgmma_descriptor(shared_address(&tile), 0);
      float acc[32][4] = {}, sum = 0;
      #pragma unroll 1
      for (int step = 0; step < n; ++step) {
        if (step < wanted) {
          wgmma_begin();
          for (int s = 0; s < 4; ++s) wgmma<__half, true, true>(acc, a + 2 * s, a + 2 * s, s > 0);
          wgmma_commit();
        }
        wgmma_finish(acc);
        sum += acc[0][0];
      }
      x[threadIdx.x] = sum;
    }"""
    steps = 200
    least = steps * 2 * 64 * 256 * 64 / SPEEDS.wgmma_flops
    assert cycles(estimate(ks.RawKernel(code, "k"), 1, 128, floats(128), steps, steps)) > least
