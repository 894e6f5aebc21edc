"""Read and write registers. A register's array is never changed, only replaced."""

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from kernelsteps.sim.arrays import UNSIGNED, Array
from kernelsteps.sim.exec.queues import InFlight
from kernelsteps.sim.exec.step import Reader, Writer

if TYPE_CHECKING:
    from kernelsteps.sim.exec.batch import Batch


class _Blank:
    """A register that holds nothing. It reads as zero."""

    dtype = None

    def view(self, dtype: np.dtype[Any]) -> Array:
        return np.zeros((1, 1), dtype)


BLANK = _Blank()


# Steps share their readers and writers: making each its own would double the work of decoding.
@functools.cache
def reader(number: int, size: int, dtype: np.dtype[Any]) -> Reader:
    """The bits of a register of `size` bytes, or its lowest ones, as this type."""
    if size > dtype.itemsize:
        whole, part = reader(number, size, UNSIGNED[size]), UNSIGNED[dtype.itemsize]
        return lambda batch: whole(batch).astype(part).view(dtype)

    def read(batch: "Batch") -> Array:
        values: Array = batch.registers[number]
        return values if values.dtype is dtype else values.view(dtype)

    return read


@functools.cache
def writer(number: int) -> Writer:
    """Idle threads get arbitrary values, unless they may still need what they had."""

    def write(batch: "Batch", values: Array) -> None:
        if number in batch.keep:
            values = _merged(batch, values, batch.registers[number])
        batch.registers[number] = values

    return write


def _merged(batch: "Batch", new: Any, old: Any) -> Any:
    if old is BLANK or new is BLANK:
        return new if old is BLANK else old
    if isinstance(new, InFlight) or isinstance(old, InFlight):
        (new, new_work), (old, old_work) = InFlight.opened(new), InFlight.opened(old)
        work = tuple(dict.fromkeys(new_work + old_work))
        return InFlight(batch, _merged(batch, new, old), work)
    return np.where(batch.lanes.mask, new, old.view(new.dtype))
