"""Time rivals in the same run, in the same way."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from kernelsteps.measure.machine import measuring_card
from kernelsteps.measure.results import Timing
from kernelsteps.measure.room import needs_room
from kernelsteps.ops.small.elementwise import mul
from kernelsteps.runtime.arrays import describe
from kernelsteps.runtime.call import calling
from kernelsteps.runtime.spec import KernelSpec

REPLAY_SECONDS = 0.004  # a graph is at least this long, so that starting it does not count
MOST_LAUNCHES = 1024
WARM_ROUNDS, ROUNDS = 4, 16
_READ = KernelSpec("common/kernels/read_bytes.cu", per_block="kBytes", dependent=True)
SLOW_SECONDS, SLOW_ROUNDS = 0.1, 4  # a longer graph runs in fewer of the rounds
DIRECT_CALLS, HEAD_START_CYCLES = 4, 8_000_000  # of a turn without a graph; some 4 ms

Rival = Callable[[int], object]


def buffer_sets(bytes_read: int, l2_bytes: int) -> int:
    """How many sets of inputs it takes for each to have left the L2 cache before its next turn."""
    return min(math.ceil(2 * l2_bytes / max(bytes_read, 1)), MOST_LAUNCHES)


def _timed(work: Callable[[], object]) -> Callable[[], float]:
    """Queue the work between two events. The function returned waits, and gives the seconds."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()

    def seconds() -> float:
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    return seconds


@functools.cache
def _stream(device: int) -> torch.cuda.Stream:
    """One for all races, because cuBLAS keeps a workspace of up to 32 MiB for each stream."""
    return torch.cuda.Stream(device)


def _capture(rival: Rival, sets: int, passes: int, pool: Any) -> torch.cuda.CUDAGraph:
    torch.cuda.empty_cache()  # a capture cannot reclaim the memory that torch keeps for reuse
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool=pool)
    try:
        for index in range(sets * passes):
            rival(index % sets)
    finally:
        graph.capture_end()
    return graph


@needs_room
def race(rivals: Mapping[str, Rival], sets: int = 1) -> dict[str, Timing]:
    """Seconds for one call of each rival. `rival(i)` queues its work on buffer set i.

    Each rival becomes a CUDA graph, which leaves Python's time out. The graphs take turns, forwards
    and then backwards, so that all meet the same clocks and the same heat.
    """
    graphs, calls, slow = {}, {}, set()
    torch.cuda.synchronize()
    pool = torch.cuda.graph_pool_handle()  # the graphs run one at a time, so they can share memory
    with torch.cuda.stream(_stream(torch.cuda.current_device())):
        for name, rival in rivals.items():
            rival(0)  # compile, load and allocate before anything is captured
            graph = _capture(rival, sets, 1, pool)
            graph.replay()
            seconds = _timed(graph.replay)()
            passes = max(1, min(math.ceil(REPLAY_SECONDS / seconds), MOST_LAUNCHES // sets))
            graphs[name] = graph if passes == 1 else _capture(rival, sets, passes, pool)
            calls[name] = sets * passes
            if seconds > SLOW_SECONDS:
                slow.add(name)

        samples: dict[str, list[Callable[[], float]]] = {name: [] for name in rivals}
        for turn in range(-WARM_ROUNDS, ROUNDS):
            for name in reversed(graphs) if turn % 2 else graphs:
                if name not in slow or 0 <= turn < SLOW_ROUNDS:
                    sample = _timed(graphs[name].replay)
                    if turn >= 0:
                        samples[name].append(sample)
    torch.cuda.synchronize()

    return {name: _timing(pending, calls[name]) for name, pending in samples.items()}


def _timing(samples: list[Callable[[], float]], calls: int) -> Timing:
    low, median, high = np.percentile([sample() / calls for sample in samples], (25, 50, 75))
    return Timing(median=median, low=low, high=high)


def race_directly(rivals: Mapping[str, Callable[[], object]]) -> dict[str, Timing]:
    """The same for rivals that no graph can hold. Their data must be larger than the L2 cache.

    A turn starts with a kernel that only waits, so the calls are all queued before the first runs.
    """
    samples: dict[str, list[Callable[[], float]]] = {name: [] for name in rivals}
    for turn in range(-WARM_ROUNDS, ROUNDS):
        for name in reversed(samples) if turn % 2 else samples:
            torch.cuda._sleep(HEAD_START_CYCLES)
            sample = _timed(lambda: [rivals[name]() for _ in range(DIRECT_CALLS)])  # noqa: B023
            if turn >= 0:
                samples[name].append(sample)
    return {name: _timing(pending, DIRECT_CALLS) for name, pending in samples.items()}


def read(data: torch.Tensor, times: int = 1) -> None:
    """Launch a kernel that only reads these bytes."""
    with calling("read", [array := describe("read", "data", data)]) as call:
        kernel = call.kernel(_READ)
        grid = kernel.blocks(data.nbytes), times
        kernel.launch(grid, call.view(array), data.nbytes // 16, None)


@needs_room
def bandwidths() -> dict[str, float]:
    """Bytes read and written a second by "multiply" and by a "copy", far beyond the L2 cache.

    "L2" is for reading an array of a quarter of that cache's size, again and again.
    """
    a, b = torch.randn(2, 2**26, device="cuda")
    # Flipping the sign makes it a kernel. In a graph, a plain copy goes to a slower copy engine.
    rivals: dict[str, Rival] = {
        "multiply": lambda _: mul(a, b),
        "copy": lambda _: torch.neg(a, out=b),
    }
    small, times = a[: measuring_card().l2_bytes // 4 // a.itemsize], 64
    timings = race(rivals | {"L2": lambda _: read(small, times)})
    moved = {"multiply": 3 * a.nbytes, "copy": 2 * a.nbytes, "L2": times * small.nbytes}
    return {name: size / timings[name].median for name, size in moved.items()}
