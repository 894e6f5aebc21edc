"""The functions that the driver supplies: printf, assert, malloc and free."""

from collections.abc import Callable, Sequence

import numpy as np

from kernelsteps.sim.arrays import Array
from kernelsteps.sim.exec import printf
from kernelsteps.sim.exec.batch import Batch
from kernelsteps.sim.exec.memory import FIRST_ALLOCATION, LOCAL, REGION_BITS, SHARED
from kernelsteps.sim.exec.step import Slot

_HEAP_BYTES = 8 << 20  # all that a GPU has for malloc, by default


class _Thread:
    """The thread that has called a built-in function."""

    def __init__(self, batch: Batch, lane: tuple[int, int]) -> None:
        self.batch, self.lane = batch, lane

    def memory(self, pointer: int) -> Array:
        """The bytes from a generic address on."""
        batch, (region, offset) = self.batch, divmod(pointer, 1 << REGION_BITS)
        if region == LOCAL:
            return batch.local.stacks(0)[self.lane][offset:]
        if region == SHARED:
            start = self.lane[1] // batch.geometry.padded * batch.shared.layout.size
            return batch.shared.data[self.lane[0], start + offset :]
        return batch.memory.bytes_from(pointer)

    def string(self, pointer: int) -> str:
        """The C string at this address, or its first 65,536 bytes."""
        content = self.memory(pointer)[: 1 << 16].tobytes().partition(b"\0")[0]
        return content.decode(errors="replace") if pointer else "(null)"


def _printf(thread: _Thread, template: int, values: int) -> int:
    printout = thread.batch.launch.printout
    arguments = printf.PrintfArguments(thread.memory(values).tobytes(), thread.string)
    printout.write(printf.formatted(thread.string(template), arguments, printout.room))
    return arguments.count


def _assert(thread: _Thread, condition: int, *place: int) -> int:
    deed = f"finds that `{thread.string(condition)}` does not hold"
    cure = "The kernel asserts this itself: check the launch's sizes and arguments against it."
    raise thread.batch.fault("failed assertion", thread.lane, deed, cure)


def _malloc(thread: _Thread, size: int) -> int:
    memory, taken = thread.batch.memory, max(-(-size // 16) * 16, 16)
    if memory.heap_bytes + taken > _HEAP_BYTES:
        return 0
    memory.heap_bytes += taken
    return memory.allocate(size, "memory from malloc")


def _free(thread: _Thread, pointer: int) -> int:
    regions, number = thread.batch.memory.regions, pointer >> REGION_BITS
    if number >= FIRST_ALLOCATION and number in regions and regions[number].name.endswith("malloc"):
        thread.batch.memory.heap_bytes -= regions.pop(number).data.nbytes
    elif pointer:
        deed, cure = "frees what malloc has not given", "Free each pointer from malloc once."
        raise thread.batch.fault("invalid operation", thread.lane, deed, cure)
    return 0


FUNCTIONS: dict[str, Callable[..., int]] = {
    "vprintf": _printf,
    "__assertfail": _assert,
    "malloc": _malloc,
    "free": _free,
}


def call(batch: Batch, name: str, arguments: Sequence[Slot], results: Sequence[Slot]) -> None:
    """For each active thread in turn."""
    base = batch.frame.base
    stacks = batch.local.stacks(base + batch.frame.code.local_bytes)
    active = np.broadcast_to(batch.lanes.mask, stacks.shape[:2])
    silent = name == "vprintf" and batch.launch.printout.full  # then one thread stands for all
    for at, size in results:
        batch.local.marks[active, base + at : base + at + size] = 0
    for row, column in [batch.lanes.first()] if silent else np.argwhere(active).tolist():
        frame = stacks[row, column, base:]
        values = [
            int.from_bytes(frame[at : at + size].tobytes(), "little") for at, size in arguments
        ]
        result = FUNCTIONS[name](_Thread(batch, (row, column)), *values)
        for at, size in results:
            frame[at : at + size] = list(result.to_bytes(size, "little"))
            if silent:
                stacks[active, base + at : base + at + size] = frame[at : at + size]
