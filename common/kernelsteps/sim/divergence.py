"""Find a __syncthreads() that not all of a block's threads reach.

The hardware counts a thread that has exited as arrived, and does not care at which barrier the
others stand, so such a kernel often runs to its end. CUDA C++ allows only an early `return`.
"""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from kernelsteps.sim.faults import Fault, quoted
from kernelsteps.sim.lanes import Lanes
from kernelsteps.sim.step import Code, Step
from kernelsteps.sim.types import Array

if TYPE_CHECKING:
    from kernelsteps.sim.batch import Batch

CURE = (
    "Every thread of a block must reach the same __syncthreads(). Move it out of the condition or "
    "the loop that only some threads enter, and guard the work around it instead."
)
_SKIPS = "goes on to the end of the kernel without coming there."


def is_syncthreads(step: Step) -> bool:
    """As opposed to a barrier written in PTX, which follows PTX's rules."""
    instruction = step.instruction
    return instruction.opcode.startswith(("bar.sync", "bar.red")) and not instruction.handwritten


def _same_block(batch: "Batch", mask: Array) -> Array:
    """Every thread of the blocks that have one of these."""
    padded = batch.geometry.padded
    return mask.reshape(len(mask), -1, padded).any(2).repeat(padded, axis=1)


def _fault(batch: "Batch", barrier: Step, waiting: Lanes, others: Array, deed: str) -> Fault:
    row, column = waiting.first(_same_block(batch, others))
    start = column - column % batch.geometry.padded
    other = start + int(others[row % len(others), start:].argmax())
    return Fault(
        "divergent barrier",
        f"{batch.thread_name((row, column)).capitalize()} waits at{quoted(barrier.where)}"
        f"but {batch.thread_name((row, other), block=False)} {deed}",
        CURE,
    )


class Divergence:
    """What has to be known about one kernel's code."""

    def __init__(self, code: Code, texts: Mapping[str, Sequence[str]]) -> None:
        self._code, self._texts = code, texts

    @functools.cached_property
    def _may_return(self) -> bool:
        """In PTX a `return` looks like the end of an `if`, so the source has to tell."""
        steps = [step for block in self._code.blocks for step in block.steps]
        lines = [step.where[-1] for step in steps if step.where]
        if len({line.file for line in lines}) != 1 or any(
            step.instruction.opcode == "exit" for step in steps
        ):
            return True
        numbers = [line.number for line in lines]
        body = "\n".join(self._texts[lines[0].file][min(numbers) - 1 : max(numbers)])
        everything = "\n".join(line for text in self._texts.values() for line in text)
        macros = re.findall(r"#\s*define(?:.*\\\r?\n)*.*", everything)
        return any(re.search(r"\breturn\b", re.sub("//.*", "", text)) for text in (body, *macros))

    def check_arrival(self, batch: "Batch") -> None:
        """The active threads have come to a __syncthreads()."""
        if batch.exits and not self._may_return:
            gone = batch.present & ~batch.alive
            if waiting := batch.lanes.only(_same_block(batch, gone)):
                raise _fault(batch, batch.step, waiting, gone, _SKIPS)

    def check_others(self, batch: "Batch", step: Step, barrier: Step, waiting: Lanes) -> None:
        """The active threads are bound to come to `step`, while these wait at a __syncthreads()."""
        if is_syncthreads(step) and step.kind and step.where != barrier.where:
            deed = f"waits at another one:{quoted(step.where)}"
        elif step.jump and step.jump.kind == "exit" and not step.guard and not self._may_return:
            deed = _SKIPS
        else:
            return
        if held := waiting.only(~batch.barriers.passed(0) & _same_block(batch, batch.lanes.mask)):
            raise _fault(batch, barrier, held, batch.lanes.mask, deed)
