"""A kernel's profile, and how it reads: figures, the roofline, a verdict and what to try next."""

import math
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from IPython.display import Markdown, display

from kernelsteps.bench.ceilings import Ceilings
from kernelsteps.bench.report import plots
from kernelsteps.bench.report.markdown import escaped, inline
from kernelsteps.bench.report.picture import Picture
from kernelsteps.bench.report.tables import Table
from kernelsteps.bench.work import Work, asked_bytes, conflicts, shared_passes
from kernelsteps.measure import occupancy
from kernelsteps.measure.occupancy import Occupancy
from kernelsteps.measure.results import Race, Timing
from kernelsteps.profiling import advice, bottleneck
from kernelsteps.profiling.advice import Advice
from kernelsteps.profiling.bottleneck import Bottleneck, Bound, Unit
from kernelsteps.profiling.nsight import Reading
from kernelsteps.runtime.dtypes import INT8

_WIDTH = 100  # of a terminal's text
_BY = {
    Unit.TENSOR_CORES: "the tensor cores",
    Unit.CUDA_CORES: "the CUDA cores",
    Unit.ISSUE: "the rate at which an SM issues instructions",
    Unit.GLOBAL: "global memory",
    Unit.L2: "the L2 cache",
    Unit.L1: "the L1 cache",
    Unit.SHARED: "shared memory",
}
_LIMITS = {"threads": "its room for threads", "blocks": "its room for blocks"}


def _number(value: float) -> str:
    """Three digits or so, and never an exponent."""
    if value >= 100 or value <= 0:
        return f"{value:,.0f}"
    return f"{value:.{min(2 - math.floor(math.log10(value)), 6)}f}"


def _bytes(size: float) -> str:
    unit, name = next((pair for pair in ((1e9, "GB"), (1e6, "MB")) if size >= pair[0]), (1e3, "KB"))
    return f"{_number(size / unit)} {name}"


def _several(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


@dataclass(frozen=True, repr=False)
class Profile:
    """A notebook shows it with its roofline, and `print` gives the same in words."""

    title: str
    work: Work
    ceilings: Ceilings
    time: Timing | None
    nsight: Reading
    notes: tuple[str, ...] = ()
    race: Race | None = None  # in which it was timed

    def __post_init__(self) -> None:
        # A roof is measured when it is first asked for, and showing a profile must not need a GPU.
        bottleneck.floors(self.work, self.ceilings)
        if self.work.flops:
            self.ceilings.roof(self.work.arithmetic)

    @property
    def seconds(self) -> float | None:
        """Measured here or in the stored run, or None."""
        return self.time.median if self.time else None

    @property
    def tflops(self) -> float | None:
        """Of the problem's arithmetic, if there is a time."""
        return self.work.flops / self.seconds / 1e12 if self.seconds else None

    @cached_property
    def occupancy(self) -> Occupancy:
        """The room that an SM has for it."""
        return occupancy.of(self.work.launch, self.ceilings.sm, self.ceilings.card.multiprocessors)

    @cached_property
    def bottleneck(self) -> Bottleneck:
        """How busy it keeps each unit."""
        return bottleneck.find(self.work, self.occupancy, self.ceilings, self.seconds)

    @property
    def bound(self) -> Bound:
        """One of "compute-bound", "memory-bound" and "latency-bound"."""
        return self.bottleneck.bound

    @cached_property
    def advice(self) -> tuple[Advice, ...]:
        """What to try next."""
        return advice.for_kernel(self.work, self.occupancy, self.ceilings, self.bottleneck)

    @property
    def verdict(self) -> str:
        """In a sentence or two."""
        found = self.bottleneck
        unit, share = _BY[found.busiest], found.shares[found.busiest]
        if self.time and found.waits:
            return (
                f"It is latency-bound. The nearest limit is {unit}, at only {share:.0%}, so for "
                "much of its time the kernel waits."
            )
        if self.time and round(share, 2) > 1:
            return (
                f"It is {self.bound}: limited by {unit}, at an estimated {share:.0%} of the full "
                "rate. Nothing passes 100%, so that estimate is high."
            )
        if self.time:
            return f"It is {self.bound}: limited by {unit}, at about {share:.0%} of the full rate."
        if found.waits:
            return (
                "By its counts it is latency-bound: it gives the card too little to do at once. "
                f"With that cured, the limit would be {unit}."
            )
        return (
            f"By its counts it is {self.bound}: limited by {unit}. It may be slower still for "
            "waiting, which only a time would show."
        )

    @property
    def _rate_unit(self) -> str:
        return "TOP/s" if self.work.arithmetic == INT8 else "TFLOP/s"

    def _figures(self) -> Iterator[tuple[str, str]]:
        work, held, (kernel, _, block, _) = self.work, self.occupancy, self.work.launch
        asked = asked_bytes(work.counters)
        if self.seconds and self.tflops is not None:
            yield "Time", f"{self.seconds * 1e6:,.1f} µs"
            if work.flops:
                yield "Arithmetic", f"{_number(self.tflops)} {self._rate_unit}"
            if self.race and self.race.peer.seconds:
                ratio = self.race.peer.seconds.median / self.seconds
                yield "Speed", f"{_number(ratio)} × {self.race.peer.kernel}"
            for name, size in (("the arrays' bytes", work.array_bytes), ("bytes asked for", asked)):
                yield f"Bandwidth, of {name}", f"{_number(size / self.seconds / 1e9)} GB/s"
        yield "Bytes asked for", _bytes(asked)
        yield "Bytes, moving each array once", _bytes(work.array_bytes)
        if work.flops:
            best = _number(work.best_intensity)
            yield "FLOP per byte", f"{_number(work.intensity)}, and at best {best}"
        yield "Instructions", f"{work.counters.instructions:,}"
        if passes := shared_passes(work.counters):
            wasted = conflicts(work.counters) / passes
            yield "Shared passes", f"{passes:,}, {wasted:.0%} of them conflicts"
        threads = _several(math.prod(block), "thread")
        yield "Grid", f"{_several(held.grid_blocks, 'block')} of {threads}"
        spilled = kernel.resources.spilled_bytes
        spills = f", and {spilled} bytes spilled" if spilled else ""
        yield "Registers a thread", f"{kernel.resources.registers}{spills}"
        yield "Shared memory a block", f"{occupancy.shared_bytes(work.launch) / 1024:.1f} KB"
        limit = _LIMITS.get(held.limit, held.limit)
        room = f"{held.share:.0%}: {_several(held.blocks, 'block')} an SM, limited by {limit}"
        yield "Occupancy", room
        if held.waves < 1:
            yield "Occupancy with this grid", f"{held.warps / held.most_warps:.1%}"

    def _tables(self) -> Iterator[Table]:
        place = "on" if self.time else "counted for"
        title = f"{self.title}, {place} {self.ceilings.card.name}"
        yield Table(title, ["Figure", "Value"], list(self._figures()))
        shares = sorted(self.bottleneck.shares.items(), key=lambda item: -item[1])
        rows = [(unit.value, f"{share:.0%}") for unit, share in shares]
        basis = "the kernel's time" if self.time else "the slowest's"
        title = f"The time that each unit needs, as a share of {basis}"
        yield Table(title, ["Unit", "Share"], rows)
        if self.nsight.values:
            rows = [
                (name, f"{value:,.0f}" if name.startswith("B") else f"{value:,.1f}")
                for name, value in self.nsight.values.items()
            ]
            note = (
                "The waiting warps are those of one scheduler, for each instruction that it issues."
            )
            yield Table("Counted by Nsight Compute", ["Counter", "Value"], rows, [note])

    def _place(self) -> str:
        """Where the kernel stands on the roofline, in words."""
        work, bandwidth = self.work, self.ceilings.bandwidth
        if not work.flops:
            return "It does no floating-point arithmetic, so it has no place on the roofline."
        roof, unit = self.ceilings.roof(work.arithmetic), self._rate_unit
        corner, allowed = roof.flops / bandwidth, min(roof.flops, work.intensity * bandwidth) / 1e12
        side = "left of that, under the slope" if work.intensity < corner else "under the flat roof"
        text = (
            f"The roofline rises at {bandwidth / 1e12:.2f} TB/s, a copy's rate, to "
            f"{_number(roof.flops / 1e12)} {unit}, that of {roof.kernel}. Its corner is at "
            f"{_number(corner)} FLOP per byte. This kernel is {side}, which allows it "
            f"{_number(allowed)} {unit}."
        )
        if self.tflops is None:
            return text
        if self.tflops > 1.05 * allowed and work.intensity < corner:
            return (
                f"{text} It reaches {self.tflops / allowed:.1f} times that, thanks to the caches."
            )
        return f"{text} It reaches {self.tflops / allowed:.0%} of that."

    def _notes(self) -> Iterator[str]:
        if not self.time:
            yield "It was not timed, here or in the stored run, so all this follows from counts."
        yield from self.notes
        if self.time and self.work.companions:
            yield f"The time includes {' and '.join(self.work.companions)}. The counts do not."
        sampled = ", and scaled up from a few blocks" * self.work.report.estimated
        yield f"Counts are of PTX in the simulator{sampled}, so shares are estimates."
        if self.nsight.why_missing:
            yield self.nsight.why_missing

    def plot(self) -> Picture:
        """Its place on the card's roofline."""
        work = self.work
        if not work.flops:
            raise ValueError(f"plot: {self._place()}")
        roof = self.ceilings.roof(work.arithmetic)
        intensities = work.intensity, work.best_intensity
        name = work.report.kernel
        return plots.placed(name, intensities, self.tflops, roof, self.ceilings, self._rate_unit)

    def markdown(self) -> str:
        """All but the picture."""
        first, *others = self._tables()
        parts = [first.markdown(), f"**{escaped(self.verdict)}**"]
        for one in self.advice:
            lines = (f"  - Line {number}: {inline(text)}" for number, text in one.lines)
            parts.append("\n".join([f"- {escaped(one.text)}", *lines]))
        parts += [table.markdown() for table in others]
        return "\n\n".join([*parts, escaped(" ".join(self._notes())), escaped(self._place())])

    def _ipython_display_(self) -> None:
        display(Markdown(self.markdown()))
        if self.work.flops:
            display(self.plot())

    def __repr__(self) -> str:
        parts = []
        for table in self._tables():
            width = max(len(row[0]) for row in table.rows)
            rows = (f"  {name:{width}}  {value}" for name, value in table.rows)
            parts.append("\n".join([table.title, *rows, *table.notes]))
        parts += [textwrap.fill(self._place(), _WIDTH), textwrap.fill(self.verdict, _WIDTH)]
        for one in self.advice:
            text = textwrap.fill(one.text, _WIDTH, initial_indent="- ", subsequent_indent="  ")
            lines = (f"    {self.work.report.file}:{number}:  {code}" for number, code in one.lines)
            parts.append("\n".join([text, *lines]))
        return "\n\n".join([*parts, textwrap.fill(" ".join(self._notes()), _WIDTH)])
