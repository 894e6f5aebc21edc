"""The special registers, such as %tid.x."""

from collections.abc import Callable

import numpy as np

from kernelsteps.sim.arrays import Array
from kernelsteps.sim.exec.batch import Batch
from kernelsteps.sim.exec.lanes import WARP, coordinates

MULTIPROCESSORS = 132  # as an H100 has


def _clock(batch: Batch) -> int:
    """It only has to advance, so that a loop that watches it ends."""
    batch.events += 1
    return 1024 * batch.steps


_TRIPLES: dict[str, Callable[[Batch], tuple[Array | int, ...]]] = {
    "%tid": lambda b: coordinates(b.geometry.thread, b.geometry.block),
    "%ntid": lambda b: b.geometry.block,
    "%ctaid": lambda b: tuple(b.geometry.block_index(b.cluster, b.geometry.rank)),
    "%nctaid": lambda b: b.geometry.grid,
    "%clusterid": lambda b: coordinates(b.cluster, b.geometry.clusters),
    "%nclusterid": lambda b: b.geometry.clusters,
    "%cluster_ctaid": lambda b: coordinates(b.geometry.rank, b.geometry.cluster),
    "%cluster_nctaid": lambda b: b.geometry.cluster,
}
_SINGLES: dict[str, Callable[[Batch], Array | int]] = {
    "WARP_SZ": lambda b: WARP,
    "%laneid": lambda b: b.geometry.lane,
    "%warpid": lambda b: b.geometry.thread // WARP,
    "%nwarpid": lambda b: 64,
    "%smid": lambda b: (b.cluster * b.geometry.ranks + b.geometry.rank) % MULTIPROCESSORS,
    "%nsmid": lambda b: MULTIPROCESSORS,
    "%lanemask_eq": lambda b: 1 << b.geometry.lane,
    "%lanemask_lt": lambda b: (1 << b.geometry.lane) - 1,
    "%lanemask_le": lambda b: (2 << b.geometry.lane) - 1,
    "%lanemask_ge": lambda b: -1 << b.geometry.lane,
    "%lanemask_gt": lambda b: -2 << b.geometry.lane,
    "%cluster_ctarank": lambda b: b.geometry.rank,
    "%cluster_nctarank": lambda b: b.geometry.ranks,
    "%is_explicit_cluster": lambda b: "reqnctapercluster" in b.launch.program.attributes,
    "%dynamic_smem_size": lambda b: b.launch.layout.dynamic_bytes,
    "%clock": _clock,
    "%clock64": _clock,
    "%globaltimer": _clock,
}


def _smallest(values: Array | int) -> Array:
    """Without an axis along which nothing varies, as blockIdx.y often does not."""
    values = np.array(values, np.int64, ndmin=2)
    return values[:1, :1] if (values == values[0, 0]).all() else values


def reader(name: str) -> Callable[[Batch], Array] | None:
    """Gives int64 values, if this is a special register that the simulator has."""
    stem, _, axis = name.partition(".")
    if stem in _TRIPLES and axis in ("x", "y", "z"):
        return lambda batch: _smallest(_TRIPLES[stem](batch)["xyz".index(axis)])
    if name in _SINGLES:
        return lambda batch: _smallest(_SINGLES[name](batch))
    return None
