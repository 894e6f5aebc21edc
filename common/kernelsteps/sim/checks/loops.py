"""Watch loops go round, to tell those that work from those that wait and those that are endless."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from kernelsteps.sim.arrays import UNSIGNED
from kernelsteps.sim.exec.batch import Batch
from kernelsteps.sim.exec.lanes import Lanes
from kernelsteps.sim.exec.step import Block
from kernelsteps.sim.faults import Fault


class _Turn(NamedTuple):
    """How things stood when a loop last went round."""

    lanes: Lanes
    events: int
    looks: int
    registers: list[Any]


def _alike(last: _Turn, turn: _Turn) -> bool:
    """Whether nothing at all has changed for these threads."""
    mask = turn.lanes.mask
    if last.events != turn.events:
        return False
    for old, new in zip(last.registers, turn.registers, strict=True):
        if old is not new:
            if not isinstance(old, np.ndarray) or not isinstance(new, np.ndarray):
                return False
            bits = UNSIGNED[new.itemsize]
            if ((old.view(bits) != new.view(bits)) & mask).any():
                return False
    return bool((last.lanes.mask == mask).all())


def _endless(batch: Batch, certain: bool) -> Fault:
    cure = "Check that the loop's condition can become false for every thread."
    if certain:
        deed = "goes round a loop in which nothing changes"
        cure += " To wait for another thread, read the flag as volatile, or with an atomic."
    else:
        deed = f"is still in a loop after {batch.launch.max_steps:,.0f} instructions"
        cure += (
            " If it only needs longer, raise the limit: pass `max_steps` to `simulate` or "
            "`use_backend`, or set KERNELSTEPS_MAX_STEPS."
        )
    return batch.fault("endless loop", batch.lanes.first(), deed, cure)


class Loops:
    """Those of one batch."""

    def __init__(self) -> None:
        self._turns: dict[Hashable, _Turn] = {}
        self.changes = 0  # turns that were not just like the one before

    def go_round(self, batch: Batch, loop: Hashable, head: Block) -> bool:
        """The active threads go back to `head`. True if they may be waiting for other threads."""
        registers = [batch.registers[number] for number in head.live]
        # A barrier can bring news only from threads that are somewhere else.
        everybody = batch.lanes.count == np.count_nonzero(batch.alive) * batch.rows // len(
            batch.alive
        )
        turn = _Turn(batch.lanes, batch.events - batch.meetings * everybody, batch.looks, registers)
        last, self._turns[loop] = self._turns.get(loop), turn
        if last is None or last.lanes.count != turn.lanes.count:
            looked = unchanged = False
        else:
            looked, unchanged = last.looks != turn.looks, _alike(last, turn)
        if batch.steps > batch.launch.max_steps or (unchanged and not looked):
            raise _endless(batch, certain=unchanged)
        self.changes += not unchanged
        return looked
