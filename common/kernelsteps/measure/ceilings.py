"""The most that a card delivers: bytes, arithmetic, passes over shared memory, instructions."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from kernelsteps.measure import gemm, timer
from kernelsteps.measure.machine import measuring_card
from kernelsteps.measure.occupancy import SCHEDULERS
from kernelsteps.measure.results import Race
from kernelsteps.runtime import cards, gpu
from kernelsteps.runtime.cards import Card, Multiprocessor
from kernelsteps.runtime.dtypes import DType
from kernelsteps.runtime.errors import SetupError

# An assumption, since nothing here measures the caches alone. In the stored runs, kernels that
# live on L2 get up to three times a copy's bandwidth, and those that L1 serves a little over four.
CACHE_SPEEDUP = 4.0


class Roof(NamedTuple):
    """The fastest large product of one type."""

    flops: float  # a second
    kernel: str


@dataclass(frozen=True)
class Ceilings:
    """Of one card. All are rates a second."""

    card: Card
    sm: Multiprocessor
    bandwidth: float  # the bytes that a copy reads and writes
    roof: Callable[[DType], Roof]

    @property
    def cache_bandwidth(self) -> float:
        """Bytes that may be asked for, if the caches have them."""
        return CACHE_SPEEDUP * self.bandwidth

    @property
    def shared_passes(self) -> float:
        """An SM makes one in each cycle. Turing takes two cycles."""
        return self.card.multiprocessors * self.sm.clock / (2 if self.card.sm == 75 else 1)

    @property
    def instructions(self) -> float:
        """Each for a whole warp."""
        return self.card.multiprocessors * self.sm.clock * SCHEDULERS


def roof_of(race: Race) -> Roof:
    """The peer's rate, unless a rung is well ahead, as it is of torch's int8 product."""
    rates = [(race.rate(entry) or 0, entry.kernel) for entry in (race.peer, *race.entries)]
    rate, kernel = max(rates)
    if not rate:
        raise SetupError(f"this card multiplies no {race.dtype}, so its roof cannot be measured")
    if rate <= 1.05 * rates[0][0]:
        rate, kernel = rates[0]
    return Roof(rate * 1e12, kernel)


@functools.cache
def _measured(device: int, shape: tuple[int, ...]) -> Ceilings:
    @functools.cache
    def roof(dtype: DType) -> Roof:
        return roof_of(gemm.Problem(shape, dtype, gemm.usual_layout(dtype)).race())

    bandwidth = timer.bandwidths()["copy"]
    return Ceilings(cards.card(device), cards.multiprocessor(device), bandwidth, roof)


def measured(shape: tuple[int, ...]) -> Ceilings:
    """The current card's, once for each process. A roof is a product of this shape."""
    measuring_card()
    return _measured(gpu.current_device(), shape)
