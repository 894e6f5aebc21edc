"""Find the NaN that the compiler leaves of a sum that was never set.

Once it has unrolled the loop, it folds `unset + x` into a constant NaN, and warns of nothing. If
the source asks for no NaN, such a constant is read from a register that counts as unset.
"""

import functools
import re
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from kernelsteps.sim.arrays import UNSIGNED
from kernelsteps.sim.checks import unset
from kernelsteps.sim.comments import without_comments
from kernelsteps.sim.exec.batch import Batch
from kernelsteps.sim.exec.step import Step
from kernelsteps.sim.ptx.parser import Instruction, Scope, Variable

# As a float or a double, and as an integer with those bits. The maths library has other NaNs.
_SPELLINGS = {"0f7FC00000": 4, "2143289344": 4, "0d7FF8000000000000": 8, "9221120237041090560": 8}
_BITS = {4: 0x7FC00000, 8: 0x7FF8 << 48}
_CONSTANT = re.compile(rf"(?<![\w-])({'|'.join(_SPELLINGS)})\b")
_ASKS_FOR_NAN = re.compile(rf"(?<!is)nan(?![cot])|0x7fc0|0x7ff8|{'|'.join(_SPELLINGS)}", re.I)
_ARITHMETIC = ("add.", "sub.", "mul.", "fma.", "div.")
# A name that is declared without a value, and whose next mention is as in `sum[i] += x`.
_INDICES = r"(?:\s*\[[^\]]*\])*\s*"
_UNSET_SUM = re.compile(
    rf"[;{{}}]\s*(?!return\b)[\w:]+\s+(?:[^;(){{}}]*,\s*)?(\w+){_INDICES}(?=[;,])"
    rf"(?:(?!\b\1\b).)*[;{{}})]\s*\1{_INDICES}(?:[-+*/]=|=[^;=]*(?<![.>])\b\1\b)",
    re.DOTALL,
)
_ORIGIN = unset.REGISTER._replace(copied=False)


class FoldedSums:
    """Of a kernel with these source files. They are searched only if it has such a constant."""

    def __init__(self, sources: Iterable[str]) -> None:
        self._sources = sources

    @functools.cached_property
    def _evidence(self) -> tuple[bool, bool]:
        """Whether the source asks for a NaN, and whether it seems to have an unset sum."""
        code = [without_comments(text) for text in self._sources]
        return any(map(_ASKS_FOR_NAN.search, code)), any(map(_UNSET_SUM.search, code))

    def split(self, instruction: Instruction) -> tuple[Instruction, Variable] | None:
        """If it has such a NaN: the instruction with a new register for that, and the register."""
        if instruction.handwritten or not (found := _CONSTANT.search(instruction.operands)):
            return None
        asked, unset_sum = self._evidence
        # A NaN that is only moved may be meant, and spelled as 0.0 / 0.0 or in an option.
        computes = instruction.opcode.startswith(_ARITHMETIC) and found[0].startswith("0")
        if asked or not (computes or unset_sum):
            return None
        size = _SPELLINGS[found[0]]
        register = Variable("%folded", "reg", f"b{8 * size}", size, size)
        operands = re.sub(rf"\b{found[0]}\b", register.name, instruction.operands)
        scope = Scope(instruction.scope, {register.name: register})
        return replace(instruction, operands=operands, scope=scope), register


def filling(user: Step, number: int, size: int) -> Step:
    """The step that gives this register its NaN, ahead of its user. It is not counted."""
    value = np.array([[_BITS[size]]], UNSIGNED[size])

    def run(batch: Batch) -> None:
        batch.registers[number] = value
        if batch.launch.check:
            unset.introduce(batch, number, value, ~np.zeros_like(value), _ORIGIN)

    instruction = replace(user.instruction, guard="", opcode="mov", operands="")
    return Step(instruction, user.where, run=run, writes=[number])
