"""Calls of device functions. Parameters and results are copied between frames in local memory."""

from collections.abc import Sequence

from kernelsteps.sim.exec.batch import Batch
from kernelsteps.sim.exec.lanes import Lanes
from kernelsteps.sim.exec.step import Block, DecodedFunction, Jump, Slot

MAX_DEPTH = 256
_MAX_STACK = 1 << 14  # bytes for a thread in a recursion; a GPU gives it 1024


def _copy(
    batch: Batch, lanes: Lanes, sources: Sequence[Slot], targets: Sequence[Slot], deeper: int
) -> None:
    """From the current frame to the one that many calls deeper."""
    here, there = batch.frame.base, batch.frame_base(batch.frame.depth + deeper)
    stacks = batch.local.stacks(batch.frame_base(batch.frame.depth + max(deeper, 0) + 1))
    mask = lanes.mask.repeat(batch.rows // len(lanes.mask), axis=0)
    for (source, size), (target, _) in zip(sources, targets, strict=False):
        for plane in (stacks, batch.local.marks):
            moved = plane[:, :, here + source : here + source + size]
            plane[:, :, there + target : there + target + size][mask] = moved[mask]


def pass_arguments(batch: Batch, call: Jump, address: int) -> DecodedFunction:
    """The active threads call the function at this address."""
    code, lane = batch.launch.program.functions.get(address), batch.lanes.first()
    if code is None:
        cure = "Check that the pointer was set, in device code, to a __device__ function."
        raise batch.fault("invalid operation", lane, "calls a pointer to no function", cure)
    depth = batch.frame.depth
    recursive = depth >= len(batch.launch.program.functions)
    if depth >= MAX_DEPTH or (recursive and batch.frame.base - batch.frame_base(1) > _MAX_STACK):
        cure = (
            "Check that the recursion ends. A GPU's stack holds about a kilobyte for each thread."
        )
        raise batch.fault("endless loop", lane, f"is {depth} calls deep", cure)
    batch.events += 1
    _copy(batch, batch.lanes, call.arguments, code.parameters, 1)
    return code


def pass_results(batch: Batch, site: Block, lanes: Lanes) -> None:
    """These threads return to the call that ends this block."""
    call = site.steps[-1].jump
    assert call
    _copy(batch, lanes, batch.frame.code.results, call.results, -1)
