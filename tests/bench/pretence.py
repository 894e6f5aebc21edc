"""Take the paths of a GPU, with kernels in the simulator and a timer that makes times up."""

from types import SimpleNamespace

import torch

from kernelsteps.bench import benchmark, ceilings
from kernelsteps.bench.stored import SM
from kernelsteps.bench.suites import bandwidth
from kernelsteps.measure import runner, timer
from kernelsteps.measure.results import Timing
from kernelsteps.profiling import api as profiling
from kernelsteps.runtime import backends, cards, gpu, simulator

SECONDS, SETS = 1e-3, 2


def pretend_gpu(monkeypatch):
    """Gives a list that gains the timed names of each race. Use it with the simulator chosen."""
    races = []

    def race(runs, sets=1):
        races.append(list(runs))
        for run in runs.values():
            for index in range(sets):
                run(index)
        return dict.fromkeys(runs, Timing(median=SECONDS, low=SECONDS, high=SECONDS))

    for way in ("in_graphs", "directly", "on_host"):
        monkeypatch.setattr(timer, way, race)
    monkeypatch.setattr(timer, "buffer_sets", lambda *_: SETS)
    monkeypatch.setattr(bandwidth, "of_card", lambda: {"copy": 1e12, "L2": 2e12})
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(gpu, "current_device", lambda: 0)
    monkeypatch.setattr(cards, "card", lambda _: simulator.CARD)
    monkeypatch.setattr(cards, "multiprocessor", lambda _: SM)
    monkeypatch.setattr(ceilings, "_measured", ceilings._measured.__wrapped__)
    monkeypatch.setattr(profiling, "ladder_shape", lambda _: (64, 64, 64))
    for module in (benchmark, ceilings, runner):
        monkeypatch.setattr(module, "measuring_card", lambda: simulator.CARD)
    for module in (benchmark, profiling):
        claiming = SimpleNamespace(**{**vars(backends), "backend": lambda: "gpu"})
        monkeypatch.setattr(module, "backends", claiming)
    return races
