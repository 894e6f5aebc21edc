"""How profiles and estimates write their numbers, and name the parts of an SM."""

import math
import textwrap
from collections.abc import Iterator

from kernelsteps.bench.report.tables import Table
from kernelsteps.measure import occupancy
from kernelsteps.measure.occupancy import Occupancy
from kernelsteps.runtime.call import Launch
from kernelsteps.sim.printable import printable
from kernelsteps.sim.timing.sm import Unit, Wait

UNITS = {
    Unit.ISSUE: "instruction issue",
    Unit.FP32: "CUDA cores",
    Unit.MULTIPLY: "integer multipliers",
    Unit.INTEGER: "integer units",
    Unit.FP64: "float64 units",
    Unit.SFU: "special function units",
    Unit.TENSOR: "tensor cores",
    Unit.L1: "L1 and shared memory",
    Unit.CONSTANT: "constant cache",
    Unit.BARRIERS: "barrier unit",
    Unit.PORT: "the SM's link to L2",
    Unit.L2_READ: "L2, reading",
    Unit.L2_WRITE: "L2, writing",
    Unit.DRAM: "global memory",
}
# All but the first can follow "waiting for".
WAITS = {
    Wait.RUNNING: "running",
    Wait.TURN: "a busy unit",
    Wait.ARITHMETIC: "slow arithmetic",
    Wait.CONSTANT: "constant memory",
    Wait.SHARED: "shared memory",
    Wait.GLOBAL: "global memory",
    Wait.LOCAL: "local memory",
    Wait.COPY: "asynchronous copies",
    Wait.STORE: "stores",
    Wait.TENSOR: "the tensor cores",
    Wait.BARRIER: "a barrier",
    Wait.MBARRIER: "an mbarrier",
}
TRIFLE = 0.02  # a share that no table lists
_WIDTH = 100  # of a terminal's text
_LIMITS = {"threads": "its room for threads", "blocks": "its room for blocks"}


def state(wait: str) -> str:
    """What a warp does, from a name in WAITS."""
    return wait if wait == WAITS[Wait.RUNNING] else f"waiting for {wait}"


def number(value: float) -> str:
    """Three digits or so, and never an exponent."""
    if value >= 100 or value <= 0:
        return f"{value:,.0f}"
    return f"{value:.{min(2 - math.floor(math.log10(value)), 6)}f}"


def microseconds(seconds: float) -> str:
    """To three digits, which is more than an estimate knows."""
    return f"{number(float(f'{seconds * 1e6:.3g}'))} µs"


def several(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def paragraph(text: str, bullet: str = "") -> str:
    """For a terminal."""
    indent = " " * len(bullet)
    return printable(textwrap.fill(text, _WIDTH, initial_indent=bullet, subsequent_indent=indent))


def listing(table: Table) -> str:
    """A table for a terminal, without its header."""
    widths = [max(map(len, column)) for column in zip(*table.rows, strict=True)]
    rows = ("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in table.rows)
    return printable("\n".join([table.title, *rows, *table.notes]))


def footprint(launch: Launch, held: Occupancy) -> Iterator[tuple[str, str]]:
    """Rows on what a launch takes of the card."""
    used, threads = launch.kernel.resources, several(math.prod(launch.block), "thread")
    yield "Grid", f"{several(held.grid_blocks, 'block')} of {threads}"
    spills = f", and {used.spilled_bytes} bytes spilled" if used.spilled_bytes else ""
    yield "Registers a thread", f"{used.registers}{spills}"
    yield "Shared memory a block", f"{occupancy.shared_bytes(launch) / 1024:.1f} KB"
    limit = _LIMITS.get(held.limit, held.limit)
    yield (
        "Occupancy",
        f"{held.share:.0%}: {several(held.blocks, 'block')} an SM, limited by {limit}",
    )
    if held.waves < 1:
        yield "Occupancy with this grid", f"{held.warps / held.most_warps:.1%}"
