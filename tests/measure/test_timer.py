from collections import Counter
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from kernelsteps.definitions import verifying
from kernelsteps.measure import timer


def test_inputs_are_rotated_past_the_cache(monkeypatch):
    card = SimpleNamespace(l2_bytes=50 << 20)
    monkeypatch.setattr(
        timer, "backends", SimpleNamespace(backend=lambda: "gpu", card=lambda: card)
    )
    assert timer.buffer_sets(9 << 20) == 12
    assert timer.buffer_sets(200 << 20) == 1


@pytest.fixture
def clock(monkeypatch):
    """A made-up card and host. `clock.run(name, seconds)` gives a call that takes that long."""
    clock = SimpleNamespace(now=0.0, log=[], rests=[], capturing=None)

    def work(name, seconds, index):
        if clock.capturing is not None:
            clock.capturing.append((name, seconds, index))
        else:
            clock.now += seconds
            clock.log.append((name, index))

    class Event:
        def __init__(self, enable_timing):
            self.synchronize = lambda: None

        def record(self):
            self.time = clock.now

        def elapsed_time(self, end):
            return (end.time - self.time) * 1e3

    class Graph:
        def capture_begin(self, pool):
            self.calls = clock.capturing = []

        def capture_end(self):
            clock.capturing = None

        def replay(self):
            for call in self.calls:
                work(*call)

    idle = ("synchronize", "empty_cache", "graph_pool_handle", "current_device")
    cuda = dict.fromkeys(idle, lambda *_: None) | {"Event": Event, "CUDAGraph": Graph}
    fake = SimpleNamespace(**cuda, stream=nullcontext, _sleep=clock.rests.append)
    monkeypatch.setattr(timer, "torch", SimpleNamespace(**vars(torch) | {"cuda": fake}))
    monkeypatch.setattr(timer, "_stream", lambda device: None)
    monkeypatch.setattr(timer, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    clock.run = lambda name, seconds: lambda index: work(name, seconds, index)
    return clock


@pytest.mark.parametrize(
    ("way", "rounds", "calls"),
    [
        (timer.directly, timer.WARM_ROUNDS + timer.ROUNDS, timer.DIRECT_CALLS),
        (timer.on_host, timer.HOST_ROUNDS, timer.HOST_CALLS),
        (timer.in_graphs, timer.WARM_ROUNDS + timer.ROUNDS, 1),
        (timer.singly, timer.SINGLE_ROUNDS, 1),
    ],
)
def test_every_way_takes_turns_forwards_and_backwards(clock, way, rounds, calls):
    timings = way({"a": clock.run("a", 0.0025), "b": clock.run("b", 0.003)})
    assert [timings[name].median for name in "ab"] == pytest.approx([0.0025, 0.003])
    turns = "".join(name for name, _ in clock.log[-2 * rounds * calls :: calls])
    assert turns == "abba" * (rounds // 2)


def test_a_graph_covers_every_set_and_a_slow_one_runs_less_often(clock):
    timings = timer.in_graphs({"fast": clock.run("fast", 1e-4), "slow": clock.run("slow", 1)}, 3)
    assert timings["fast"].low == pytest.approx(1e-4) and timings["slow"].high == pytest.approx(1)
    ran = Counter(clock.log)
    assert ran["slow", 1] == ran["slow", 2] == 2 + timer.SLOW_ROUNDS
    assert ran["fast", 1] == ran["fast", 2] == 2 + 7 * (timer.WARM_ROUNDS + timer.ROUNDS)


@pytest.mark.parametrize(("seconds", "rest"), [(0.0011, 0.0044), (0.01, 0.02), (1, 0.05)])
def test_the_card_rests_before_each_graph_that_counts(clock, seconds, rest):
    timer.in_graphs({"a": clock.run("a", seconds)})
    assert clock.rests[-timer.SLOW_ROUNDS :] == pytest.approx([rest * 2e9] * timer.SLOW_ROUNDS)


def test_single_calls_stop_at_their_time_limit_and_may_take_no_time(clock):
    timings = timer.singly({"long": clock.run("long", 2), "idle": clock.run("idle", 0)})
    assert Counter(clock.log)["long", 0] == 2 and timings["idle"].median < 1e-9


def test_verify_times_a_kernel_and_its_reference(clock):
    passed = verifying.Outcome("name", {}, "kernel", "passed")
    kernel, reference = (partial(clock.run("call", seconds), 0) for seconds in (0.001, 0.002))
    both, alone = (verifying._timed(passed, kernel, again) for again in (reference, None))
    assert (both.seconds, both.reference_seconds) == pytest.approx((0.001, 0.002))
    assert (alone.seconds, alone.reference_seconds) == (pytest.approx(0.001), None)


@pytest.mark.gpu
def test_every_call_runs_equally_on_every_buffer_set():
    counts, captured = torch.zeros(2, 3, device="cuda"), Counter()

    def run(row):
        return lambda index: (captured.update([row]), counts[row, index].add_(1))

    timings = timer.in_graphs({"a": run(0), "b": run(1)}, sets=3)
    counts[:, 0] -= 1  # the call that warms it up
    assert (counts == counts[:, :1]).all()
    assert counts[0].sum() > timer.ROUNDS * captured[0] / 2  # replays, and not calls from Python
    assert all(0 < t.low <= t.median <= t.high for t in timings.values())
