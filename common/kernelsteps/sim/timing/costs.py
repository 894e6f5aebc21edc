"""What each instruction of SASS costs, as far as that does not depend on its addresses."""

import re
from typing import NamedTuple

from kernelsteps.sim.timing.machine_code import MachineInstruction
from kernelsteps.sim.timing.routes import CALL_INSTRUCTIONS
from kernelsteps.sim.timing.sm import WGMMA_BOARD, SCHEDULERS, Operation, Unit, Uses, Wait
from kernelsteps.sim.timing.speeds import Speeds

# These are the same on every card, and no probe measures them. All are in cycles.
JUMP = 8  # what a branch that is taken loses while the next instruction is fetched
QUEUE = 40  # of work that a unit's queue holds for a warp
TENSOR_QUEUE = 1e9
_ASIDE = 25  # the latency of an instruction that reads a special register, or votes

_FP32 = {"FFMA", "FMUL", "FADD"}
_HALF = {"HFMA2", "HMUL2", "HADD2"}
_MULTIPLY = {"IMAD", "IDP", "IMUL", "VIADD"}
_FP64 = {"DFMA", "DMUL", "DADD", "DSETP"}
_CONVERT = {"F2I", "I2F", "F2F", "FRND", "POPC", "FLO", "BREV"}
_INTEGER = re.compile(
    r"IADD|LOP|SHF|LEA|ISETP|FSETP|SEL|FSEL|MOV$|PRMT|\w+MNMX|IABS|PLOP|F2FP|I2FP|F2IP|HSET|CS2R|P2R|R2P"
)
_ELEMENT_BITS = {"TF32": 32, "S8": 8, "U8": 8, "E4M3": 8, "E5M2": 8}


class _Product(NamedTuple):
    columns: int
    flops: float  # of one warp, as a number of those in float16 that would take as long


def _product(one: MachineInstruction) -> _Product:
    shape, *types = one.opcode.split(".")[1:]
    if one.name.endswith("GMMA"):
        _, columns, _ = map(int, shape.split("x"))
        return _Product(columns, 2 * 16 * columns * 16)  # its depth is 32 bytes in every type
    sizes = re.fullmatch(r"(16|8)x?(8)x?(\d+)", shape)
    rows, columns, depth = map(int, sizes.groups()) if sizes else (16, 8, 16)
    bits = 64 * 4 if one.name == "DMMA" else min(_ELEMENT_BITS.get(name, 99) for name in types)
    return _Product(columns, 2 * rows * columns * depth * (16 if bits == 99 else bits) / 16)


def _pipe(one: MachineInstruction, speeds: Speeds) -> Uses:
    """That of an instruction whose latency is fixed."""
    if one.name in _FP32:
        return ((Unit.FP32, speeds.fp32_cycles),)
    if one.name in _HALF:
        return ((Unit.FP32, speeds.half_cycles),)
    if one.name in _MULTIPLY:
        return ((Unit.FP32, speeds.multiply_cycles / 2 * (2 if ".WIDE" in one.opcode else 1)),)
    if one.name in ("HMMA", "IMMA", "DMMA", "QMMA"):
        return ((Unit.TENSOR, _product(one).flops * SCHEDULERS / speeds.mma_flops),)
    if one.name in _FP64:
        return ((Unit.FP64, speeds.fp64_cycles),)
    return ((Unit.INTEGER, speeds.integer_cycles),) if _INTEGER.match(one.name) else ()


def _wgmma(plain: Operation, one: MachineInstruction, speeds: Speeds) -> Operation:
    """Each of the four warps does a quarter, and reads a quarter of the operands."""
    assert speeds.wgmma_flops and speeds.wgmma_latency is not None
    columns, flops = _product(one)
    rows = columns + (64 if re.match(r"R\w+, gdesc", one.operands) else 0)
    tensor = Unit.TENSOR, flops * SCHEDULERS / speeds.wgmma_flops
    shared = Unit.L1, rows * 32 / 128 / 4 * speeds.wavefront_cycles
    return plain._replace(
        kind=Wait.TENSOR,
        queued=() if one.operands.startswith("RZ") else (tensor, shared),
        latency=speeds.wgmma_latency,
        backlog=TENSOR_QUEUE,
        result_board=WGMMA_BOARD if "gsb" in one.operands else None,
    )


def operation(one: MachineInstruction, line: int, speeds: Speeds) -> Operation:
    """Accesses to memory and meetings are filled in later."""
    plain = Operation(
        line,
        one.stall,
        ((Unit.ISSUE, 1), *_pipe(one, speeds)),
        one.waits,
        backlog=QUEUE,
        result_board=one.result_board,
        operand_board=one.operand_board,
    )

    def later(kind: Wait, latency: float, unit: Unit, cycles: float) -> Operation:
        return plain._replace(kind=kind, queued=((unit, cycles),), latency=latency - cycles)

    match one.name:
        case "MUFU":
            return later(Wait.ARITHMETIC, speeds.sfu_latency, Unit.SFU, speeds.sfu_cycles)
        case name if name in _CONVERT:
            return later(Wait.ARITHMETIC, speeds.sfu_latency, Unit.SFU, speeds.convert_cycles)
        case name if name in _FP64 and one.result_board is not None:
            return plain._replace(kind=Wait.ARITHMETIC, latency=speeds.fp64_latency)
        case "SHFL" | "MATCH" | "REDUX" | "MOVM":
            return later(Wait.SHARED, speeds.shuffle_latency, Unit.L1, speeds.shuffle_cycles)
        case "LDC":
            return plain._replace(kind=Wait.CONSTANT, latency=speeds.constant_latency)
        case "HGMMA" | "IGMMA" | "QGMMA":
            return _wgmma(plain, one, speeds)
        case "DEPBAR" | "WARPGROUP" if found := re.match(r"(SB|gsb)(\d), (\w+)", one.operands):
            board = WGMMA_BOARD if found[1] == "gsb" else int(found[2])
            return plain._replace(leaves=(board, int(found[3], 16)))
        case "LDGDEPBAR":  # the end of a group of cp.async
            return plain._replace(kind=Wait.COPY)
        case "UTMACMDFLUSH":  # likewise of TMA's stores
            return plain._replace(kind=Wait.STORE, result_board=one.operand_board)
        case "MEMBAR" if ".CTA" not in one.opcode:
            return plain._replace(cycles=speeds.fence_latency)
        case "CALL" if "__internal" in one.operands:
            uses = (Unit.ISSUE, CALL_INSTRUCTIONS), (Unit.INTEGER, CALL_INSTRUCTIONS)
            return plain._replace(cycles=4 * CALL_INSTRUCTIONS, uses=uses)
    if one.result_board is not None:
        return plain._replace(kind=Wait.CONSTANT, latency=_ASIDE)
    return plain
