"""What to try next, read from a kernel's counts. A rule names the step that teaches its cure."""

import collections
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath

from kernelsteps.bench.ceilings import Ceilings
from kernelsteps.bench.work import Work, asked_bytes, conflicts, shared_passes
from kernelsteps.measure.occupancy import WARP, Occupancy
from kernelsteps.profiling.bottleneck import COVERING_WARPS, Bottleneck, Unit
from kernelsteps.runtime.dtypes import FLOAT32
from kernelsteps.runtime.kernel import Kernel
from kernelsteps.sim.ptx import parser
from kernelsteps.sim.timing.counting import SECTOR_BYTES

WORTHWHILE = 0.2  # of the kernel's time: a waste below that is not mentioned
NEAR_THE_TOP = 0.85
LEAN = 1.25  # instructions for each multiply-add, below which there are few left to save
MOST_LINES = 3  # that one rule names

_ACCESS = re.compile(r"(ld|st)\.(?!.*(?:shared|param|local|const)).*?(?:v(\d)\.)?[bufs](\d+)$")


@dataclass(frozen=True)
class Advice:
    """One thing to try, and the number and text of each line that it is about."""

    topic: str
    text: str
    lines: tuple[tuple[int, str], ...] = ()


_LOAD_AHEAD = Advice(
    "asynchronous copies",
    "Load ahead. It has no asynchronous copies, so a block stands still while its tile "
    "arrives. Fetch the next one during the arithmetic: into registers (step 2), or from "
    "SM80 on with cp.async (step 7).",
)


def _worst(costs: Mapping[int, float]) -> list[int]:
    """The lines that cost the most, but none that is a trifle beside the first."""
    lines = sorted(costs, key=costs.__getitem__, reverse=True)[:MOST_LINES]
    return [line for line in lines if costs[line] >= costs[lines[0]] / 4]


def _widths(kernel: Kernel) -> Mapping[tuple[int, str], int]:
    """The most bytes that a lane moves at once, for each line's global "load" and "store"."""
    module, own = parser.parse(kernel.ptx), PurePath(next(iter(kernel.sources))).name
    widths: dict[tuple[int, str], int] = collections.defaultdict(int)
    for one in (one for function in module.functions.values() for one in function.instructions):
        lines = (n for file, n in one.positions if PurePath(module.files.get(file, "")).name == own)
        if match := _ACCESS.match(one.opcode):
            load, width = match[1] == "ld", int(match[2] or 1) * int(match[3]) // 8
        elif one.opcode.startswith(("cp.async.c", "wmma.load", "wmma.store")):
            load, width = "store" not in one.opcode, 16
        else:
            continue
        key = next(lines, 0), "load" if load else "store"
        widths[key] = max(widths[key], width)
    return dict(widths)


@dataclass(frozen=True)
class _Evidence:
    work: Work
    occupancy: Occupancy
    ceilings: Ceilings
    verdict: Bottleneck

    @cached_property
    def widths(self) -> Mapping[tuple[int, str], int]:
        return _widths(self.work.launch.kernel)

    @property
    def is_near_the_top(self) -> bool:
        """Of the only limits that no kernel can avoid: the problem's arithmetic, and its bytes."""
        needed = (
            self.work.flops and self.work.flops / self.ceilings.roof(self.work.arithmetic).flops
        )
        least = max(needed, self.verdict.floors.get(Unit.GLOBAL, 0))
        return not self.verdict.waits and least >= NEAR_THE_TOP * self.verdict.seconds

    @property
    def stops_for_tiles(self) -> bool:
        """Whether it multiplies one tile and then loads another, without asynchronous copies."""
        done = iter(event.activity for event in self.work.report.trace.events)
        order = ("stash",), ("fma", "mma", "wgmma"), ("load",), ("stash",)
        loops = all(any(activity in wanted for activity in done) for wanted in order)
        return loops and not self.work.asynchronous

    def matters(self, seconds: float) -> bool:
        return seconds >= WORTHWHILE * self.verdict.seconds

    def at(self, lines: Sequence[int], topic: str, text: str) -> Advice:
        source = self.work.report.source
        return Advice(topic, text, tuple((line, source[line]) for line in lines if line))


def _tiny(seen: _Evidence) -> Iterator[Advice]:
    if seen.verdict.waits and seen.verdict.is_tiny:
        yield Advice(
            "size",
            "Give it more to do. Starting a kernel takes longer than all this work, so profile a "
            "larger problem, or fuse the kernel with its neighbour.",
        )


def _few_blocks(seen: _Evidence) -> Iterator[Advice]:
    held = seen.occupancy
    blocks, sms = held.grid_blocks, held.multiprocessors
    if held.balance < 0.75 and blocks < sms:
        yield Advice(
            "blocks",
            f"Launch more blocks. The grid has {blocks} for {sms} SMs, so {sms - blocks} SMs do "
            "nothing. Use smaller tiles, or divide the sum among blocks.",
        )
    elif held.balance < 0.75:
        yield Advice(
            "blocks",
            f"Even out the blocks. {blocks} do not divide among {sms} SMs, so most stand idle "
            "while the last ones run. Try another size of tile.",
        )
    elif seen.verdict.waits and held.waves < 0.5 and held.warps < COVERING_WARPS:
        yield Advice(
            "threads",
            f"Launch more threads. An SM gets {held.warps:.1f} warps where it has room for "
            f"{held.blocks * held.block_warps}, so nobody works while they wait. Let several "
            "threads share each sum (step 4).",
        )


def _uncoalesced(seen: _Evidence) -> Iterator[Advice]:
    for access in ("load", "store"):
        wasted, costs = {}, {}
        for line, counts in seen.work.report.lines.items():
            width, requests = seen.widths.get((line, access)), counts[f"global_{access}_requests"]
            if width and requests:
                each = counts[f"global_{access}_sectors"] / requests
                needed = width * WARP // SECTOR_BYTES
                if each >= 1.75 * max(needed, 2):  # a row that starts off a sector is no mistake
                    wasted[line], costs[line] = (each - needed) * requests, (each, needed)
        # Where nothing is fetched twice, a sector's unused bytes come all the way from memory.
        cached = asked_bytes(seen.work.counters) > seen.work.array_bytes
        rate = seen.ceilings.l2_bandwidth if cached else seen.ceilings.bandwidth
        if seen.matters(SECTOR_BYTES * sum(wasted.values()) / rate):
            lines = _worst(wasted)
            each, needed = costs[lines[0]]
            yield seen.at(
                lines,
                "coalescing",
                f"Coalesce the {access}s. A request touches {each:.3g} sectors on average, and its "
                f"bytes would fit in {needed}. Give neighbouring lanes neighbouring addresses "
                "(step 1).",
            )


def _conflicts(seen: _Evidence) -> Iterator[Advice]:
    counted = seen.work.report.lines
    if seen.matters(conflicts(seen.work.counters) / seen.ceilings.shared_passes):
        lines = _worst({line: conflicts(counts) for line, counts in counted.items()})
        passes = sum(shared_passes(counted[line]) for line in lines)
        needed = passes - sum(conflicts(counted[line]) for line in lines)
        yield seen.at(
            lines,
            "bank conflicts",
            f"Remove the bank conflicts. Shared memory takes {passes / needed:.3g} times the "
            "passes that these accesses need. Pad the rows (step 2), or swizzle them (step 3).",
        )


def _local_memory(seen: _Evidence) -> Iterator[Advice]:
    used = seen.work.launch.kernel.resources
    if used.spilled_bytes:
        yield Advice(
            "spills",
            f"Stop the spills. Each thread keeps {used.spilled_bytes} bytes in memory for want of "
            "registers. Give it less to hold, or loosen __launch_bounds__.",
        )
    elif used.local_bytes and seen.work.has(r"ld\.local"):
        yield Advice(
            "local memory",
            f"Keep arrays in registers. {used.local_bytes} bytes of each thread's are in memory, "
            "as happens when an index is not a constant. Unroll the loops over them.",
        )


def _atomics(seen: _Evidence) -> Iterator[Advice]:
    lines = seen.work.report.lines
    line = max(lines, key=lambda number: lines[number].global_atomic_requests)
    warps = seen.occupancy.grid_blocks * seen.occupancy.block_warps
    if lines[line].global_atomic_requests >= warps and not seen.verdict.is_tiny:
        yield seen.at(
            [line],
            "atomics",
            "Use fewer atomics. Every warp has some, and those to one address take turns, which "
            "no count here shows. Reduce within the block first (step 2).",
        )


def _reuse(seen: _Evidence) -> Iterator[Advice]:
    counters = seen.work.counters
    times = asked_bytes(counters) / max(seen.work.array_bytes, 1)
    if seen.verdict.limit in (Unit.L1, Unit.L2) and times >= 2:
        cure = (
            "Use larger tiles, so that each byte serves more arithmetic."
            if shared_passes(counters) or seen.work.asynchronous
            else "Let a block load a tile once, into shared memory (step 2)."
        )
        text = f"Fetch less. It asks for {times:,.0f} times the bytes that its arrays hold. {cure}"
        yield Advice("reuse", text)
    if seen.verdict.limit is Unit.SHARED and conflicts(counters) < shared_passes(counters) / 2:
        lines = seen.work.report.lines
        cure = (
            "Give each warp a larger tile (step 3), or on Hopper let wgmma read it (step 7)."
            if counters.tensor_flops
            else "Give each thread more results, so that a value in a register serves several, "
            "and read 16 bytes at a time (step 2)."
        )
        busiest = max(lines, key=lambda number: shared_passes(lines[number]))
        yield seen.at([busiest], "register tiles", f"Read shared memory less often. {cure}")


def _divergence(seen: _Evidence) -> Iterator[Advice]:
    lanes = seen.work.counters.active_lanes / seen.work.counters.instructions
    if lanes < 0.6 * WARP and seen.matters(seen.verdict.floors.get(Unit.ISSUE, 0)):
        yield Advice(
            "divergence",
            f"Keep the lanes together. An instruction has {lanes:.0f} of its 32 at work, on "
            "average. Branch by whole warps, and make blocks a multiple of 32 threads.",
        )


def _instructions(seen: _Evidence) -> Iterator[Advice]:
    work, counters = seen.work, seen.work.counters
    if seen.verdict.limit not in (Unit.ISSUE, Unit.CUDA_CORES) or seen.is_near_the_top:
        return
    total = f"It executes {counters.instructions:,}"
    if work.flops and not counters.tensor_flops:
        each = counters.active_lanes / (work.flops / 2)
        if each < LEAN and seen.stops_for_tiles:
            yield _LOAD_AHEAD
            return
        total += f", or {each:.3g} for each multiply-add"
    executed = {line: counts.instructions for line, counts in work.report.lines.items()}
    line = _worst(executed)[0]
    yield seen.at(
        [line],
        "instructions",
        f"Spend fewer instructions. {total}, and one line has "
        f"{executed[line] / counters.instructions:.0%} of them. Move 16 bytes at a time, and take "
        "address sums and conversions out of the inner loop.",
    )


def _waiting(seen: _Evidence) -> Iterator[Advice]:
    work, held = seen.work, seen.occupancy
    if not seen.verdict.waits or seen.verdict.is_tiny or held.balance < 0.5:
        return
    if seen.stops_for_tiles:
        yield _LOAD_AHEAD
    elif work.asynchronous:
        hopper = seen.ceilings.card.sm == 90 and not work.has("wgmma")
        yield Advice(
            "overlap",
            "Overlap more. The copies are asynchronous already, so look at what still runs alone: "
            "barriers, the first tile's arrival, and the writing of the result"
            + (". On Hopper, only wgmma drives the tensor cores at their full rate" * hopper)
            + " (step 7).",
        )
    elif max(seen.widths.values(), default=16) < 16:
        yield Advice(
            "wide loads",
            "Keep more bytes in flight. Load 16 at a time, and start several loads before using "
            "the first (step 2).",
        )
    if held.waves >= 1 and held.warps < COVERING_WARPS and not work.counters.tensor_flops:
        cures = {"blocks": "larger blocks", "registers": "fewer registers"}
        yield Advice(
            "occupancy",
            f"Make room for more warps. An SM holds {held.warps:.0f}, too few to cover each "
            f"other's waits. That takes {cures.get(held.limit, 'less shared memory')}.",
        )


def _ceiling(seen: _Evidence) -> Iterator[Advice]:
    work, verdict = seen.work, seen.verdict
    if verdict.limit is Unit.GLOBAL:
        yield Advice(
            "fewer bytes",
            "Move fewer bytes: use a narrower type (step 4), or fuse the kernel with its "
            "neighbour. No tile helps once each byte is fetched only once.",
        )
    elif verdict.limit is Unit.TENSOR_CORES and verdict.shares[Unit.TENSOR_CORES] > 0.95:
        yield Advice(
            "roof",
            "The tensor cores' time is nearly all of it. Only less arithmetic, or a narrower "
            "type, would shorten that.",
        )
    elif verdict.limit is Unit.TENSOR_CORES:
        yield Advice(
            "roof",
            "Keep the tensor cores fed. All that is left to gain is in the moments when they "
            "stand idle, such as the start of a tile and the writing of its result (step 7).",
        )
    elif verdict.bound == "compute-bound" and work.flops and work.arithmetic == FLOAT32:
        yield Advice(
            "tensor cores",
            "If this is a matrix product and 16 bits will do, raise the roof: use the tensor "
            "cores (step 3).",
        )


_RULES: tuple[Callable[[_Evidence], Iterator[Advice]], ...] = (
    _tiny,
    _few_blocks,
    _uncoalesced,
    _conflicts,
    _local_memory,
    _atomics,
    _reuse,
    _divergence,
    _instructions,
    _waiting,
    _ceiling,
)


def for_kernel(
    work: Work, occupancy: Occupancy, ceilings: Ceilings, verdict: Bottleneck
) -> tuple[Advice, ...]:
    """Plain mistakes first, and then what would move the limit."""
    seen = _Evidence(work, occupancy, ceilings, verdict)
    return tuple(advice for rule in _RULES for advice in rule(seen))
