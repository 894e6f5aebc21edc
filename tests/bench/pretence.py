"""Take the paths of a GPU, with kernels in the simulator and a timer that makes times up."""

from types import SimpleNamespace

import torch

from kernelsteps.bench import benchmark, ceilings
from kernelsteps.bench.stored import SM
from kernelsteps.bench.suites import attention, gemm, w4a8, w4a16
from kernelsteps.measure import checker, timer
from kernelsteps.measure.results import Timing
from kernelsteps.profiling import api as profiling
from kernelsteps.runtime import backends, cards, gpu, simulator

SECONDS, SETS = 1e-3, 2


def pretend_gpu(monkeypatch):
    """Gives a list that gains the rivals' names for each race. Use it with the simulator chosen."""
    races, generator, poisoned = [], torch.Generator, checker.poisoned

    def race(rivals, sets=1):
        races.append(list(rivals))
        for rival in rivals.values():
            for index in range(sets):
                rival(index)
        return dict.fromkeys(rivals, Timing(median=SECONDS, low=SECONDS, high=SECONDS))

    monkeypatch.setattr(timer, "race", race)
    monkeypatch.setattr(timer, "buffer_sets", lambda *_: SETS)
    monkeypatch.setattr(timer, "bandwidths", lambda: {"copy": 1e12, "L2": 2e12})
    monkeypatch.setattr(torch, "Generator", lambda device="cpu": generator("cpu"))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(checker, "poisoned", lambda shape, dtype, _: poisoned(shape, dtype, "cpu"))
    monkeypatch.setattr(gpu, "current_device", lambda: 0)
    monkeypatch.setattr(cards, "card", lambda _: simulator.CARD)
    monkeypatch.setattr(cards, "multiprocessor", lambda _: SM)
    monkeypatch.setattr(ceilings, "_measured", ceilings._measured.__wrapped__)
    monkeypatch.setattr(profiling, "ladder_shape", lambda _: (64, 64, 64))
    for module in (attention, benchmark, ceilings, gemm, w4a8, w4a16):
        monkeypatch.setattr(module, "measuring_card", lambda: simulator.CARD)
    for module in (benchmark, profiling):
        claiming = SimpleNamespace(**{**vars(backends), "backend": lambda: "gpu"})
        monkeypatch.setattr(module, "backends", claiming)
    return races
