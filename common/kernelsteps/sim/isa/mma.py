"""mma, and the instructions that move its fragments: ldmatrix, stmatrix and movmatrix."""

import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from kernelsteps.sim.arrays import CELLS, Array, split
from kernelsteps.sim.checks.races import WARP_WIDE
from kernelsteps.sim.exec import access, fragments
from kernelsteps.sim.exec.batch import Batch
from kernelsteps.sim.exec.decoder import OpcodeDecoder, instruction
from kernelsteps.sim.exec.lanes import WARP, Lanes, by_warp
from kernelsteps.sim.exec.step import Action
from kernelsteps.sim.isa.loads import space_of
from kernelsteps.sim.isa.warp import require_whole_warps
from kernelsteps.sim.ptx.operands import Operand
from kernelsteps.sim.ptx.types import B32, TYPES, Type
from kernelsteps.sim.trace import Fragment

INPUTS = ("f16", "bf16", "tf32", "f64", "s8", "u8", "e4m3", "e5m2")
SUMS = ("f16", "f32", "f64", "s32")


def shape(decoder: OpcodeDecoder) -> tuple[int, int, int]:
    """Consume a modifier such as m16n8k16."""
    name = decoder.need(*filter(re.compile(r"m\d+n\d+k\d+").fullmatch, decoder.modifiers))
    m, n, k = map(int, re.findall(r"\d+", name))
    return m, n, k


def register_type(kind: Type) -> Type:
    """Of the registers that hold elements of this type."""
    return TYPES[f"b{max(kind.bits, 32)}"]


def matrix_reader(
    decoder: OpcodeDecoder, operand: Operand, kind: Type, rows: int, columns: int, unit: int = 1
) -> Callable[[Batch], Array]:
    """Each warp's matrix. Registers beyond those that it fills are copies, and are ignored."""
    word = register_type(kind)
    needed = rows * columns * kind.size // (WARP * word.size)
    if needed < 1 or columns * kind.size % (4 * word.size) or len(decoder.vector(operand)) < needed:
        raise decoder.refusal("the shape of")
    readers = [decoder.read(one, word) for one in decoder.vector(operand)[:needed]]
    return lambda batch: fragments.to_matrices(
        [read(batch) for read in readers], batch.width, kind, rows, unit
    )


def matrix_writer(
    decoder: OpcodeDecoder, operand: Operand, kind: Type, unit: int = 1
) -> Callable[[Batch, Array], None]:
    """A function that writes a fragment's values into the operand's registers."""
    word = register_type(kind)
    writers = [decoder.write(one, word) for one in decoder.vector(operand)]

    def write(batch: Batch, matrices: Array) -> None:
        registers = fragments.to_registers(matrices, word.size, unit)
        for index, put in enumerate(writers):
            put(batch, registers[index % len(registers)])

    return write


def trace(batch: Batch, operands: Mapping[str, tuple[Array, Type]], warps: int = 1) -> None:
    """Note the first active warps' operands, each given as (batch rows, warps, rows, columns)."""
    if batch.tracer and batch.tracer.is_new("product"):
        first, found = batch.lanes.first()[1] // WARP, {}
        for name, (matrices, kind) in operands.items():
            lanes = fragments.holders(matrices.shape[2:], kind, sums=name == "C")
            holders = np.concatenate([lanes + WARP * warp for warp in range(warps)])
            found[name] = Fragment(holders, np.concatenate(matrices[0, first : first + warps]))
        batch.tracer.product(found)


def product(decoder: OpcodeDecoder, sizes: tuple[int, int, int], types: Sequence[Type]) -> Action:
    """D = A * B + C, with the operands and their types in that order."""
    (m, n, k), (d_type, a_type, b_type, c_type) = sizes, types
    d, a, b, c = decoder.expect(4)
    left, right = matrix_reader(decoder, a, a_type, m, k), matrix_reader(decoder, b, b_type, n, k)
    addend = matrix_reader(decoder, c, c_type, m, n, fragments.sum_unit(c_type))
    write = matrix_writer(decoder, d, d_type, fragments.sum_unit(d_type))
    saturate = not d_type.is_float and bool(decoder.take("satfinite"))
    decoder.take("rn")
    decoder.step.flops = 2 * m * n * k // WARP

    def run(batch: Batch) -> None:
        a, b = fragments.factors(left(batch), a_type), fragments.factors(right(batch), b_type)
        sums = fragments.summed(a @ b.swapaxes(2, 3), addend(batch), d_type, saturate)
        if decoder.mnemonic == "mma":  # WMMA's layout is not the hardware's
            trace(batch, {"A": (a, a_type), "B": (b, b_type), "C": (sums, d_type)})
        write(batch, sums)

    return run


@instruction("tensor", "mma")
def _mma(decoder: OpcodeDecoder) -> Action:
    require_whole_warps(decoder)
    decoder.need("row")
    decoder.need("col")
    return product(decoder, shape(decoder), [decoder.type(x) for x in (SUMS, INPUTS, INPUTS, SUMS)])


def _transposed(words: Array) -> Array:
    """Matrices of 8 x 8 halves, each given as 32 words along the last axis."""
    halves = np.ascontiguousarray(words).view(np.uint16).reshape(*words.shape[:-1], 8, 8)
    return np.ascontiguousarray(halves.swapaxes(-1, -2)).view(np.uint32).reshape(words.shape)


def first_lanes(batch: Batch, count: int) -> Lanes:
    """Of each active warp."""
    return batch.lanes.only(batch.geometry.lane < count) or batch.lanes


@instruction("memory", "ldmatrix stmatrix")
def _move_matrices(decoder: OpcodeDecoder) -> Action:
    """Lane l names row l % 8 of matrix l / 8."""
    require_whole_warps(decoder)
    decoder.need("m8n8")
    decoder.need("b16")
    count, transpose = int(decoder.need("x1", "x2", "x4")[1]), decoder.take("trans")
    loads = decoder.mnemonic == "ldmatrix"
    vector, place = decoder.expect(2)[:: 1 if loads else -1]
    space, address = space_of(decoder, place), decoder.address(place)
    writers = [decoder.write(one, B32) for one in decoder.vector(vector) if loads]
    readers = [decoder.read(one, B32) for one in decoder.vector(vector) if not loads]

    def load(batch: Batch) -> None:
        with batch.narrowed(first_lanes(batch, 8 * count)):
            rows = access.load(batch, space, address(batch), 16, WARP_WIDE)
        words = split(by_warp(rows, batch.width), B32.element).reshape(len(rows), -1, 4, WARP)
        words = _transposed(words) if transpose else words
        for index, write in enumerate(writers):
            write(batch, words[:, :, index].reshape(len(rows), -1))

    def store(batch: Batch) -> None:
        words = np.zeros((batch.rows, batch.width // WARP, 4, WARP), np.uint32)
        for index, read in enumerate(readers):
            words[:, :, index] = by_warp(read(batch), batch.width)
        rows = (_transposed(words) if transpose else words).reshape(batch.rows, -1).view(CELLS[16])
        with batch.narrowed(first_lanes(batch, 8 * count)):
            access.store(batch, space, address(batch), rows, WARP_WIDE)

    return load if loads else store


@instruction("warp", "movmatrix")
def _transpose(decoder: OpcodeDecoder) -> Action:
    require_whole_warps(decoder)
    for modifier in ("m8n8", "trans", "b16"):
        decoder.need(modifier)
    target, source = decoder.expect(2)
    read, write = decoder.read(source, B32), decoder.write(target, B32)
    return lambda batch: write(
        batch, _transposed(by_warp(read(batch), batch.width)).reshape(-1, batch.width)
    )
