"""The optimizers' races check before they time, and go on without a missing rival."""

import sys

import pytest
import torch

from kernelsteps.bench.suites import optimizers
from kernelsteps.ops.optimizer_launch import Numbers

SHAPE = (64, 65)


def statuses(bits, dtype):
    entries, steps = optimizers.entrants(bits, dtype, SHAPE)
    assert list(steps) == [entry.kernel for entry in entries if entry.status == "ok"]
    return [entry.status for entry in entries]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_without_bitsandbytes(dtype, monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    assert statuses(8, dtype) == ["ok", "unavailable"]
    assert statuses(32, dtype) == ["ok", "unavailable", "ok"]


def test_an_adam_that_forgets_is_not_timed(monkeypatch):
    pytest.importorskip("bitsandbytes")
    packed = Numbers.packed
    monkeypatch.setattr(Numbers, "packed", lambda one: packed(one._replace(keep=(0.8, 0.999))))
    assert statuses(8, torch.float32) == ["wrong", "ok"]


@pytest.mark.gpu
def test_a_race_has_times():
    race = optimizers.race("adam32", 32, torch.float32, SHAPE)
    assert race.peer.kernel == optimizers.FUSED
    assert race.ratio(race.entries[0]) > 0
