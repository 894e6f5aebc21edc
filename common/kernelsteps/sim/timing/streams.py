"""Turn each warp's route into operations, with its own requests and meetings filled in."""

import bisect
import functools
import re
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kernelsteps.sim.arrays import Array
from kernelsteps.sim.exec.lanes import WARP, Lanes
from kernelsteps.sim.exec.step import Block, Step
from kernelsteps.sim.timing import costs
from kernelsteps.sim.timing.assumptions import BARRIER, JUMP
from kernelsteps.sim.timing.journal import Access, Meeting
from kernelsteps.sim.timing.machine_code import MachineBlock, MachineInstruction
from kernelsteps.sim.timing.memory_costs import MemoryCosts
from kernelsteps.sim.timing.routes import Router
from kernelsteps.sim.timing.sampling import Sample
from kernelsteps.sim.timing.sm import Operation, Stream, Wait
from kernelsteps.sim.timing.speeds import Speeds

_LONGEST = 32  # cycles of plain arithmetic that are replayed as one operation

# The PTX from which an access in SASS can come.
_ORIGINS = {
    "LDG": r"(ldu?|wmma\.load)\b(?!.*\.(shared|local|param|const))",
    "STG": r"(st|wmma\.store)\b(?!.*\.(shared|local|param))",
    "ATOMG": r"(atom|red)\b(?!.*\.shared)",
    "LDGSTS": r"cp\.async\.c[ag]",
    "LDS": r"(ld|ldmatrix|wmma\.load)\b(?!.*\.(global|local|param|const))",
    "STS": r"(st|stmatrix|wmma\.store)\b(?!.*\.(global|local|param))",
    "ATOMS": r"(atom|red)\b(?!.*\.global)",
    "LDL": r"ld\.local",
    "STL": r"st\.local",
    "LDC": r"ld\.const",
}
_LIKE = {"LD": "LDG", "ST": "STG", "LDSM": "LDS", "STSM": "STS"}
_LIKE |= dict.fromkeys(("ATOM", "RED", "REDG"), "ATOMG")
# The entries of the journal that an instruction takes, in their order.
_ENTRIES = {
    r"BAR\.(SYNC|ARV|RED)": "barrier",
    r"UCGABAR_ARV": "cluster",
    r"UCGABAR_WAIT": "cluster wait",
    r"SYNCS\.ARRIVE(?!.*\.A0)|ARRIVES": "arrive",  # with A0 it only announces bytes
    r"SYNCS\.PHASECHK": "wait",
    r"UTMALDG|UTMASTG|UBLKCP": "bulk",
}


class _Template(NamedTuple):
    """An operation, with what it still lacks."""

    operation: Operation
    instruction: MachineInstruction
    entry: Hashable = None  # what it takes from the journal: a kind of signal, or a step's request
    only_in: Block | None = None  # it is predicated, and works only if the warp has been there
    idle: Operation | None = None  # what it is otherwise


class _Templates:
    """Those of each block of SASS."""

    def __init__(self, sample: Sample, speeds: Speeds, memory: MemoryCosts) -> None:
        self._speeds, self._memory, self._file = speeds, memory, sample.file
        self._blocks = {step: block for block, steps in sample.code.steps.items() for step in steps}
        self._steps = sorted(self._blocks, key=lambda step: step.instruction.line)
        self._lines = [step.instruction.line for step in self._steps]
        self.of = functools.cache(self._of)
        self._like = functools.cache(self._steps_like)

    def _steps_like(self, name: str) -> list[Step]:
        return [step for step in self._steps if re.match(_ORIGINS[name], step.instruction.opcode)]

    def _origin(self, one: MachineInstruction, name: str) -> Step | None:
        """The assembler now and then gives an instruction the line of a neighbour."""
        steps = self._like(name)
        place = bisect.bisect_left(steps, one.ptx_line, key=lambda step: step.instruction.line)
        near = steps[max(place - 1, 0) : place + 1]
        found = min(near, key=lambda step: abs(step.instruction.line - one.ptx_line), default=None)
        exact = found and found.instruction.line == one.ptx_line
        return found if exact or name not in ("LDL", "STL", "LDC") else None  # else it is a spill

    def _source_line(self, one: MachineInstruction) -> int:
        step = self._steps[min(bisect.bisect_left(self._lines, one.ptx_line), len(self._lines) - 1)]
        return next((line.number for line in step.where if line.file == self._file), 0)

    def _template(self, one: MachineInstruction) -> _Template:
        plain = costs.operation(one, self._source_line(one), self._speeds)
        for pattern, entry in _ENTRIES.items():
            if re.match(pattern, one.opcode):
                return _Template(plain, one, entry)
        if (name := _LIKE.get(one.name, one.name)) not in _ORIGINS:
            return _Template(plain, one)
        step = self._origin(one, name)
        generic = name in ("LDG", "STG", "ATOMG")  # these may turn out to be for shared memory
        if name == "LDGSTS" or (generic and not self._memory.is_nearby(step)):
            return _Template(plain, one, step)
        block = self._blocks[step] if step and one.predicated else None
        return _Template(self._memory.nearby(plain, one, step), one, None, block, plain)

    def _of(self, block: MachineBlock) -> list[_Template]:
        """Plain arithmetic joins the operation before it."""
        result: list[_Template] = []
        for one in block.instructions:
            new = self._template(one)
            plain = not (new.entry or new.operation.kind or one.waits or new.operation.leaves)
            if plain and result and result[-1].operation.cycles < _LONGEST:
                last = result[-1]
                joined = _joined(last.operation, new.operation)
                idle = last.idle and _joined(last.idle, new.operation)
                result[-1] = last._replace(operation=joined, idle=idle)
            else:
                result.append(new)
        return result


def _joined(first: Operation, second: Operation) -> Operation:
    uses = dict(first.uses)
    for unit, cycles in second.uses:
        uses[unit] = uses.get(unit, 0) + cycles
    return first._replace(cycles=first.cycles + second.cycles, uses=tuple(uses.items()))


class _Entry(NamedTuple):
    """Something that one warp has done: a meeting, or one of the traffic's requests."""

    visit: int
    step: Step
    what: Meeting | int


Entries = dict[Hashable, deque[_Entry]]  # one warp's, by the kind of instruction that takes them


class Builder:
    """Builds the streams of the block that was followed."""

    def __init__(
        self,
        sample: Sample,
        code: Sequence[MachineBlock],
        weights: Array,
        speeds: Speeds,
        memory: MemoryCosts,
    ) -> None:
        self._sample, self._weights, self._speeds, self._memory = sample, weights, speeds, memory
        self._router = Router(code, sample.code.steps)
        self._templates = _Templates(sample, speeds, memory)
        self._route = functools.cache(lambda path: list(self._router.route(path)))
        self._count = sample.geometry.padded // WARP
        self._warps = functools.cache(self._warps_of)

    def _warps_of(self, lanes: Lanes) -> list[int]:
        own = lanes.mask[0, : self._count * WARP].reshape(-1, WARP)
        return list(np.flatnonzero(own.any(1)).tolist())

    def _entries(self) -> list[Entries]:
        entries: list[Entries] = [defaultdict(deque) for _ in range(self._count)]
        for visit, step, kind, lanes, meeting in self._sample.journal.signals:
            for warp in self._warps(lanes) if self._weights[visit] else ():
                own, entry = entries[warp][kind], _Entry(visit, step, meeting)
                if kind == "arrive" or not own or own[-1].what != meeting:  # lanes may come apart
                    own.append(entry)
                    if kind == "cluster":
                        entries[warp]["cluster wait"].append(entry)
        for number, (source, warp) in enumerate(self._memory.traffic.requests):
            key = source.step if isinstance(source, Access) else "bulk"
            entries[warp][key].append(_Entry(source.visit, source.step, number))
        return entries

    def streams(self) -> tuple[list[Stream], float]:
        """One for each warp, and the share of the journal's entries that none has taken."""
        visits: list[list[int]] = [[] for _ in range(self._count)]
        journal = self._sample.journal
        for visit in np.flatnonzero(self._weights).tolist():
            for warp in self._warps(journal.visits[visit][1]):
                visits[warp].append(visit)
        entries = self._entries()
        queues = [queue for own in entries for queue in own.values()]
        before = sum(map(len, queues))
        streams = [self._stream(*pair) for pair in zip(visits, entries, strict=True)]
        return streams, sum(map(len, queues)) / max(before, 1)

    def _stream(self, visits: list[int], entries: Entries) -> Stream:
        journal, stream = self._sample.journal, Stream([], [])
        path = tuple(journal.visits[visit][0] for visit in visits)
        operations, number = stream.operations, -1
        latest: dict[Hashable, int] = {}
        for blocks, start, end in self._route(path):
            horizon = visits[end] if end < len(visits) else len(journal.visits)
            for block in blocks:
                if block.number != number + 1 and operations:
                    operations[-1] = operations[-1]._replace(cycles=operations[-1].cycles + JUMP)
                number = block.number
                for template in self._templates.of(block):
                    if template.entry:
                        operations += self._filled(
                            template, entries[template.entry], horizon, latest
                        )
                    elif (
                        template.idle
                        and template.only_in
                        and template.only_in not in path[start:end]
                    ):
                        operations.append(template.idle)
                    else:
                        operations.append(template.operation)
            weight = float(self._weights[visits[min(start, len(visits) - 1)]])
            stream.weights.extend([weight] * (len(operations) - len(stream.weights)))
        return stream

    def _filled(
        self, template: _Template, entries: deque[_Entry], horizon: int, latest: dict[Hashable, int]
    ) -> Iterator[Operation]:
        """Without an entry before the visit `horizon`, the instruction was predicated off."""
        plain, one, kind = template[:3]
        if not entries or (entries[0].visit >= horizon and (one.predicated or kind == "wait")):
            repeated = isinstance(kind, Step) and kind in latest and not one.predicated
            yield self._memory.again(plain, latest[kind]) if repeated else plain
            return
        taken = [entries.popleft()]
        # Each lane may have its own mbarrier, or its own bulk copy.
        while entries and entries[0][:2] == taken[0][:2] and not isinstance(kind, Step):
            taken.append(entries.popleft())
        for what in dict.fromkeys(entry.what for entry in taken):
            if isinstance(what, Meeting):
                yield from self._meeting(plain, one, str(kind), what)
            else:
                latest[kind] = what
                yield self._memory.request(plain, what)

    def _meeting(
        self, plain: Operation, one: MachineInstruction, entry: str, meeting: Meeting
    ) -> Iterator[Operation]:
        speeds = self._speeds
        if entry in ("wait", "cluster wait"):
            yield plain._replace(awaits=meeting)
            return
        latency = {
            "barrier": speeds.barrier_latency,
            "cluster": speeds.cluster_barrier_latency,
            "arrive": speeds.mbarrier_latency,
        }[entry]
        kind = Wait.COPY if one.name == "ARRIVES" else Wait.BARRIER
        arrival = plain._replace(
            kind=kind,
            latency=(latency or 0) - 4 * BARRIER * bool(plain.queued),
            arrives=meeting,
        )
        if entry != "barrier" or ".ARV" in one.opcode:
            yield arrival
        else:  # the arithmetic that has joined it comes after the wait
            yield arrival._replace(cycles=1, uses=())
            yield plain._replace(waits=(), queued=(), awaits=meeting)
