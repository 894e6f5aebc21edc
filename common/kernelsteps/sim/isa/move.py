"""Moves between registers, and between address spaces."""

import numpy as np

from kernelsteps.sim.arrays import Array, join, split
from kernelsteps.sim.exec import registers
from kernelsteps.sim.exec.batch import Batch
from kernelsteps.sim.exec.decoder import OpcodeDecoder, instruction
from kernelsteps.sim.exec.memory import FIRST_VARIABLE, LOCAL, PARAMETERS, REGION_BITS, SHARED
from kernelsteps.sim.exec.shared import RANK_SHIFT
from kernelsteps.sim.exec.step import Action
from kernelsteps.sim.ptx.operands import Name
from kernelsteps.sim.ptx.types import PRED, S64, TYPES, U32

_WINDOWS = {"shared": SHARED, "shared::cta": SHARED, "shared::cluster": SHARED, "local": LOCAL}
_SPACES = (*_WINDOWS, "global", "const", "param", "param::entry")


@instruction("move", "mov")
def _move(decoder: OpcodeDecoder) -> Action:
    kind, (target, source) = decoder.type(), decoder.expect(2)
    if isinstance(source, tuple):
        part = TYPES[f"b{8 * kind.size // len(source)}"]
        parts, write = [decoder.read(one, part) for one in source], decoder.write(target, kind)
        return lambda batch: write(batch, join([read(batch) for read in parts], kind.storage))
    if isinstance(target, tuple):
        part = TYPES[f"b{8 * kind.size // len(target)}"]
        whole, writers = decoder.read(source, kind), [decoder.write(one, part) for one in target]

        def unpack(batch: Batch) -> None:
            values = split(whole(batch), part.element)
            for index, write in enumerate(writers):
                write(batch, values[..., index])

        return unpack

    origin, destination = decoder.register(source), decoder.register(target)
    if origin and destination and source == Name(origin.name):  # it may hold a sum in flight
        number, put = decoder.source(origin), registers.writer(decoder.destination(destination))
        return lambda batch: put(batch, batch.registers[number])
    read, write = decoder.read(source, kind), decoder.write(target, kind)
    return lambda batch: write(batch, read(batch))


@instruction("move", "cvta")
def _convert_address(decoder: OpcodeDecoder) -> Action:
    """Shared and local memory each have a window among the generic addresses."""
    sign, base = -1 if decoder.take("to") else 1, _WINDOWS.get(decoder.need(*_SPACES), 0)
    decoder.need("u64")
    return decoder.compute(lambda address: address + sign * (base << REGION_BITS), S64, S64)


@instruction("move", "isspacep")
def _is_in_space(decoder: OpcodeDecoder) -> Action:
    space, (target, source) = decoder.need(*_SPACES), decoder.expect(2)
    address, write = decoder.read(source, S64), decoder.write(target, PRED)

    def run(batch: Batch) -> None:
        region = address(batch) >> REGION_BITS
        constants = [
            number
            for number, one in batch.memory.regions.items()
            if number >= FIRST_VARIABLE and not one.writable
        ]
        if space == "global":
            write(batch, (region > LOCAL) & ~np.isin(region, constants))
        else:
            write(
                batch,
                np.isin(region, constants if space == "const" else _WINDOWS.get(space, PARAMETERS)),
            )

    return run


@instruction("move", "mapa")
def _map_address(decoder: OpcodeDecoder) -> Action:
    """The same place in another block of the cluster."""
    decoder.take("shared::cluster")
    kind = decoder.type(("u32", "u64"))
    rank_bits = kind.element.type(0xFF << RANK_SHIFT)

    def mapped(address: Array, rank: Array) -> Array:
        return address & ~rank_bits | rank + 1 << RANK_SHIFT

    return decoder.compute(mapped, kind, kind, U32)
