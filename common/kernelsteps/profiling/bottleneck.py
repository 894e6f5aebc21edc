"""Which of a card's limits a kernel is up against: the one whose work would take longest alone."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from kernelsteps.bench.ceilings import Ceilings
from kernelsteps.bench.work import Work, l2_bytes, shared_passes
from kernelsteps.measure.occupancy import SCHEDULERS, Occupancy
from kernelsteps.runtime.dtypes import FLOAT32

Bound = Literal["compute-bound", "memory-bound", "latency-bound"]

# A kernel that keeps no unit this busy spends its time waiting. If it has the means to hide its
# waits, the lower share is enough to put the blame on that unit.
BUSY, BUSY_WITH_COVER = 0.6, 0.5
COVERING_WARPS = 3 * SCHEDULERS  # of an SM
SHORTEST_SECONDS = 1e-6  # less work than this takes longer to start than to do


class Unit(enum.Enum):
    """A part of the card that can be the limit."""

    TENSOR_CORES = "tensor cores"
    CUDA_CORES = "CUDA cores"
    ISSUE = "instruction issue"
    GLOBAL = "global memory"
    L2 = "L2 cache"
    L1 = "L1 cache"
    SHARED = "shared memory"

    @property
    def bound(self) -> Bound:
        """What a kernel is called that it limits."""
        moves_bytes = self in (Unit.GLOBAL, Unit.L2, Unit.L1, Unit.SHARED)
        return "memory-bound" if moves_bytes else "compute-bound"


def floors(work: Work, ceilings: Ceilings) -> dict[Unit, float]:
    """The seconds that each unit needs for its part, at its full rate. Idle ones are left out."""
    counters = work.counters
    seconds = {
        Unit.TENSOR_CORES: counters.tensor_flops
        and counters.tensor_flops / ceilings.roof(work.arithmetic).flops,
        Unit.CUDA_CORES: counters.flops and counters.flops / ceilings.roof(FLOAT32).flops,
        # The assembler folds most of PTX's moves away.
        Unit.ISSUE: (counters.instructions - counters.move_instructions) / ceilings.instructions,
        Unit.GLOBAL: work.array_bytes / ceilings.bandwidth,
        Unit.L2: l2_bytes(counters) / ceilings.l2_bandwidth,
        Unit.L1: counters.cache_lines / ceilings.l1_lines,
        Unit.SHARED: shared_passes(counters) / ceilings.shared_passes,
    }
    return {unit: time for unit, time in seconds.items() if time}


@dataclass(frozen=True)
class Bottleneck:
    """The verdict, and the shares that it rests on."""

    floors: Mapping[Unit, float]
    seconds: float  # the measured time, or without one the largest floor
    waits: bool

    @property
    def shares(self) -> dict[Unit, float]:
        """How much of `seconds` each unit needs."""
        return {unit: floor / self.seconds for unit, floor in self.floors.items()}

    @property
    def busiest(self) -> Unit:
        """The unit with the largest share. L2's is an upper bound, so it yields to a busy unit."""
        shares = self.shares
        busy = [unit for unit in shares if unit is not Unit.L2 and shares[unit] >= BUSY]
        return max(busy or shares, key=shares.__getitem__)

    @property
    def limit(self) -> Unit | None:
        """The same, unless the kernel keeps none busy."""
        return None if self.waits else self.busiest

    @property
    def bound(self) -> Bound:
        """The verdict in a word."""
        return "latency-bound" if self.waits else self.busiest.bound

    @property
    def is_tiny(self) -> bool:
        """Whether starting the kernel is most of its time."""
        return max(self.floors.values()) < SHORTEST_SECONDS


def find(work: Work, occupancy: Occupancy, ceilings: Ceilings, seconds: float | None) -> Bottleneck:
    """Without a time, a kernel is known to wait only if it plainly cannot fill the card."""
    needs = floors(work, ceilings)
    longest = max(needs.values())
    if seconds is None:
        starved = occupancy.warps < SCHEDULERS and not work.asynchronous
        waits = starved or occupancy.balance < BUSY_WITH_COVER or longest < SHORTEST_SECONDS
        return Bottleneck(needs, longest, waits)
    covered = work.asynchronous or occupancy.warps >= COVERING_WARPS
    return Bottleneck(needs, seconds, longest / seconds < (BUSY_WITH_COVER if covered else BUSY))
