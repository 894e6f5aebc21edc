from collections import Counter

import pytest
import torch

from kernelsteps.measure import timer


def test_inputs_are_rotated_past_the_cache():
    assert timer.buffer_sets(9 << 20, 50 << 20) == 12
    assert timer.buffer_sets(200 << 20, 50 << 20) == 1


@pytest.mark.gpu
def test_every_rival_runs_equally_on_every_buffer_set():
    counts, captured = torch.zeros(2, 3, device="cuda"), Counter()

    def rival(row):
        return lambda index: (captured.update([row]), counts[row, index].add_(1))

    timings = timer.race({"a": rival(0), "b": rival(1)}, sets=3)
    counts[:, 0] -= 1  # the call that warms it up
    assert (counts == counts[:, :1]).all()
    assert counts[0].sum() > timer.ROUNDS * captured[0] / 2  # replays, and not calls from Python
    assert all(0 < t.low <= t.median <= t.high for t in timings.values())
