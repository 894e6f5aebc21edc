"""Branches, calls, and the ways in which a thread ends."""

from kernelsteps.sim.exec import builtins
from kernelsteps.sim.exec.batch import Batch
from kernelsteps.sim.exec.decoder import OpcodeDecoder, instruction
from kernelsteps.sim.exec.step import Action, Jump, Slot
from kernelsteps.sim.ptx.operands import Name, Operand
from kernelsteps.sim.ptx.parser import Variable
from kernelsteps.sim.ptx.types import S64, U32


def _label(decoder: OpcodeDecoder, operand: Operand) -> int:
    if not isinstance(index := decoder.find(operand), int):
        raise decoder.refusal("this form of label in")
    return index


@instruction("control", "bra")
def _branch(decoder: OpcodeDecoder) -> None:
    decoder.take("uni")
    decoder.step.jump = Jump("branch", (_label(decoder, decoder.expect(1)[0]),))


@instruction("control", "brx")
def _switch(decoder: OpcodeDecoder) -> None:
    decoder.need("idx")
    decoder.take("uni")
    index, table = decoder.expect(2)
    if not isinstance(labels := decoder.find(table), Variable):
        raise decoder.refusal("this form of label in")
    targets = tuple(_label(decoder, Name(name.strip())) for name in labels.initializer.split(","))
    decoder.step.jump = Jump("branch", targets, decoder.read(index, U32))


@instruction("control", "ret exit")
def _return(decoder: OpcodeDecoder) -> None:
    decoder.take("uni")
    ends = decoder.mnemonic == "exit" or decoder.symbols.function.is_kernel
    decoder.step.jump = Jump("exit" if ends else "return")


def _slots(decoder: OpcodeDecoder, listed: Operand) -> tuple[Slot, ...]:
    variables, offsets = map(decoder.find, decoder.vector(listed)), decoder.symbols.in_frame
    slots = tuple(
        (offsets[v], v.size) for v in variables if isinstance(v, Variable) and v in offsets
    )
    if len(slots) != len(decoder.vector(listed)):
        raise decoder.refusal("arguments in registers for")
    return slots


@instruction("control", "call")
def _call(decoder: OpcodeDecoder) -> Action | None:
    decoder.take("uni")
    operands = decoder.expect(1, 4)
    taken, callee, given = (*([] if isinstance(operands[0], tuple) else [()]), *operands, ())[:3]
    arguments, results = _slots(decoder, given), _slots(decoder, taken)
    if isinstance(callee, Name) and callee.text in builtins.FUNCTIONS:
        return lambda batch: builtins.call(batch, callee.text, arguments, results)
    decoder.step.jump = Jump("call", (), decoder.read(callee, S64), arguments, results)
    return None


@instruction("control", "trap brkpt")
def _trap(decoder: OpcodeDecoder) -> Action:
    def run(batch: Batch) -> None:
        cure = "The kernel stops itself here: see which condition leads to this line."
        raise batch.fault("failed assertion", batch.lanes.first(), "executes a trap", cure)

    return run


@instruction("control", "nanosleep")
def _sleep(decoder: OpcodeDecoder) -> Action:
    decoder.need("u32")
    return Batch.look


@instruction("control", "griddepcontrol")
def _dependent_launch(decoder: OpcodeDecoder) -> Action:
    if decoder.need("wait", "launch_dependents") == "wait":
        return lambda batch: batch.launch.overlap.wait(batch)
    return lambda batch: batch.launch.overlap.let_next_start()


@instruction("control", "setmaxnreg")
def _nothing(decoder: OpcodeDecoder) -> None:
    """Registers never run short here."""
    decoder.ignore(("inc", "dec", "sync", "aligned", "u32"))
