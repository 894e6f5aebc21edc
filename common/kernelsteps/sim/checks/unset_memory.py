"""Unset values in local and shared memory. Each byte has a mark: 0, or its origin's number.

Garbage may be staged in either, as a ragged tile's tail is. Only global memory must not get any.
"""

from typing import TYPE_CHECKING

import numpy as np

from kernelsteps.sim.arrays import CELLS, UNSIGNED, Array, join, split
from kernelsteps.sim.checks import unset
from kernelsteps.sim.checks.races import UNWRITTEN_CURE, Touch
from kernelsteps.sim.exec.lanes import Lanes, at
from kernelsteps.sim.exec.memory import POISON

if TYPE_CHECKING:
    from kernelsteps.sim.exec.batch import Batch


def _origin(batch: "Batch", mark: int) -> unset.Origin:
    return unset.LOCAL_MEMORY if mark == POISON else batch.origins[mark - 1]


def _mark(batch: "Batch", origin: unset.Origin) -> int:
    if origin not in batch.origins and len(batch.origins) < POISON - 1:
        batch.origins.append(origin)
    return batch.origins.index(origin) + 1 if origin in batch.origins else POISON


def stored_marks(batch: "Batch", width: int) -> Array | None:
    """For the active threads' `st`: cells of marks, unless it stores no unset register."""
    stored = batch.step.stored
    if not batch.unset or batch.unset.keys().isdisjoint(stored):
        return None
    part = UNSIGNED[width // len(stored)]
    parts = [np.zeros((1, 1), part)] * len(stored)
    for index, number in enumerate(stored):
        if twins := batch.unset.get(number):
            flipped = split(np.bitwise_or.reduce(twins.flips).astype(part), CELLS[1]) != 0
            parts[index] = (flipped * np.uint8(_mark(batch, twins.origin))).view(part)[..., 0]
    return join(parts, CELLS[width])


def require_result_set(batch: "Batch", width: int) -> None:
    """For an `st` to global memory. A struct's padding may go along with its members."""
    if (cells := stored_marks(batch, width)) is None:
        return
    marks = split(cells, CELLS[1])
    may_be_padding = (marks.min(-1) == 0) | (width == 1 or batch.step.in_pieces)
    for mark in np.unique(marks[marks != 0]).tolist():
        origin = _origin(batch, mark)
        wrong = (marks == mark).max(-1) & ~(may_be_padding & origin.copied)
        if lanes := batch.lanes.only(wrong):
            raise unset.fault(batch, lanes, origin, "stores")


def note_load(batch: "Batch", values: Array, cells: Array) -> None:
    """For an `ld` of these values, which have these cells of marks."""
    marks = split(cells, CELLS[1]) * batch.lanes.mask[..., None]
    if marks.any():
        _load_garbage(batch, values, marks != 0, _origin(batch, int(marks.max())))


def note_unwritten(batch: "Batch", values: Array, offsets: Array, readers: Lanes) -> None:
    """For an `ld` of these values, in which the `readers` get unwritten shared memory."""
    place = batch.shared.layout.describe(at(offsets, readers.first()))
    words = f"shared memory such as {place}, which nothing has written and which is read"
    origin = unset.Origin(words, UNWRITTEN_CURE, None, False, "read of unwritten shared memory")
    _load_garbage(batch, values, readers.mask[..., None].repeat(values.itemsize, -1), origin)


def _load_garbage(batch: "Batch", values: Array, in_bytes: Array, origin: unset.Origin) -> None:
    loaded = batch.step.loaded
    part = UNSIGNED[values.itemsize // len(loaded)]
    masks = (in_bytes * np.uint8(0xFF)).view(part)
    for index, (number, size) in enumerate(loaded):
        if size:
            value, mask = (
                x[..., index].astype(UNSIGNED[size]) for x in (split(values, part), masks)
            )
            unset.introduce(batch, number, value, mask, origin)


def _bytes_of(touch: Touch) -> tuple[Array | slice, Array]:
    rows = touch.rows if isinstance(touch.rows, slice) else touch.rows[:, None]
    return rows, touch.offsets[:, None] + np.arange(touch.width)


def require_shared_set(batch: "Batch", touch: Touch) -> None:
    """For a read of shared memory that is not an `ld`, and so cannot be followed."""
    if batch.shared.marks is not None and (mark := batch.shared.marks[_bytes_of(touch)].max()):
        raise unset.fault(batch, batch.lanes, _origin(batch, int(mark)), "takes from shared memory")


def clear_shared(batch: "Batch", touch: Touch) -> None:
    """A copy overwrites these bytes."""
    if batch.shared.marks is not None:
        batch.shared.marks[_bytes_of(touch)] = 0
