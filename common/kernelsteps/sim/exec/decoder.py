"""Take one instruction apart. A modifier that its decoding leaves over is refused by name."""

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from kernelsteps.sim.arrays import UNSIGNED, Array, split
from kernelsteps.sim.exec import registers, special
from kernelsteps.sim.exec.batch import Batch
from kernelsteps.sim.exec.step import Action, Kind, Reader, Step, Writer
from kernelsteps.sim.faults import Unsupported
from kernelsteps.sim.ptx import operands
from kernelsteps.sim.ptx.operands import Address, Name, Operand
from kernelsteps.sim.ptx.parser import Variable
from kernelsteps.sim.ptx.types import PRED, S32, S64, TYPES, Type

if TYPE_CHECKING:
    from kernelsteps.sim.exec.program import Symbols

Decoding = Callable[["OpcodeDecoder"], Action | None]

# By mnemonic, and whether this is its form for floats.
INSTRUCTIONS: dict[tuple[str, bool], tuple[Kind, Decoding]] = {}
_DISCARDED = Name("_")


def instruction(kind: Kind, mnemonics: str) -> Callable[[Decoding], Decoding]:
    """Register a function that decodes these mnemonics, and returns what they do."""

    def register(decoding: Decoding) -> Decoding:
        for mnemonic in mnemonics.split():
            INSTRUCTIONS[mnemonic, kind == "float"] = kind, decoding
        return decoding

    return register


def constant(value: Array) -> Reader:
    """Reads the same for every thread."""
    return lambda batch: value


class OpcodeDecoder:
    """`step` is filled in as the modifiers and operands are consumed."""

    def __init__(self, step: Step, symbols: "Symbols") -> None:
        self.step, self.symbols, self.steps = step, symbols, [step]
        self.mnemonic, *self.modifiers = step.instruction.opcode.split(".")
        self.operands = operands.parse(step.instruction.operands)

    def decode(self) -> list[Step]:
        """The instruction's steps."""
        step = self.step
        floats = any(name in TYPES and TYPES[name].is_float for name in self.modifiers[-1:])
        known = INSTRUCTIONS.get((self.mnemonic, floats)) or INSTRUCTIONS.get(
            (self.mnemonic, False)
        )
        if not known:
            raise self.refusal()
        if step.instruction.guard:
            step.guard = self.read(operands.parse(step.instruction.guard)[0], PRED)
        step.kind = known[0]
        step.run = known[1](self)
        if self.modifiers:
            raise self.refusal(f"the modifier .{self.modifiers[0]} of")
        return self.steps

    def refusal(self, part: str = "the instruction") -> Unsupported:
        """Names the whole opcode."""
        return Unsupported(f"{part} `{self.step.instruction.opcode}`")

    def second_step(self) -> Step:
        """Begin the instruction's second half."""
        first = self.step
        self.step = Step(first.instruction, first.where, guard=first.guard, reads=[*first.reads])
        self.steps.append(self.step)
        return self.step

    def take(self, *choices: str) -> str:
        """Consume the first modifier that is one of these. Gives "" if there is none."""
        for modifier in self.modifiers:
            if modifier in choices:
                self.modifiers.remove(modifier)
                return modifier
        return ""

    def need(self, *choices: str) -> str:
        """Consume one of these modifiers, and refuse the instruction if it has none."""
        if not (found := self.take(*choices)):
            raise self.refusal()
        return found

    def ignore(self, hints: Iterable[str]) -> None:
        """Consume modifiers that change no result."""
        self.modifiers = [modifier for modifier in self.modifiers if modifier not in hints]

    def type(self, names: Iterable[str] = TYPES) -> Type:
        """Consume the next type, which must be one of these."""
        return TYPES[self.need(*names)]

    def expect(self, least: int, most: int = 0) -> tuple[Operand, ...]:
        """The operands, if there are that many."""
        if not least <= len(self.operands) <= (most or least):
            raise self.refusal(f"{len(self.operands)} operands for")
        return self.operands

    def literal(self, operand: Operand) -> int:
        """An operand that must be a number."""
        if not isinstance(operand, int):
            raise self.refusal("an operand that is not a number in")
        return operand

    def find(self, operand: Operand) -> Variable | int | None:
        """The variable or label that an operand names, if it names one."""
        return self.step.instruction.scope.find(operand.text) if isinstance(operand, Name) else None

    def register(self, operand: Operand) -> Variable | None:
        """The register that an operand names, if it names one."""
        found = self.find(operand)
        return found if isinstance(found, Variable) and found.space == "reg" else None

    def source(self, variable: Variable) -> int:
        """The number of a register that the step reads."""
        self.step.reads.append(self.symbols.register(variable))
        return self.step.reads[-1]

    def destination(self, variable: Variable) -> int:
        """The number of a register that the step writes."""
        self.step.writes.append(self.symbols.register(variable))
        return self.step.writes[-1]

    def read(self, operand: Operand, kind: Type) -> Reader:
        """An operand's values. The two halves of a packed type lie along a third axis."""
        whole = self._read(operand, kind.storage)
        return whole if kind.count == 1 else lambda batch: split(whole(batch), kind.element)

    def _read(self, operand: Operand, dtype: np.dtype[Any]) -> Reader:
        if isinstance(operand, int):
            return _integer(operand, dtype)
        if isinstance(operand, np.floating):
            return constant(_immediate(operand, dtype))
        if not isinstance(operand, Name):
            raise self.refusal("this form of operand in")
        if variable := self.register(operand):
            plain = registers.reader(self.source(variable), variable.size, dtype)
            if operand.negated:
                return lambda batch: ~plain(batch)
            if not operand.offset:
                return plain
            offset = _integer(operand.offset, dtype)
            return lambda batch: plain(batch) + offset(batch)
        value = special.reader(operand.text) or self.symbols.address(operand, self.find(operand))
        return lambda batch: value(batch).astype(dtype)

    def write(self, operand: Operand, kind: Type) -> Writer:
        """Takes values of this type. A wider register gets them extended."""
        if operand == _DISCARDED:
            return lambda batch, values: None
        if not (variable := self.register(operand)):
            raise self.refusal("this form of destination in")
        put = registers.writer(self.destination(variable))
        if variable.size > kind.size:
            narrow = kind.storage if kind.signed else UNSIGNED[kind.size]
            exact, wide = put, UNSIGNED[variable.size]

            def put(batch: Batch, values: Array) -> None:
                exact(batch, values.view(narrow).astype(wide))

        if kind.count == 1:
            return put
        return lambda batch, halves: put(
            batch, np.ascontiguousarray(halves).view(kind.storage)[..., 0]
        )

    def note_choice(self, value: Operand, predicate: Operand, when: bool) -> None:
        """The step's result depends on `value` only where the predicate is `when`."""
        taken, decider = self.register(value), self.register(predicate)
        if taken and decider:
            choice = {self.symbols.register(taken): (self.symbols.register(decider), when)}
            self.step.chooses = (self.step.chooses or {}) | choice

    def vector(self, operand: Operand) -> tuple[Operand, ...]:
        """The items in braces, or the one that stands without."""
        return operand if isinstance(operand, tuple) else (operand,)

    def address(self, operand: Operand) -> Reader:
        """What stands in square brackets, as int64."""
        if not isinstance(operand, Address):
            raise self.refusal("this form of address in")
        variable = self.register(operand.base)
        if variable:
            self.step.addresses.append(self.symbols.register(variable))
        if variable and variable.size == 4:  # signed, so that one below zero is seen to be
            short = self.read(operand.base, S32)
            return lambda batch: short(batch).astype(np.int64)
        return self.read(operand.base, S64)

    def compute(self, function: Callable[..., Array], result: Type, *inputs: Type) -> Action:
        """The usual form: the first operand becomes a function of the others."""
        target, *sources = self.expect(len(inputs) + 1)
        readers = [self.read(*pair) for pair in zip(sources, inputs, strict=True)]
        write = self.write(target, result)
        match readers:  # spelled out, because most of the time goes here
            case [a]:
                return lambda batch: write(batch, function(a(batch)))
            case [a, b]:
                return lambda batch: write(batch, function(a(batch), b(batch)))
            case [a, b, c]:
                return lambda batch: write(batch, function(a(batch), b(batch), c(batch)))
        return lambda batch: write(batch, function(*(read(batch) for read in readers)))


@functools.lru_cache(maxsize=4096)
def _integer(value: int, dtype: np.dtype[Any]) -> Reader:
    return constant(_immediate(value, dtype))


def _immediate(value: "int | np.floating[Any]", dtype: np.dtype[Any]) -> Array:
    if dtype.kind == "b":
        return np.array([[value != 0]])
    if isinstance(value, int):
        bits = np.array([[value % (1 << 8 * dtype.itemsize)]], UNSIGNED[dtype.itemsize])
        return bits.view(dtype)
    return np.array([[value]], f"f{dtype.itemsize}").view(dtype)
