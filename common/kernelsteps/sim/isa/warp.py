"""What the threads of a warp do together: shuffles, votes, matches, reductions, __syncwarp."""

from collections.abc import Callable, Sequence

import numpy as np

from kernelsteps.sim.arrays import Array
from kernelsteps.sim.checks import unset
from kernelsteps.sim.exec.batch import Batch
from kernelsteps.sim.exec.decoder import OpcodeDecoder, instruction
from kernelsteps.sim.exec.lanes import WARP, ballot, by_warp, to_lanes
from kernelsteps.sim.exec.memory import UNDEFINED
from kernelsteps.sim.exec.step import Action, Collective, Reader
from kernelsteps.sim.ptx.operands import Operand, Pair
from kernelsteps.sim.ptx.types import B32, PRED, S32, Type

EVERY_LANE = 0xFFFFFFFF
_ALL_BITS = np.uint32(EVERY_LANE)
_MASK_CURE = "The mask must name every thread that executes the instruction."


def _lane(batch: Batch) -> Array:
    return batch.geometry.lane.astype(np.int32)


def _collective(
    decoder: OpcodeDecoder,
    compute: Callable[..., Sequence[Array]],
    inputs: Sequence[Reader],
    results: Sequence[Type],
) -> Action:
    """The last operand names the members, and the first takes the results."""
    decoder.need("sync")
    target = decoder.operands[0]
    targets: tuple[Operand, ...] = (
        (target.first, target.second) if isinstance(target, Pair) else (target,)
    )
    outputs = [decoder.write(*pair) for pair in zip(targets, results, strict=False)]
    members = decoder.read(decoder.operands[-1], B32)

    def gate(batch: Batch) -> Array | None:
        if batch.lanes.whole_warps:
            return None
        return members(batch) & ballot(batch.alive & ~batch.lanes.mask) == 0

    def run(batch: Batch) -> None:
        named = members(batch)
        if named.size > 1 or named.item() != EVERY_LANE:
            left_out = named >> _lane(batch).view(np.uint32) & 1 == 0
            batch.forbid(left_out, "divergent warp", "is not in its own mask", _MASK_CURE)
        values = compute(batch, named, *(read(batch) for read in inputs))
        for write, value in zip(outputs, values, strict=False):
            write(batch, value)

    step = decoder.step
    step.gate, step.waits_for, step.collective = (
        gate,
        "warp",
        Collective(members, inputs, compute, outputs),
    )
    return run


def require_whole_warps(decoder: OpcodeDecoder, warps: int = 1) -> None:
    """For an .aligned instruction, to which that many warps must come with all their threads."""
    decoder.need("sync")
    decoder.need("aligned")

    def gate(batch: Batch) -> Array | None:
        lanes, size, padded = batch.lanes, warps * WARP, batch.geometry.padded
        if lanes.whole_warps and (warps == 1 or (lanes.full and padded % size == 0)):
            return None
        mask = lanes.mask.reshape(-1, padded)
        whole = np.zeros_like(mask)
        covered = padded // size * size
        whole[:, :covered] = mask[:, :covered].reshape(len(mask), -1, size).all(2).repeat(size, 1)
        return whole.reshape(lanes.mask.shape)

    decoder.step.gate, decoder.step.waits_for = gate, "warp"


def _from_lanes(batch: Batch, values: Array, lane: Array) -> Array:
    """For each thread, the value that this lane of its warp has."""
    if values.shape[1] == 1:
        return values
    column = (np.arange(batch.width) & -WARP) + lane
    if len(column) == 1:
        return values.take(column[0], axis=1)
    return np.take_along_axis(values, column, axis=1)


@instruction("warp", "shfl")
def _shuffle(decoder: OpcodeDecoder) -> Action:
    mode, kind = decoder.need("up", "down", "bfly", "idx"), decoder.type(["b32"])

    def shuffle(batch: Batch, members: Array, value: Array, b: Array, c: Array) -> Sequence[Array]:
        lane, b, segment = _lane(batch), b & 31, c >> 8 & 31
        first = lane & segment
        limit = first | c & 31 & ~segment
        source = {"up": lane - b, "down": lane + b, "bfly": lane ^ b, "idx": first | b & ~segment}[
            mode
        ]
        inside = source >= limit if mode == "up" else source <= limit
        source = np.where(inside, source, lane)
        result = _from_lanes(batch, value, source)
        if not batch.lanes.whole_warps or (members != EVERY_LANE).any():
            named = members >> source.view(np.uint32) & 1 == 1
            if batch.lanes.only(absent := ~(named & _from_lanes(batch, batch.lanes.mask, source))):
                result = np.where(absent, UNDEFINED, result)
                for number in batch.step.writes[:1] if batch.launch.check else ():
                    unset.introduce(batch, number, result, absent * _ALL_BITS, unset.SHUFFLE)
        return result, inside

    value, b, c = decoder.expect(5)[1:4]
    inputs = decoder.read(value, kind), decoder.read(b, S32), decoder.read(c, S32)
    return _collective(decoder, shuffle, inputs, (kind, PRED))


@instruction("warp", "vote")
def _vote(decoder: OpcodeDecoder) -> Action:
    mode, kind = decoder.need("all", "any", "uni", "ballot"), decoder.type(("pred", "b32"))

    def vote(batch: Batch, members: Array, opinion: Array) -> Sequence[Array]:
        ayes, noes = (ballot(batch.lanes.mask & side) & members for side in (opinion, ~opinion))
        results = {"all": noes == 0, "any": ayes != 0, "uni": (ayes == 0) | (noes == 0)}
        return [results.get(mode, ayes)]

    return _collective(decoder, vote, [decoder.read(decoder.expect(3)[1], PRED)], [kind])


@instruction("warp", "match")
def _match(decoder: OpcodeDecoder) -> Action:
    mode, kind = decoder.need("any", "all"), decoder.type(("b32", "b64"))

    def match(batch: Batch, members: Array, value: Array) -> Sequence[Array]:
        warps, voters = by_warp(value, batch.width), members & ballot(batch.lanes.mask)
        equal = np.packbits(warps[..., None] == warps[..., None, :], axis=-1, bitorder="little")
        alike = equal.view(np.uint32).reshape(len(warps), -1) & voters
        return [alike] if mode == "any" else [alike * (alike == voters), alike == voters]

    return _collective(decoder, match, [decoder.read(decoder.expect(3)[1], kind)], (B32, PRED))


_REDUCTIONS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


@instruction("warp", "redux")
def _reduce(decoder: OpcodeDecoder) -> Action:
    name, kind = decoder.need(*_REDUCTIONS), decoder.type(("u32", "s32", "b32"))
    limits = np.iinfo(kind.element)
    neutral = kind.element.type(
        {"min": limits.max, "and": limits.max, "max": limits.min}.get(name, 0)
    )

    def reduce(batch: Batch, members: Array, value: Array) -> Sequence[Array]:
        result = value
        for _ in batch.each_value(members):
            warps = by_warp(np.where(batch.lanes.mask, value, neutral), batch.width)
            total = to_lanes(_REDUCTIONS[name].reduce(warps, axis=2, dtype=kind.element))
            result = np.where(batch.lanes.mask, total, result)
        return [result]

    return _collective(decoder, reduce, [decoder.read(decoder.expect(3)[1], kind)], [kind])


@instruction("warp", "elect")
def _elect(decoder: OpcodeDecoder) -> Action:
    def elect(batch: Batch, members: Array) -> Sequence[Array]:
        here = members & ballot(batch.lanes.mask)
        lowest = np.bitwise_count(here ^ here - 1).astype(np.int32) - 1
        return lowest, lowest == _lane(batch)

    decoder.expect(2)
    return _collective(decoder, elect, (), (B32, PRED))


@instruction("warp", "activemask")
def _active(decoder: OpcodeDecoder) -> Action:
    write = decoder.write(decoder.expect(1)[0], decoder.type(["b32"]))
    return lambda batch: write(batch, ballot(batch.lanes.mask))


def synchronize_warp(decoder: OpcodeDecoder) -> Action:
    """bar.warp.sync, which is __syncwarp()."""

    def synchronize(batch: Batch, members: Array) -> Sequence[Array]:
        clocks = batch.clocks
        named = (members >> _lane(batch).view(np.uint32)) & 1 == 1
        gone = named & ~batch.alive & to_lanes(batch.warps_of(batch.lanes))
        np.copyto(clocks.warp_synced, clocks.now, where=batch.lanes.mask | gone)
        return ()

    decoder.expect(1)
    return _collective(decoder, synchronize, (), ())
