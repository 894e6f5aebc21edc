"""The probes run in the simulator, compile for every card, and give likely values on a GPU."""

import dataclasses
import math

import pytest

from kernelsteps.bench import probes, stored
from kernelsteps.bench.probes import latencies, memory
from kernelsteps.bench.probes.rig import Rig
from kernelsteps.measure import timer
from kernelsteps.measure.results import Timing
from kernelsteps.runtime import backends, call, cards, nvrtc, simulator
from kernelsteps.runtime.errors import SetupError
from kernelsteps.sim.timing.speeds import Speeds
from tests.support import A100, H100, RTX5090, T4, V100

SECONDS = {"short": 1e-3, "long": 2e-3, "launches": 8e-6}
SINCE_SM90 = {"dependent_launch", "cluster_barrier_latency", "tma_latency"}
ONLY_SM90 = {"wgmma_latency", "wgmma_flops"}


@pytest.fixture
def in_simulator(monkeypatch):
    """Its timer makes each call once."""

    def in_graphs(runs):
        for run in runs.values():
            run(0)
        return {name: Timing(median=SECONDS[name], low=1, high=1) for name in runs}

    monkeypatch.setattr(timer, "in_graphs", in_graphs)
    with backends.use_backend("sim"):
        yield


def tiny(card):
    return Rig(dataclasses.replace(card, multiprocessors=2, l2_bytes=512 << 10), stored.SM, 1e-3)


def test_every_speed_has_a_probe():
    assert set(probes.PROBES) == {field.name for field in dataclasses.fields(Speeds)}


@pytest.mark.thorough
@pytest.mark.parametrize("name", probes.PROBES)
def test_a_probe_runs_in_the_simulator(in_simulator, name):
    assert 0 <= probes.PROBES[name](tiny(H100)) < math.inf


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("card", "missing"),
    [
        (V100, SINCE_SM90 | ONLY_SM90 | {"mbarrier_latency"}),
        (T4, SINCE_SM90 | ONLY_SM90 | {"mbarrier_latency"}),
        (A100, SINCE_SM90 | ONLY_SM90),
        (H100, set()),
        (RTX5090, ONLY_SM90),
    ],
    ids=lambda value: getattr(value, "architecture", ""),
)
def test_the_probes_compile(in_simulator, monkeypatch, card, missing):
    monkeypatch.setattr(simulator, "compiler", lambda: nvrtc.find(cards.cuda_majors(card.sm, 13)))
    rig = tiny(card)
    rig.clock = 1e9
    with simulator.dispatching_as(card), call.watching(skip=True) as launches:
        assert {name for name, probe in probes.PROBES.items() if probe(rig) is None} == missing
    for kernel in {launch.kernel for launch in launches}:
        assert "warning #" not in kernel.log
        assert "Potential Performance Loss" not in kernel.log  # ptxas has serialized the wgmmas
        assert kernel.resources.spilled_bytes == 0


def test_a_slope_leaves_out_the_launch(in_simulator):
    lengths = []
    assert Rig(H100, stored.SM).seconds_each(lengths.append, 50) == pytest.approx(1e-5)
    assert lengths == [50, 150]


def test_a_disturbed_timing_is_refused(in_simulator, monkeypatch):
    monkeypatch.setitem(SECONDS, "long", SECONDS["short"])
    with pytest.raises(SetupError, match="close other programs"):
        Rig(H100, stored.SM).seconds_each(lambda _: None, 50)


@pytest.mark.parametrize(
    ("card", "shared", "cache", "total"),
    [(V100, 96, 120, 128), (T4, 64, 60, 96), (H100, 228, 230, 256)],
)
def test_the_size_of_l1(in_simulator, monkeypatch, card, shared, cache, total):
    monkeypatch.setattr(latencies, "through_l1", lambda _, size: 40 if size <= cache << 10 else 200)
    sm = dataclasses.replace(stored.SM, shared_bytes=shared << 10)
    assert latencies.l1_bytes(Rig(card, sm)) == total << 10


def test_the_usable_size_of_l2(in_simulator, monkeypatch):
    monkeypatch.setattr(memory, "dram_rate", lambda *_: 1500)
    monkeypatch.setattr(memory, "rereading_rate", lambda _, size: 3000 if size < 27e6 else 1700)
    assert probes.PROBES["l2_usable_bytes"](Rig(H100, stored.SM)) == 25 << 20


@pytest.mark.gpu
@pytest.mark.thorough
def test_on_a_card():
    """Other tests may share the card, so only what the kernels time by themselves is judged."""
    rig = probes.current_rig()
    levels = [probes.PROBES[f"{name}_latency"](rig) for name in ("shared", "l1", "l2", "dram")]
    assert 10 < levels[0] < 100
    assert levels[1:] == sorted(levels[1:])
    assert probes.PROBES["l1_bytes"](rig) >= rig.sm.shared_bytes
    assert probes.PROBES["dram_read_bytes"](rig) > 0
