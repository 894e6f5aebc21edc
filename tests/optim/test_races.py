"""The optimizers' races check before they time, and go on without a missing baseline."""

import sys

import pytest
import torch

import kernelsteps as ks
from kernelsteps.bench.suites import optimizers
from kernelsteps.measure import runner
from kernelsteps.measure.trials import seeded
from kernelsteps.ops.optimizer_launch import Numbers
from tests.bench.pretence import pretend_gpu

SHAPE = (64, 65)


@pytest.fixture
def statuses(monkeypatch):
    races = pretend_gpu(monkeypatch)

    def of(bits, dtype):
        with ks.use_backend("sim"):
            entries = runner.timed(optimizers.case(seeded(), bits, dtype, SHAPE)).values()
        assert races[-1] == [entry.kernel for entry in entries if entry.status == "ok"]
        return [entry.status for entry in entries]

    return of


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_without_bitsandbytes(dtype, monkeypatch, statuses):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    assert statuses(8, dtype) == ["ok", "unavailable"]
    assert statuses(32, dtype) == ["ok", "unavailable", "ok"]


def test_an_adam_that_forgets_is_not_timed(monkeypatch, statuses):
    pytest.importorskip("bitsandbytes")
    packed = Numbers.packed
    monkeypatch.setattr(Numbers, "packed", lambda one: packed(one._replace(keep=(0.8, 0.999))))
    assert statuses(8, torch.float32) == ["wrong", "ok"]


@pytest.mark.gpu
def test_a_race_has_times():
    race = runner.race(optimizers.case(seeded(), 32, torch.float32, SHAPE), "adam32")
    assert race.peer.kernel == optimizers.FUSED
    assert race.ratio(race.entries[0]) > 0
