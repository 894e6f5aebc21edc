"""Find an answer that gives a few blocks or threads the work of all."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from kernelsteps.course.exercises.marks import blank
from kernelsteps.course.exercises.model import Case, Out, Workers
from kernelsteps.runtime.kernel import Kernel
from kernelsteps.sim.arrays import Array
from kernelsteps.sim.report import Report


def first_block_alone(kernel: Kernel, case: Case) -> tuple[Kernel, Case]:
    """A launch of one block, which is told the size of the whole grid. Only for the simulator."""
    sizes = dict(zip("xyz", (*case.grid, 1, 1), strict=False))
    ptx = re.sub(r"%nctaid\.([xyz])", lambda axis: str(sizes[axis[1]]), kernel.ptx)
    return replace(kernel, ptx=ptx), replace(case, grid=(1,))


def among_blocks(case: Case, arrays: Mapping[str, Array]) -> str:
    """Words for an unfair share, given the arrays as the first block alone has left them."""
    outputs = {name: out for name, out in case.arguments.items() if isinstance(out, Out)}
    total = sum(out.exact.size for out in outputs.values())
    written = 0
    for name, out in outputs.items():
        bits = f"u{arrays[name].itemsize}"
        written += int(np.count_nonzero(arrays[name].view(bits) != blank(out).view(bits)))
    # Along each axis, all blocks but the last have a whole tile.
    if 0 < written < total / math.prod(max(size - 1, 1) for size in case.grid):
        return ""
    return (
        f"With {case.label}, the first of {math.prod(case.grid)} blocks writes {written:,} of the "
        f"{total:,} results. Give each block its own share of them."
    )


def among_threads(workers: Workers, case: Case, report: Report) -> str:
    """Words for threads of the first block that stand by, if too many do."""
    stores = workers.access == "store"
    requests = [one for one in report.trace.requests if one.space == "global"]
    took_part = [one.offsets >= 0 for one in requests if one.writes == stores]
    busy, threads = np.count_nonzero(np.any(took_part, 0)), math.prod(case.block)
    if busy >= min(workers.least, threads):
        return ""
    deed = "store a result" if stores else "read an input"
    return f"Only {busy} of a block's {threads} threads {deed}. Share the work among all of them."
