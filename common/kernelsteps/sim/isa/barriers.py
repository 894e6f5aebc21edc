"""Barriers for a block and for a cluster, and fences."""

import numpy as np

from kernelsteps.sim.arrays import Array
from kernelsteps.sim.checks.divergence import is_syncthreads
from kernelsteps.sim.exec import access
from kernelsteps.sim.exec.barriers import CLUSTER
from kernelsteps.sim.exec.batch import Batch
from kernelsteps.sim.exec.decoder import OpcodeDecoder, instruction
from kernelsteps.sim.exec.lanes import WARP
from kernelsteps.sim.exec.step import Action, Reader
from kernelsteps.sim.isa.loads import SHARED_SPACES, is_wide
from kernelsteps.sim.isa.warp import synchronize_warp
from kernelsteps.sim.ptx.types import PRED, S32, U32

_CURE = "A block has barriers 0 to 15, and a barrier's thread count is a multiple of 32."


def _wait(decoder: OpcodeDecoder, number: Reader) -> Action:
    """Make the current step one that waits for the thread's last arrival to be answered."""

    def gate(batch: Batch) -> Array:
        passed = np.zeros((1, 1), bool)
        for one in batch.each_value(number(batch)):
            passed = passed | batch.lanes.mask & batch.barriers.passed(one)
        return passed

    def leave(batch: Batch) -> None:
        for one in batch.each_value(number(batch)):
            batch.barriers.leave(one)

    decoder.step.gate, decoder.step.waits_for = gate, "barrier"
    return leave


def _arrive_releasing(batch: Batch) -> None:
    batch.mbarriers.fence()
    batch.barriers.arrive(CLUSTER, 0)


def _cluster(decoder: OpcodeDecoder) -> Action:
    decoder.ignore(("aligned", "release", "acquire"))
    if decoder.need("arrive", "wait") == "arrive":
        if decoder.take("relaxed"):
            return lambda batch: batch.barriers.arrive_relaxed()
        return _arrive_releasing
    return _wait(decoder, decoder.read(CLUSTER, S32))


@instruction("barrier", "bar barrier")
def _barrier(decoder: OpcodeDecoder) -> Action:
    if decoder.take("warp"):
        return synchronize_warp(decoder)
    if decoder.take("cluster"):
        return _cluster(decoder)
    decoder.ignore(("cta", "aligned"))
    form = decoder.need("sync", "arrive", "red")
    operands = decoder.expect(3, 4)[1:-1] if form == "red" else decoder.expect(1, 2)
    number, threads = (decoder.read(one, S32) for one in (*operands, 0)[:2])
    opinion = decoder.read(decoder.operands[-1], PRED) if form == "red" else None
    checked = is_syncthreads(decoder.step)

    def arrive(batch: Batch) -> None:
        if checked and batch.launch.check:
            batch.launch.program.divergence.check_arrival(batch)
        for one in batch.each_value(number(batch)):
            for count in batch.each_value(threads(batch)):
                if not 0 <= one < 16 or count < 0 or count % WARP:
                    deed = f"comes to barrier {one}, for {count} threads"
                    raise batch.fault("invalid operation", batch.lanes.first(), deed, _CURE)
                batch.barriers.arrive(one, count, opinion(batch) if opinion else None)

    if form == "arrive":
        return arrive
    second = decoder.second_step()
    second.run = leave = _wait(decoder, number)
    if form == "red":
        name = decoder.need("popc", "and", "or")
        write = decoder.write(decoder.operands[0], decoder.type(("u32", "pred")))

        def leave_with_result(batch: Batch) -> None:
            leave(batch)
            for one in batch.each_value(number(batch)):
                ayes, noes = batch.barriers.votes(one)
                write(
                    batch,
                    {"popc": ayes.astype(U32.element), "and": noes == 0, "or": ayes > 0}[name],
                )

        second.run = leave_with_result
    return arrive


@instruction("barrier", "membar fence")
def _fence(decoder: OpcodeDecoder) -> Action | None:
    """Memory here is always coherent, so a fence only tells the race check what is ordered."""
    # fence.mbarrier_init is a release to the cluster, restricted to the initializations.
    releases_to_cluster = {"cta", "acquire"}.isdisjoint(decoder.modifiers)
    wide = is_wide(decoder)
    decoder.ignore(("sc", "acq_rel", "acquire", "release"))
    if decoder.take("mbarrier_init"):
        return lambda batch: batch.mbarriers.fence()
    if decoder.take("proxy"):
        if decoder.take("tensormap::generic"):  # no map is cached here, so none can be stale
            return None
        decoder.need("async")
        decoder.ignore(("global", *SHARED_SPACES))

        def fence_proxy(batch: Batch) -> None:
            clocks = batch.clocks
            clocks.proxy_fenced = clocks.release(batch.warps_of(batch.lanes), clocks.proxy_fenced)
            batch.mbarriers.fence()

        return fence_proxy

    def fence(batch: Batch) -> None:
        if releases_to_cluster:
            batch.mbarriers.fence()
        access.publish(batch, wide)
        batch.look()

    return fence
