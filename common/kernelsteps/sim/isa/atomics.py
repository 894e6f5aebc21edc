"""atom and red. Threads that update one place do so in the order of their numbers."""

from collections.abc import Callable, Sequence

import numpy as np

from kernelsteps.sim.arrays import UNSIGNED, Array
from kernelsteps.sim.exec import access
from kernelsteps.sim.exec.batch import Batch
from kernelsteps.sim.exec.decoder import OpcodeDecoder, instruction
from kernelsteps.sim.exec.step import Action
from kernelsteps.sim.isa.loads import drop_cache_hints, is_wide, space_of, vector_length

_FEW_PLACES = 16


# Each takes the old value and the operands, and gives the new value.
_OPERATIONS: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "inc": lambda old, top: (old + 1) * (old < top),
    "dec": lambda old, top: np.where((old == 0) | (old > top), top, old - 1),
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: old ^ (old ^ new) * (old == expected),
}


def _history(name: str, first: Array, operands: Sequence[Array]) -> Array:
    """The values that one place has, from `first` on, as each thread in turn updates it."""
    operation, values = _OPERATIONS[name], np.concatenate([first, operands[-1]])
    if isinstance(operation, np.ufunc):
        return operation.accumulate(values, dtype=values.dtype)
    if name == "cas":  # from one success to the next
        done = 0
        while (matches := operands[0][done:] == values[done]).any():
            winner = done + int(matches.argmax())
            values[done : winner + 1], done = values[done], winner + 1
        values[done:] = values[done]
    elif name != "exch":
        for index, operand in enumerate(operands[0]):
            values[index + 1] = operation(values[index], operand)
    return values


def _in_turn(name: str, cells: Array, index: Array, operands: Sequence[Array]) -> Array:
    """Apply a list of updates, and give the value that each found."""
    order = index.argsort(kind="stable")
    index, operands = index[order], [operand[order] for operand in operands]
    next_up = np.flatnonzero(np.diff(index, prepend=-1))  # for each place
    ends, found = np.append(next_up[1:], len(index)), np.empty(len(index), cells.dtype)
    while len(next_up) > _FEW_PLACES:  # one thread for each place at a time
        found[next_up] = old = cells[index[next_up]]
        cells[index[next_up]] = _OPERATIONS[name](old, *(operand[next_up] for operand in operands))
        unfinished = next_up + 1 < ends
        next_up, ends = next_up[unfinished] + 1, ends[unfinished]
    for start, end in zip(next_up, ends, strict=True):  # all threads of one place at a time
        theirs = [operand[start:end] for operand in operands]
        history = _history(name, cells[index[start : start + 1]], theirs)
        found[start:end], cells[index[start]] = history[:-1], history[-1]
    return found[order.argsort()]


def _update(
    batch: Batch, name: str, cells: Array, index: Array, operands: Sequence[Array]
) -> Array:
    """Each operand has a last axis, for the elements of a vector or a packed pair."""
    count, shape = operands[0].shape[-1], (batch.rows, batch.width)
    mask, cells = np.broadcast_to(batch.lanes.mask, shape), cells.view(operands[0].dtype)
    index = (np.broadcast_to(index, shape)[mask][:, None] * count + np.arange(count)).reshape(-1)
    operands = [np.broadcast_to(x, (*shape, count))[mask].reshape(-1) for x in operands]
    bits = cells.view(UNSIGNED[cells.itemsize])
    before, old = bits[index], np.zeros((*shape, count), cells.dtype)
    old[mask] = _in_turn(name, cells, index, operands).reshape(-1, count)
    batch.events += bool((bits[index] != before).any())
    return old


@instruction("memory", "atom red")
def _atomic(decoder: OpcodeDecoder) -> Action:
    drop_cache_hints(decoder)
    wide = is_wide(decoder)
    decoder.step.narrow = not wide
    decoder.ignore(("relaxed", "acquire", "noftz"))
    releases, name = decoder.take("release", "acq_rel"), decoder.need(*_OPERATIONS)
    count, kind = vector_length(decoder), decoder.type()
    returns = decoder.mnemonic == "atom"
    place, *sources = decoder.expect(2 + returns + (name == "cas"))[returns:]
    space, address = space_of(decoder, place), decoder.address(place)
    decoder.step.writes_global = space != "shared"
    readers = [[decoder.read(one, kind) for one in decoder.vector(source)] for source in sources]
    targets = decoder.vector(decoder.operands[0]) if returns else ()
    writers = [decoder.write(one, kind) for one in targets]

    def run(batch: Batch) -> None:
        if releases:
            access.publish(batch, wide)
        operands = [
            np.dstack(np.broadcast_arrays(*(read(batch) for read in vector))) for vector in readers
        ]
        old = access.update(
            batch,
            space,
            address(batch),
            count * kind.size,
            lambda cells, index: _update(batch, name, cells, index, operands),
        )
        parts = () if old is None else np.split(old, count, axis=-1)
        for write, part in zip(writers, parts, strict=False):
            write(batch, part[..., 0] if kind.count == 1 else part)

    return run
