"""WMMA. Its fragments' layout is unspecified, so they get mma's, and move in 16-byte chunks."""

from collections.abc import Iterator

import numpy as np

from kernelsteps.sim.arrays import CELLS, Array
from kernelsteps.sim.checks.races import WARP_WIDE
from kernelsteps.sim.exec import access, fragments
from kernelsteps.sim.exec.batch import Batch
from kernelsteps.sim.exec.decoder import OpcodeDecoder, instruction
from kernelsteps.sim.exec.lanes import WARP, by_warp
from kernelsteps.sim.exec.step import Action
from kernelsteps.sim.isa import mma
from kernelsteps.sim.isa.loads import space_of
from kernelsteps.sim.isa.warp import require_whole_warps
from kernelsteps.sim.ptx.types import S32, TYPES


def _move(decoder: OpcodeDecoder, loads: bool) -> Action:
    which, (m, n, k) = decoder.need("a", "b", "c", "d"), mma.shape(decoder)
    rows, columns = {"a": (m, k), "b": (n, k)}.get(which, (m, n))  # B's fragment is its transpose's
    as_held = (decoder.need("row", "col") == "row") != (which == "b")
    lines, length = (rows, columns) if as_held else (columns, rows)  # as it lies in memory
    kind = decoder.type((*mma.INPUTS, *mma.SUMS))
    unit = fragments.sum_unit(kind) if which in "cd" else 1
    vector, place = decoder.expect(2, 3)[:2][:: 1 if loads else -1]
    space, address = space_of(decoder, place), decoder.address(place)
    stride = decoder.read((*decoder.operands[2:], length)[0], S32)
    width = min(16, length * kind.size)
    across = length * kind.size // width

    def passes(batch: Batch) -> Iterator[tuple[slice, Array]]:
        """Neighbouring lanes take neighbouring lines, as with ldmatrix."""
        start, pitch = address(batch), stride(batch).astype(np.int64) * kind.size
        for first in range(0, lines * across, WARP):
            chunk, count = first + batch.geometry.lane, min(WARP, lines * across - first)
            with batch.narrowed(mma.first_lanes(batch, count)):
                yield (
                    slice(first, first + count),
                    start + chunk % lines * pitch + chunk // lines * width,
                )

    if loads:
        write = mma.matrix_writer(decoder, vector, kind, unit)

        def load(batch: Batch) -> None:
            chunks = np.empty((batch.rows, batch.width // WARP, across * lines), CELLS[width])
            for part, addresses in passes(batch):
                cells = by_warp(access.load(batch, space, addresses, width, WARP_WIDE), batch.width)
                chunks[..., part] = cells[..., : part.stop - part.start]
            stored = (
                chunks.reshape(batch.rows, -1, across, lines)
                .swapaxes(2, 3)
                .copy()
                .view(kind.element)
            )
            write(batch, stored if as_held else stored.swapaxes(2, 3))

        return load

    decoder.step.writes_global = space != "shared"
    read = mma.matrix_reader(decoder, vector, kind, rows, columns, unit)

    def store(batch: Batch) -> None:
        stored = np.ascontiguousarray(read(batch) if as_held else read(batch).swapaxes(2, 3))
        chunks = stored.view(CELLS[width]).swapaxes(2, 3).reshape(*stored.shape[:2], -1)
        for part, addresses in passes(batch):
            access.store(
                batch, space, addresses, chunks[..., part].reshape(len(chunks), -1), WARP_WIDE
            )

    return store


@instruction("tensor", "wmma")
def _wmma(decoder: OpcodeDecoder) -> Action:
    require_whole_warps(decoder)
    if (name := decoder.need("load", "store", "mma")) != "mma":
        decoder.step.kind = "memory"
        return _move(decoder, loads=name == "load")
    decoder.ignore(("row", "col"))
    sizes, types = mma.shape(decoder), []
    while kind := decoder.take(*mma.INPUTS, *mma.SUMS):
        types.append(TYPES[kind])
    if len(types) == 2 and sizes[2] == 16 and types[0].is_float:  # half inputs go without saying
        types[1:1] = TYPES["f16"], TYPES["f16"]
    if len(types) != 4:
        raise decoder.refusal()
    return mma.product(decoder, sizes, types)
