"""Time calls that a CUDA graph might not hold: a reference may wait for the GPU."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

from kernelsteps.measure.machine import measuring_card

MOST_ROUNDS, _SECONDS = 20, 1.0
_CYCLES_A_SECOND, _LONGEST_LEAD = 2e9, 0.005


def _host_seconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def race(calls: Sequence[Callable[[], object]]) -> list[float]:
    """The median seconds of each, taking turns, with nothing of theirs in L2.

    The GPU is kept waiting while the host queues a call, so Python's time counts only where the
    call itself waits for the GPU, or takes the host some milliseconds.
    """
    flush = torch.empty(2 * measuring_card().l2_bytes, dtype=torch.uint8, device="cuda")
    leads = list(map(_host_seconds, calls))
    samples: list[list[float]] = [[] for _ in calls]
    deadline = time.perf_counter() + _SECONDS
    while len(samples[0]) < MOST_ROUNDS and not (samples[0] and time.perf_counter() > deadline):
        for call, lead, own in zip(calls, leads, samples, strict=True):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            flush.zero_()
            torch.cuda._sleep(int(min(2 * lead + 2e-4, _LONGEST_LEAD) * _CYCLES_A_SECOND))
            start.record()
            call()
            end.record()
            end.synchronize()
            own.append(start.elapsed_time(end) / 1e3)
    return list(map(statistics.median, samples))
