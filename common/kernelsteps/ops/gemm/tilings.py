"""The tile sizes of the rungs that the library runs, and a model of which suits a shape.

Large tiles load the least for each multiply-add, and small ones leave fewer SMs idle. The models'
constants were fitted to timings of every tiling on some thirty shapes, on an H200. Those
of WGMMA and of `split_cost` come from an H100.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from kernelsteps.runtime.cards import Card


class TilingProblem(NamedTuple):
    """What the choice of tile depends on."""

    batches: int
    m: int
    n: int
    k_bytes: int
    whole_lines: bool  # whether the rows of A and B start a multiple of 128 bytes apart

    @property
    def steps(self) -> int:
        """Along K, for a kernel that takes 128 bytes of it at a time."""
        return -(-self.k_bytes // 128)

    def waves(self, tile_m: int, tile_n: int, at_once: int) -> int:
        """How many turns it takes to compute all the tiles, `at_once` at a time."""
        tiles = self.batches * math.ceil(self.m / tile_m) * math.ceil(self.n / tile_n)
        return math.ceil(tiles / at_once)


@dataclass(frozen=True)
class Fp32Tiling:
    """A variant of gemm_fp32_pipelined."""

    m: int
    n: int
    thread_m: int
    thread_n: int
    efficiency: float  # its speed on a large product, against the largest tile's

    @property
    def macros(self) -> dict[str, int]:
        tile = {"TILE_M": self.m, "TILE_N": self.n}
        return tile | {"THREAD_M": self.thread_m, "THREAD_N": self.thread_n}

    def cost(self, work: TilingProblem, card: Card) -> float:
        """The busiest SM's share of the work."""
        return work.waves(self.m, self.n, card.multiprocessors) * self.m * self.n / self.efficiency


@dataclass(frozen=True)
class HopperTiling:
    """A variant of gemm_cluster."""

    m: int
    n: int
    cluster: int

    @property
    def macros(self) -> dict[str, int]:
        return {"TILE_M": self.m, "TILE_N": self.n, "CLUSTER": self.cluster}

    def cost(self, work: TilingProblem, card: Card) -> float:
        """Roughly, clock cycles. A step waits for the slower of its product and its loads."""
        rows = self.m + self.n / self.cluster  # of 128 bytes, that one block fetches for a step
        product = self.m * self.n / 32
        loads = rows * (1.5 if work.whole_lines else 4)  # a row across two cache lines costs more
        step = max(product, loads) + 0.3 * rows
        waves = work.waves(self.m * self.cluster, self.n, card.multiprocessors // self.cluster)
        return waves * work.steps * step + 1500 * (self.cluster - 1)


@dataclass(frozen=True)
class WarpTiling:
    """A variant of the kernels that are built on block_product.cuh."""

    m: int
    n: int
    warp_m: int
    warp_n: int
    depth: int = 1
    efficiency: float = 1.0  # as above
    wgmma: bool = False

    @property
    def macros(self) -> dict[str, int]:
        sizes = self.m, self.n, self.warp_m, self.warp_n, self.depth
        macros = dict(zip(("TILE_M", "TILE_N", "WARP_M", "WARP_N", "DEPTH"), sizes, strict=True))
        return macros | {"WARPGROUPS": 1} if self.wgmma else macros

    def cost(self, work: TilingProblem, card: Card) -> float:
        """The busiest SM's share of the work."""
        return work.waves(self.m, self.n, card.multiprocessors) * self.m * self.n / self.efficiency


Tiling = Fp32Tiling | HopperTiling | WarpTiling

FP32 = (
    Fp32Tiling(128, 256, 16, 8, efficiency=1.0),
    Fp32Tiling(64, 128, 8, 8, efficiency=0.95),
    Fp32Tiling(32, 64, 4, 4, efficiency=0.65),
)
HOPPER = (
    *(HopperTiling(128, n, cluster) for n in (256, 224, 192, 160, 128) for cluster in (2, 1)),
    HopperTiling(128, 96, 1),
    *(HopperTiling(64, n, 1) for n in (128, 96, 64)),
)
FP8 = tuple(tiling for tiling in HOPPER if tiling.n != 224)  # see wgmma_fp8.cuh
MMA = (
    WarpTiling(128, 128, 64, 32),
    WarpTiling(64, 128, 32, 64, efficiency=0.85),
    WarpTiling(64, 64, 32, 32, efficiency=0.7),
)
WGMMA = (
    WarpTiling(128, 96, 16, 96, wgmma=True),
    WarpTiling(64, 128, 16, 128, efficiency=0.82, wgmma=True),
    WarpTiling(64, 64, 16, 64, efficiency=0.75, wgmma=True),
)
PLAIN = (WarpTiling(64, 64, 32, 32), WarpTiling(32, 32, 16, 16, efficiency=0.6))


@functools.lru_cache(maxsize=1024)
def best(tilings: tuple[Tiling, ...], work: TilingProblem, card: Card) -> Tiling:
    """The one expected to be fastest."""
    return min(tilings, key=lambda tiling: tiling.cost(work, card))


def split_cost(tilings: tuple[Tiling, ...], work: TilingProblem, card: Card, parts: int) -> float:
    """Hopper's cycles with K in so many parts. Where the DRAM is the limit, more SMs add little."""
    each = work._replace(batches=work.batches * parts, k_bytes=work.k_bytes // parts)
    blocks = best(tilings, each, card).cost(each, card)
    memory = work.batches * (work.m + work.n) * work.k_bytes / 1600
    adding = 1000 + 0.008 * each.batches * work.m * work.n if parts > 1 else 0
    return max(blocks, memory) + 0.4 * min(blocks, memory) + adding
