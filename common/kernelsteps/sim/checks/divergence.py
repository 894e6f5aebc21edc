"""Find a __syncthreads() that not all of a block's threads reach.

The hardware counts a thread that has exited as arrived, and does not care at which barrier the
others stand, so such a kernel often runs to its end. CUDA C++ allows only an early `return`.
"""

import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from kernelsteps.sim.arrays import Array
from kernelsteps.sim.comments import without_comments
from kernelsteps.sim.exec.lanes import Lanes
from kernelsteps.sim.exec.step import DecodedFunction, Step
from kernelsteps.sim.faults import Fault, SourceLine, quoted

if TYPE_CHECKING:
    from kernelsteps.sim.exec.batch import Batch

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

    def __init__(
        self, codes: Sequence[DecodedFunction], texts: Mapping[str, Sequence[str]]
    ) -> None:
        self._codes, self._texts = codes, texts
        self._may_return = functools.cache(self._returns)

    def _function_around(self, line: SourceLine) -> str:
        lines = self._texts[line.file]
        heads = [at for at, text in enumerate(lines) if re.search("__(device|global)__", text)]
        start = max((at for at in heads if at < line.number), default=0)
        end = min((at for at in heads if at >= line.number), default=len(lines))
        # Host code may follow it, with a `return` of its own.
        code = without_comments("\n".join(lines[start:end])).split("\n")
        depths = itertools.accumulate(text.count("{") - text.count("}") for text in code)
        closed = (
            at for at, depth in enumerate(depths) if start + at >= line.number - 1 and depth <= 0
        )
        return "\n".join(code[: next(closed, len(code)) + 1])

    def _returns(self, barrier: Step) -> bool:
        """In PTX a `return` looks like the end of an `if`, so the source has to tell."""
        entry, *called = ([step for b in code.blocks for step in b.steps] for code in self._codes)
        steps = [*entry, *(step for steps in called for step in steps)]
        if not barrier.where or any(step.instruction.opcode == "exit" for step in steps):
            return True
        # An inlined barrier names its callers. One in a function of its own could have any.
        lines = barrier.where
        if all(step.instruction is not barrier.instruction for step in entry):
            lines += tuple(line for step in steps if step.jump for line in step.where)
        everything = "\n".join(line for text in self._texts.values() for line in text)
        macros = re.findall(r"#\s*define(?:.*\\\r?\n)*.*", everything)
        code = "\n".join([*map(self._function_around, set(lines)), *macros])
        return bool(re.search(r"\breturn\b", without_comments(code)))

    def check_arrival(self, batch: "Batch") -> None:
        """The active threads have come to a __syncthreads()."""
        if batch.exits and not self._may_return(batch.step):
            gone = batch.present & ~batch.alive
            if waiting := batch.lanes.only(_same_block(batch, gone)):
                raise _fault(batch, batch.step, waiting, gone, _SKIPS)

    def check_others(self, batch: "Batch", step: Step, barrier: Step, waiting: Lanes) -> None:
        """The active threads are bound to come to `step`, while these wait at a __syncthreads()."""
        if is_syncthreads(step) and step.kind and step.where != barrier.where:
            deed = f"waits at another one:{quoted(step.where)}"
        elif (
            step.jump and step.jump.kind == "exit" and not (step.guard or self._may_return(barrier))
        ):
            deed = _SKIPS
        else:
            return
        if held := waiting.only(~batch.barriers.passed(0) & _same_block(batch, batch.lanes.mask)):
            raise _fault(batch, barrier, held, batch.lanes.mask, deed)
