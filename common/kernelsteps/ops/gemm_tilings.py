"""The tile sizes of the two rungs that the library runs, and a model of which suits a shape."""

from dataclasses import dataclass
from typing import NamedTuple

from kernelsteps.runtime.cards import Card


class Workload(NamedTuple):
    """What the choice of tile depends on."""

    batches: int
    m: int
    n: int
    k_bytes: int


@dataclass(frozen=True)
class Tiling:
    """One compiled variant of a rung: a block computes m x n elements of C."""

    m: int
    n: int
    macros: tuple[tuple[str, int], ...]


def _fp32(m, n, tm, tn):
    return Tiling(m, n, (("TILE_M", m), ("TILE_N", n), ("THREAD_M", tm), ("THREAD_N", tn)))
def _hopper(m, n, c):
    return Tiling(m, n, (("TILE_M", m), ("TILE_N", n), ("CLUSTER", c)))
FP32 = (_fp32(128,256,16,8),)
HOPPER = (_hopper(128,256,2),)
def fp32_cost(t, w, c): return 0
hopper_cost = fp32_cost
