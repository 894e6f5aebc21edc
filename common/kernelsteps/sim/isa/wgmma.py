"""wgmma. It computes at once, but its sums and its operands stay out of bounds until the wait."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kernelsteps.sim.arrays import CELLS, Array
from kernelsteps.sim.checks import unset, unset_memory
from kernelsteps.sim.checks.races import WARP_WIDE, Touch
from kernelsteps.sim.exec import fragments, registers
from kernelsteps.sim.exec.batch import Batch
from kernelsteps.sim.exec.decoder import OpcodeDecoder, instruction
from kernelsteps.sim.exec.lanes import WARP, Lanes
from kernelsteps.sim.exec.memory import GUARD_CURE, overrun
from kernelsteps.sim.exec.queues import InFlight
from kernelsteps.sim.exec.step import Action, Reader
from kernelsteps.sim.exec.tensor_map import swizzled
from kernelsteps.sim.faults import Unsupported
from kernelsteps.sim.isa import mma
from kernelsteps.sim.isa.warp import require_whole_warps
from kernelsteps.sim.ptx.types import PRED, U64, Type

_WARPS, _ROWS = 4, 64


@functools.lru_cache(maxsize=1024)
def _chunks(descriptor: int, rows: int, transposed: bool) -> Array:
    """The addresses of an operand's 16-byte chunks: as (rows, 2), or transposed (16, rows / 8)."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) * 16 for shift in (0, 16, 32))
    if descriptor >> 49 & 7:
        raise Unsupported("a wgmma descriptor with a base offset")
    span = (0, 128, 64, 32)[descriptor >> 62]
    line, chunk = np.ogrid[:16, : rows // 8] if transposed else np.ogrid[:rows, :2]
    if not span:  # blocks of 8 lines by one chunk, each of them contiguous
        down, across = (leading, stride) if transposed else (stride, leading)
        return start + line // 8 * down + line % 8 * 16 + chunk * across
    along = chunk * 16 // span * leading + chunk * 16 % span
    return swizzled(start + line // 8 * stride + line % 8 * span + along, span)


@dataclass(frozen=True)
class _Operand:
    """`rows` rows of A or columns of B, by 32 bytes of K, in shared memory."""

    descriptor: Reader
    kind: Type
    rows: int
    transposed: bool

    def _alike(self, batch: Batch, first: int) -> Iterator[tuple[slice, int]]:
        """The batch's rows in which this warpgroup is active, with their descriptor."""
        descriptors, mask = self.descriptor(batch), batch.lanes.mask[:, first]
        own = np.broadcast_to(descriptors[:, first % descriptors.shape[1]], batch.rows)
        if mask.all() and (own == own[0]).all():
            yield slice(None), int(own[0])
            return
        for row in np.flatnonzero(np.broadcast_to(mask, batch.rows)).tolist():
            yield slice(row, row + 1), int(own[row])

    def read(self, batch: Batch, first: int) -> Array:
        """For the warpgroup that starts at this thread, as (batch rows, rows, K)."""
        shared, layout = batch.shared, batch.shared.layout
        result = np.zeros((batch.rows, self.rows, 32 // self.kind.size), np.float32)
        for rows, descriptor in self._alike(batch, first):
            addresses = _chunks(descriptor, self.rows, self.transposed)
            if (outside := layout.room.take(addresses, mode="clip") < 16).any():
                span = layout.nearest(stray := int(addresses[outside][0]))
                deed = f"has wgmma read {overrun(stray - span.start, 16, span.size, span.name)}"
                raise batch.fault(
                    "access out of bounds", (rows.start or 0, first), deed, GUARD_CURE
                )
            offsets = addresses + first // batch.geometry.padded * layout.size
            if shared.races:  # each of the four warps must know the data to be there
                threads = first + np.arange(offsets.size) % _WARPS * WARP
                touch = Touch(rows, threads, offsets.reshape(-1), 16)
                shared.races.read(touch, WARP_WIDE, batch.clocks.agent(("wgmma", first)))
                unset_memory.require_shared_set(batch, touch)
            cells = shared.data.view(CELLS[16])[rows].take(offsets // 16, axis=1)
            values = fragments.factors(cells.view(self.kind.element), self.kind)
            result[rows] = values.swapaxes(1, 2) if self.transposed else values
        return result


def _warpgroups(batch: Batch, lanes: Lanes) -> list[int]:
    """The first thread of each."""
    leads = batch.geometry.thread[0] % (_WARPS * WARP) == 0
    return np.flatnonzero(lanes.mask.any(0) & leads).tolist()


def _multiply(decoder: OpcodeDecoder) -> Action:
    _, n, k = mma.shape(decoder)
    kind, a_type, b_type = (decoder.type(names) for names in (mma.SUMS, mma.INPUTS, mma.INPUTS))
    saturate, unit = bool(decoder.take("satfinite")), fragments.sum_unit(kind)
    d, a, b, keeps, *rest = decoder.expect(4, 8)
    flags = [decoder.literal(flag) for flag in rest]
    sign, transposes = flags[0] * flags[1] if flags else 1, [0, 0, *flags[2:]][-2:]
    right = _Operand(decoder.read(b, U64), b_type, n, bool(transposes[1]))
    held = (
        mma.matrix_reader(decoder, a, a_type, _ROWS // _WARPS, k) if isinstance(a, tuple) else None
    )
    left = None if held else _Operand(decoder.read(a, U64), a_type, _ROWS, bool(transposes[0]))
    adds, decoder.step.flops = decoder.read(keeps, PRED), 2 * _ROWS * n * k // (_WARPS * WARP)
    sums = [register for one in decoder.vector(d) if (register := decoder.register(one))]
    numbers = [decoder.source(register) for register in sums]
    writers = [registers.writer(decoder.destination(register)) for register in sums]

    inputs = [number for number in decoder.step.reads if number not in numbers]
    fragment = [
        decoder.symbols.register(r) for x in decoder.vector(a) if (r := decoder.register(x))
    ]

    def run(batch: Batch) -> None:
        if batch.launch.check:
            batch.wgmma_fences.require([*numbers, *(fragment if held else ())])
        if batch.unset:
            unset.require_set(batch, inputs, "multiplies")
            if adding_to := batch.lanes.only(adds(batch)):
                with batch.narrowed(adding_to):
                    unset.require_set(batch, numbers, "adds a product to")
            unset.overwrite(batch, numbers)
        product = np.zeros((batch.rows, batch.width // WARP, _ROWS // _WARPS, n), np.float32)
        for first in _warpgroups(batch, batch.lanes):
            warps = slice(first // WARP, first // WARP + _WARPS)
            if left:
                rows = left.read(batch, first).reshape(batch.rows, _WARPS, -1, k)
            elif held:
                rows = fragments.factors(held(batch)[:, warps], a_type)
            product[:, warps] = sign * rows @ right.read(batch, first).swapaxes(1, 2)[:, None]

        before = [InFlight.opened(batch.registers[number]) for number in numbers]
        words = [value.view(CELLS[4]) for value, _ in before]
        if not (adding := adds(batch)).all():
            words = [word * adding for word in words]
        addend = fragments.to_matrices(words, batch.width, kind, _ROWS // _WARPS, unit)
        total = fragments.summed(product, addend, kind, saturate)
        in_registers = {"A": (held(batch), a_type)} if held and batch.tracer else {}
        mma.trace(batch, {**in_registers, "C": (total, kind)}, _WARPS)
        after = fragments.to_registers(total, 4, unit)
        work = (
            *before[0][1],
            batch.products.begin(batch, functools.partial(_finish, batch, batch.clocks.now)),
        )
        for write, value in zip(writers, after, strict=True):
            write(batch, InFlight(batch, value, work))  # type: ignore[arg-type]

    return run


def _finish(batch: Batch, time: int, lanes: Lanes) -> None:
    warps = batch.warps_of(lanes)
    for first in _warpgroups(batch, lanes):
        own = (np.arange(warps.shape[1]) - first // WARP) // _WARPS == 0
        batch.clocks.learn(warps & own, batch.clocks.agent(("wgmma", first)), time)


def _commit(batch: Batch) -> None:
    batch.products.commit(batch.lanes)
    batch.wgmma_fences.end_group()


@instruction("tensor", "wgmma")
def _wgmma(decoder: OpcodeDecoder) -> Action | None:
    require_whole_warps(decoder, _WARPS)
    name = decoder.need("mma_async", "fence", "commit_group", "wait_group")
    if name == "mma_async":
        return _multiply(decoder)
    decoder.step.kind = "barrier"
    if name == "wait_group":
        newest = decoder.step.newest = decoder.literal(decoder.expect(1)[0])
        return lambda batch: batch.products.wait(batch.lanes, newest)
    return _commit if name == "commit_group" else lambda batch: batch.wgmma_fences.fence()
