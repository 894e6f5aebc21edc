"""The instructions that work on an mbarrier."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from kernelsteps.sim.arrays import Array
from kernelsteps.sim.exec.batch import Batch
from kernelsteps.sim.exec.decoder import OpcodeDecoder, instruction
from kernelsteps.sim.exec.mbarriers import Mbarrier
from kernelsteps.sim.exec.memory import REGION_BITS, SHARED
from kernelsteps.sim.exec.step import Action, Reader
from kernelsteps.sim.isa.loads import SHARED_SPACES
from kernelsteps.sim.ptx.operands import Operand
from kernelsteps.sim.ptx.types import PRED, S32, S64


def shared_address(decoder: OpcodeDecoder, operand: Operand) -> Reader:
    """An address in shared memory, whether it is given as one or as a generic one."""
    address = decoder.address(operand)
    if decoder.take(*SHARED_SPACES):
        return address
    return lambda batch: address(batch) - (SHARED << REGION_BITS)


def _wait(decoder: OpcodeDecoder, blocks: bool) -> Action:
    target, place, which = decoder.expect(3, 4)[:3]
    by_parity = decoder.take("parity")
    address, phase = shared_address(decoder, place), decoder.read(which, S32 if by_parity else S64)
    write = decoder.write(target, PRED)

    def ended(batch: Batch) -> Iterator[tuple[Mbarrier, Array]]:
        for barrier in batch.mbarriers.each(address(batch)):
            over = batch.lanes.mask & ((barrier.phase ^ phase(batch)) & 1 != 0)
            if batch.lanes.only(~over):
                batch.mbarriers.awaited[batch.step] = barrier
            yield barrier, over

    def gate(batch: Batch) -> Array | None:
        if batch.timed_out:
            return None
        return functools.reduce(np.logical_or, (over for _, over in ended(batch)))

    def run(batch: Batch) -> None:
        result = np.zeros((1, 1), bool)
        for barrier, over in ended(batch):
            result = result | over
            if passing := batch.lanes.only(over):
                batch.clocks.acquire(batch.warps_of(passing), barrier.ended)
                if batch.tracer:
                    batch.tracer.note("wait", passing, barrier.offset)
                if batch.journal:
                    batch.journal.signal(batch, "wait", barrier.current(back=1), passing)
        if batch.lanes.only(~result):
            batch.look()
            write(batch, result)
        else:
            write(batch, np.ones((1, 1), bool))

    if blocks:
        decoder.step.gate, decoder.step.waits_for = gate, "mbarrier"
    return run


def _arrive(decoder: OpcodeDecoder, drops: bool) -> Action:
    decoder.take("noComplete")
    target, place, *rest = decoder.expect(2, 3)
    address, expects = shared_address(decoder, place), decoder.take("expect_tx")
    amount, write = decoder.read((*rest, 1)[0], S32), decoder.write(target, S64)

    def run(batch: Batch) -> None:
        for barrier in batch.mbarriers.each(address(batch)):
            phase, count = barrier.phase.copy(), 1 if expects else amount(batch)
            if expects:
                barrier.expect(amount(batch))
            elif batch.tracer:
                batch.tracer.note("release", batch.lanes, barrier.offset)
            if batch.journal:
                batch.journal.signal(batch, "arrive", barrier.current())
            if drops:
                barrier.drop(count)
            barrier.arrive(count)
            write(batch, phase)

    return run


_SIMPLE: dict[str, Callable[[Mbarrier, Array], None]] = {
    "init": Mbarrier.initialize,
    "inval": Mbarrier.initialize,  # for no arrivals, which is how one starts
    "expect_tx": Mbarrier.expect,
    "complete_tx": lambda barrier, size: barrier.expect(-size),
}


@instruction("barrier", "mbarrier")
def _mbarrier(decoder: OpcodeDecoder) -> Action:
    decoder.ignore(("b64", "cta", "cluster", "release", "acquire", "relaxed"))
    name = decoder.need("arrive", "arrive_drop", "try_wait", "test_wait", *_SIMPLE)
    if name.endswith("wait"):
        return _wait(decoder, blocks=name == "try_wait")
    if name.startswith("arrive"):
        return _arrive(decoder, drops=name == "arrive_drop")
    place, *rest = decoder.expect(1, 2)
    address, amount = shared_address(decoder, place), decoder.read((*rest, 0)[0], S32)

    def run(batch: Batch) -> None:
        for barrier in batch.mbarriers.each(address(batch), initialized=name != "init"):
            _SIMPLE[name](barrier, amount(batch))

    return run
