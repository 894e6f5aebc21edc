"""Measure a card's latencies and rates with small kernels: one probe for each field of `Speeds`."""

import datetime
from collections.abc import Callable, Iterable
from typing import Any

from kernelsteps.bench.probed_cards import ProbedCard
from kernelsteps.bench.probes import latencies, launches, memory, rates
from kernelsteps.bench.probes.rig import Probe, Rig
from kernelsteps.measure import machine
from kernelsteps.measure.room import needs_room
from kernelsteps.runtime import cards, gpu
from kernelsteps.sim.timing.speeds import Speeds

PROBES: dict[str, Probe] = launches.PROBES | latencies.PROBES | rates.PROBES | memory.PROBES

Progress = Callable[[list[str]], Iterable[str]]  # goes through the probes' names


def current_rig() -> Rig:
    """For the current GPU."""
    return Rig(machine.measuring_card(), cards.multiprocessor(gpu.current_device()))


@needs_room
def measure(progress: Progress = iter) -> Speeds:
    """Probe the current GPU, which nothing else should be using. It takes about ten seconds."""
    rig = current_rig()
    values: dict[str, Any] = {name: PROBES[name](rig) for name in progress(list(PROBES))}
    return Speeds(**values)


def record(speeds: Speeds) -> ProbedCard:
    """The current GPU, with the speeds that were just measured on it."""
    rig = current_rig()
    return ProbedCard(
        date=datetime.date.today().isoformat(),
        driver=machine.describe().driver,
        card=rig.card,
        multiprocessor=rig.sm,
        speeds=speeds,
    )
