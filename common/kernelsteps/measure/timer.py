"""Time calls beside each other. Each way of timing makes turns, and `_take_turns` runs them."""

import functools
import math
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from kernelsteps.measure.results import Timing
from kernelsteps.measure.room import needs_room
from kernelsteps.measure.trials import seeded
from kernelsteps.runtime import backends
from kernelsteps.runtime.arrays import describe
from kernelsteps.runtime.call import calling
from kernelsteps.runtime.spec import KernelSpec

REPLAY_SECONDS = 0.002  # a graph is at least this long, so that starting it does not count
MOST_LAUNCHES = 1024
WARM_ROUNDS, ROUNDS = 2, 8
# A card at its power limit lowers its clock by up to a quarter, for whichever kernel comes next. So
# before each graph it rests for this many times as long as that takes, up to so many seconds.
REST, LONGEST_REST = 2, 0.05
SLOW_SECONDS, SLOW_ROUNDS = 0.02, 4  # a longer graph runs in fewer of the rounds
DIRECT_CALLS, HEAD_START = 4, 0.004  # of a turn without a graph
HOST_CALLS, HOST_ROUNDS = 200, 50  # so few calls fit the driver's queue, and none waits for the GPU
SINGLE_ROUNDS, SINGLE_SECONDS = 20, 1.0  # the most of each, for single calls
_CYCLES_A_SECOND, _LONGEST_LEAD = 2e9, 0.005
_READ = KernelSpec("common/kernels/read_bytes.cu", per_block="kBytes", dependent=True)

Run = Callable[[int], object]  # queues its work on the buffer set with this index
_Sample = Callable[[], float]  # waits for the work of a turn, and gives its seconds


class _Turn(NamedTuple):
    start: Callable[[], _Sample]
    calls: int  # that one turn makes
    rounds: range = range(-WARM_ROUNDS, ROUNDS)  # in which it runs. Negative ones only warm up


def _take_turns(turns: Mapping[str, _Turn], most_seconds: float = math.inf) -> dict[str, Timing]:
    """The one timing loop. It goes forwards and backwards, so that no place is the best."""
    samples: dict[str, list[_Sample]] = {name: [] for name in turns}
    deadline = time.perf_counter() + most_seconds
    for number in sorted({number for turn in turns.values() for number in turn.rounds}):
        for name in list(turns)[:: -1 if number % 2 else 1]:
            if number in turns[name].rounds:
                sample = turns[name].start()
                if number >= 0:
                    samples[name].append(sample)
        if time.perf_counter() > deadline:
            break
    torch.cuda.synchronize()

    def quartiles(name: str) -> Timing:
        seconds = [sample() / turns[name].calls for sample in samples[name]]
        # Two events with no work between them may read as no time, which a Timing refuses.
        low, median, high = np.percentile(seconds, (25, 50, 75)).clip(min=1e-12)
        return Timing(median=median, low=low, high=high)

    return {name: quartiles(name) for name in turns}


def buffer_sets(bytes_read: int) -> int:
    """How many sets of inputs it takes for each to have left the L2 cache before its next turn."""
    if backends.backend() == "sim":
        return 1
    return min(math.ceil(2 * backends.card().l2_bytes / max(bytes_read, 1)), MOST_LAUNCHES)


def _timed(work: Callable[[], object], rest: float = 0) -> _Sample:
    """Queue the work between two events. First one thread waits for about `rest` seconds."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(int(rest * _CYCLES_A_SECOND))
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


def _capture(run: Run, sets: int, passes: int, pool: Any) -> torch.cuda.CUDAGraph:
    torch.cuda.empty_cache()  # a capture cannot reclaim the memory that torch keeps for reuse
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool=pool)
    try:
        for index in range(sets * passes):
            run(index % sets)
    finally:
        graph.capture_end()
    return graph


@needs_room
def in_graphs(runs: Mapping[str, Run], sets: int = 1) -> dict[str, Timing]:
    """The GPU's seconds for one call of each. A CUDA graph for each leaves Python's time out."""
    turns = {}
    torch.cuda.synchronize()
    pool = torch.cuda.graph_pool_handle()  # the graphs run one at a time, so they can share memory
    with torch.cuda.stream(_stream(torch.cuda.current_device())):
        for name, run in runs.items():
            run(0)  # compile, load and allocate before anything is captured
            graph = _capture(run, sets, 1, pool)
            graph.replay()
            seconds = _timed(graph.replay)()
            passes = max(1, min(math.ceil(REPLAY_SECONDS / seconds), MOST_LAUNCHES // sets))
            timed = graph if passes == 1 else _capture(run, sets, passes, pool)
            rest = min(REST * passes * seconds, LONGEST_REST)
            turns[name] = _Turn(functools.partial(_timed, timed.replay, rest), sets * passes)
            if seconds > SLOW_SECONDS:
                turns[name] = turns[name]._replace(rounds=range(SLOW_ROUNDS))
        return _take_turns(turns)


def directly(runs: Mapping[str, Run], sets: int = 1) -> dict[str, Timing]:
    """The same for calls that no graph can hold. They use set 0, which must be larger than L2.

    A turn starts with a kernel that only waits, so the calls are all queued before the first runs.
    """

    def start(run: Run) -> _Sample:
        return _timed(lambda: [run(0) for _ in range(DIRECT_CALLS)], HEAD_START)

    return _take_turns(
        {name: _Turn(functools.partial(start, run), DIRECT_CALLS) for name, run in runs.items()}
    )


def _host_seconds(run: Run, calls: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        run(0)
    return time.perf_counter() - start


def on_host(runs: Mapping[str, Run], sets: int = 1) -> dict[str, Timing]:
    """The seconds that the host takes to queue one call of each, on set 0."""

    def turn(run: Run) -> _Turn:
        def start() -> _Sample:
            seconds = _host_seconds(run, HOST_CALLS)
            return lambda: seconds

        return _Turn(start, HOST_CALLS, range(HOST_ROUNDS))

    return _take_turns({name: turn(run) for name, run in runs.items()})


def singly(runs: Mapping[str, Run]) -> dict[str, Timing]:
    """The seconds of single calls that may wait for the GPU, with nothing of theirs in L2.

    The GPU is kept waiting while the host queues a call, so Python's time counts only where the
    call itself waits for the GPU, or takes the host some milliseconds.
    """
    flush = torch.empty(2 * backends.card().l2_bytes, dtype=torch.uint8, device=seeded().device)

    def turn(run: Run) -> _Turn:
        lead = min(2 * _host_seconds(run, 1) + 2e-4, _LONGEST_LEAD)

        def start() -> _Sample:
            flush.zero_()
            seconds = _timed(lambda: run(0), lead)()
            return lambda: seconds

        return _Turn(start, 1, range(SINGLE_ROUNDS))

    return _take_turns({name: turn(run) for name, run in runs.items()}, SINGLE_SECONDS)


def read(data: torch.Tensor, times: int = 1) -> None:
    """Launch a kernel that only reads these bytes."""
    with calling("read", [array := describe("read", "data", data)]) as call:
        kernel = call.kernel(_READ)
        grid = kernel.blocks(data.nbytes), times
        kernel.launch(grid, call.view(array), data.nbytes // 16, None)
