"""Name a value that nothing has set and that reaches a result, an address or a branch.

A register that holds such bits has three twins, with other garbage in them. An instruction that
reads it runs on each twin too. So a result is unset exactly where it comes out differently, and a
value that a selection or a mask drops does no harm. `unset_memory` follows it through memory.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from kernelsteps.sim.arrays import UNSIGNED, Array
from kernelsteps.sim.exec.lanes import Lanes
from kernelsteps.sim.exec.queues import InFlight
from kernelsteps.sim.exec.step import Step
from kernelsteps.sim.faults import Diagnosis, Fault, quoted

if TYPE_CHECKING:
    from kernelsteps.sim.exec.batch import Batch

# In every type of float: a NaN, a huge number and a hugely negative one.
_GARBAGE = np.frombuffer(b"\xff\x7f" * 4 + b"\x7b" * 8 + b"\xfb" * 8, np.uint64).reshape(3, 1, 1)
_LOW_BITS = np.frombuffer(b"\x7f" * 8, np.uint64)
_COPIES = ("mov", "selp", "prmt", "bfi", "bfe", "and", "or", "shl", "shr", "cvt.u", "cvt.s")
_PURE = ("integer", "float", "convert", "move", "warp", "tensor")


class Origin(NamedTuple):
    """Where garbage came from."""

    words: str
    cure: str
    step: Step | None = None  # for a register, the first that computes with it
    copied: bool = True  # whether its bits have only been moved about, as a struct's padding is
    diagnosis: Diagnosis = "use of an unset value"


_SET_CURE = (
    "A variable, a local array and a fragment all start with arbitrary contents. Give it a first "
    "value, as in `float sum = 0`, `float sums[4] = {}` or `fill_fragment(sums, 0)`."
)
REGISTER = Origin("a variable that has not been set, and is first used", _SET_CURE)
LOCAL_MEMORY = Origin("a local array or variable that has not been set, and is read", _SET_CURE)
SHUFFLE = Origin(
    "a lane that has ended, or is outside the mask, in the shuffle",
    "Let the whole warp take part, with a neutral value in the idle lanes, or use a shuffled value "
    "only where its lane is among those that take part.",
    copied=False,
)


class Twins(NamedTuple):
    """Those of one register."""

    flips: Array  # (3, rows, columns): the bits in which each differs from the register
    origin: Origin


def at_start(sizes: dict[int, int]) -> dict[int, Twins]:
    """For registers that hold nothing yet. A predicate's size is given as 0."""
    return {
        number: Twins(_GARBAGE.astype(UNSIGNED[size or 1]) & (-1 % 256**size or 1), REGISTER)
        for number, size in sizes.items()
    }


def _bits(content: Array, size: int) -> Array:
    bits: Array = InFlight.opened(content)[0].view(UNSIGNED[size])
    return bits


def _add(batch: "Batch", number: int, flips: Array, origin: Origin) -> None:
    if (flips := flips * batch.lanes.mask).any():
        if known := batch.unset.get(number):
            flips = flips | known.flips
        batch.unset[number] = Twins(flips, origin._replace(step=origin.step or _telling(batch)))


def _telling(batch: "Batch") -> Step | None:
    return None if batch.step.instruction.opcode.startswith("mov") else batch.step


def introduce(batch: "Batch", number: int, value: Array, garbage: Array, origin: Origin) -> None:
    """The active threads give a register this value, whose bits under `garbage` mean nothing."""
    bits = value.view(UNSIGNED[value.itemsize])
    flips = (bits ^ _GARBAGE.astype(bits.dtype)) & garbage
    # Memory starts as that very NaN, top bits aside. Such a value's first twin holds 0 instead.
    alike = flips[0] & _LOW_BITS.astype(bits.dtype) == 0
    flips[0] = np.where(alike, bits & garbage, flips[0])
    _add(batch, number, flips, origin)


def overwrite(batch: "Batch", numbers: Iterable[int]) -> None:
    """The active threads are about to set these registers."""
    for number in numbers:
        known = batch.unset.pop(number, None)
        if known and number in batch.keep and (flips := known.flips * ~batch.lanes.mask).any():
            batch.unset[number] = known._replace(flips=flips)


def _among(batch: "Batch", numbers: Iterable[int]) -> dict[int, Lanes]:
    """Those of these registers that are unset for some active threads, with those threads."""
    twins = {number: batch.unset[number] for number in numbers if number in batch.unset}
    found = {number: batch.lanes.only(one.flips.max(0) != 0) for number, one in twins.items()}
    return {number: lanes for number, lanes in found.items() if lanes}


def require_set(batch: "Batch", numbers: Iterable[int], deed: str) -> None:
    """The active threads use these registers for what `deed` says."""
    for number, lanes in _among(batch, numbers).items():
        raise fault(batch, lanes, batch.unset[number].origin, deed)


def fault(batch: "Batch", lanes: Lanes, origin: Origin, deed: str) -> Fault:
    """The error for the first of these threads."""
    where = (origin.step or batch.step).where
    place = "on the same line." if where == batch.step.where else f"at{quoted(where)}"
    sequel = f"and that comes from {origin.words} {place}"
    deed = f"{deed} an undefined value"
    return batch.fault(origin.diagnosis, lanes.first(), deed, origin.cure, sequel)


def check_guard(batch: "Batch", step: Step) -> None:
    """Before a step's predicate, which is the first register that it reads, is looked at."""
    if step.guard or step.jump:
        require_set(batch, step.reads if step.jump else step.reads[:1], "branches on")


def run(batch: "Batch", step: Step) -> None:
    """In place of `step.run`, while the frame has unset registers."""
    assert step.run
    sources = _among(batch, step.reads)
    if step.instruction.opcode.startswith("wgmma"):  # it sees to its own operands
        step.run(batch)
    elif sources and step.kind in _PURE:
        _compute(batch, step, list(sources))
    else:
        require_set(batch, step.addresses, "takes an address from")
        if not step.stored:  # else the store will tell, once it knows where it goes
            require_set(batch, sources, "stores" if step.kind == "memory" else "passes on")
        overwrite(batch, step.writes)
        step.run(batch)


def _compute(batch: "Batch", step: Step, sources: Sequence[int]) -> None:
    assert step.run
    registers, twins = batch.registers, {number: batch.unset[number] for number in sources}
    before = {number: registers[number] for number in (*sources, *step.writes)}
    overwrite(batch, step.writes)
    outcomes = []
    for index in range(len(_GARBAGE)):
        for number, (flips, _) in twins.items():
            registers[number] = _bits(before[number], flips.itemsize) ^ flips[index]
        step.run(batch)
        outcomes.append([registers[number] for number in step.writes])
        for number, content in before.items():
            registers[number] = content
    step.run(batch)

    origins = [one.origin for one in twins.values()]
    origin = next((one for one in origins if one.step), origins[0])
    opcode = step.instruction.opcode
    origin = origin._replace(copied=origin.copied and opcode.startswith(_COPIES))
    if opcode.startswith(("setp.eq", "setp.ne")):  # no garbage is likely to be the very value
        for number, one in itertools.product(step.writes, twins.values()):
            _add(batch, number, (one.flips != 0).astype(np.uint8), origin)
    for number, results in zip(step.writes, zip(*outcomes, strict=True), strict=True):
        size = InFlight.opened(results[0])[0].itemsize
        changes = [_bits(result, size) ^ _bits(registers[number], size) for result in results]
        _add(batch, number, np.stack(np.broadcast_arrays(*changes)), origin)
