"""Estimate a call's time on a probed card, with no GPU. docs/estimates.md has the method."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from kernelsteps.bench.probed_cards import ProbedCard
from kernelsteps.measure import occupancy
from kernelsteps.measure.occupancy import Occupancy
from kernelsteps.runtime import backends, disassembler, simulator
from kernelsteps.runtime.call import Launch, watching
from kernelsteps.runtime.errors import KernelError, NoEstimateError
from kernelsteps.sim.timing import machine_code, model
from kernelsteps.sim.timing.machine_code import MachineBlock
from kernelsteps.sim.timing.placement import Placement
from kernelsteps.sim.timing.sampling import Sample
from kernelsteps.sim.timing.sm import Span, Unit, Wait

# On each stored card, half of the kernels set aside are within the first, and nine in ten within
# the second. tests/accuracy holds them to that.
USUAL_ERROR, WIDE_ERROR = 0.15, 0.35
# An estimate is in doubt from these shares on.
_HEAVY = 0.5  # of its time, for atomics or for stores
_PARTLY = 0.5  # of a sector, if its stores fill no more than that
_LOST = 0.1  # of its accesses and barriers, if they are not found in the SASS


@dataclass(frozen=True, eq=False)
class LaunchEstimate:
    """One launch. A source line is one of the kernel's own file, or 0 for none."""

    launch: Launch
    occupancy: Occupancy
    clock: float  # cycles a second
    seconds: float
    overhead: float  # the share of that which it takes to start and to end
    busy: Mapping[Unit, Mapping[int, float]]  # the share of it in which a unit works, by line
    atomics: float  # the share in which the busiest address serves atomics
    starts: float  # the share in which the SM would be busy just starting blocks
    working_blocks: int  # those of the grid, or fewer if only so many long ones set the time
    spans: Sequence[Span]  # of one SM's warps, in cycles
    doubts: tuple[str, ...]  # sentences on why it may be further off than usual

    @property
    def units(self) -> dict[Unit, float]:
        """The share of the time in which each works, from the busiest."""
        shares = {unit: sum(lines.values()) for unit, lines in self.busy.items()}
        return dict(sorted(shares.items(), key=lambda item: -item[1]))

    def waits(self) -> dict[Wait, dict[int, float]]:
        """The share of the warps' lives that goes to each thing, by the line where they stand."""
        cycles: dict[Wait, dict[int, float]] = {wait: defaultdict(float) for wait in Wait}
        for _, operation, weight, wait, start, issued, free, end, _ in self.spans:
            cycles[wait][operation.line] += weight * (issued - start)
            cycles[Wait.TURN][operation.line] += weight * (free - issued)
            cycles[Wait.RUNNING][operation.line] += weight * (end - free)
        total = sum(sum(lines.values()) for lines in cycles.values())
        return {
            wait: {line: own / total for line, own in lines.items() if own > 0}
            for wait, lines in cycles.items()
        }


def _sampling_doubts(sample: Sample) -> Iterator[str]:
    """Where the blocks that ran may not stand for the launch."""
    ran, total = len(sample.clusters), math.prod(sample.geometry.clusters)
    what = "clusters" if sample.geometry.ranks > 1 else "blocks"
    few = ""
    if ran < total:  # without the counts, so that a table can say it once for all of its rows
        few = f" It rests on a sample of the {what}, and may miss a rare long one."
    if sample.code.coupled:
        yield (
            f"Its {what} depend on each other through atomics or flags. The model does not know "
            "how long one waits for another."
        )
    elif sample.code.reads_data:
        yield f"Some branches or addresses depend on the data, so other data may be slower.{few}"
    elif sample.uneven and few:
        yield f"The estimate is for {what} that differ in their work.{few}"
    elif sample.singles_out and sample.code.loops and few:
        yield f"The estimate is for a kernel that singles out {what} by their index.{few}"
    if not sample.code.exact:
        yield "Some of its branches depend on the tensor cores' results, which were taken as zero."


def _model_doubts(
    sample: Sample, code: Sequence[MachineBlock], prediction: model.Prediction
) -> Iterator[str]:
    """Where the time rests on a part of the card that the model knows only roughly."""
    instructions = [one for block in code for one in block.instructions]
    spins = any(one.opcode.startswith("ATOMS.CAST.SPIN") for one in instructions)
    if prediction.atomics > _HEAVY * prediction.cycles or spins:
        yield "Its atomics compete for a few addresses, and the model of that is rough."
    if sum(prediction.busy[Unit.L2_WRITE].values()) > _HEAVY * prediction.cycles:
        if any(one.name == "STL" for one in instructions):
            yield "Its local memory keeps L2 busy, which may well take longer than the model says."
        elif sample.journal.sector_fill() <= _PARTLY:
            yield (
                "Its stores fill only part of each sector. The model leaves out the reads with "
                "which L2 completes those, so it may well be slower."
            )
    if sample.has_run("nanosleep|%clock"):
        yield "It sleeps or watches the clock, and the model does not know for how long."
    if sample.has_run(r"(?s)^call.*\b(vprintf|malloc)\b"):
        yield "The model does not know the time of printf or malloc, and leaves it out."
    if prediction.lost > _LOST:
        yield (
            f"The model could not find {prediction.lost:.0%} of its accesses and barriers in the "
            "machine code, so it may well be slower."
        )


def _of_launch(launch: Launch, sample: Sample, probed: ProbedCard, warm: bool) -> LaunchEstimate:
    kernel, speeds, sm = launch.kernel, probed.speeds, probed.multiprocessor
    fit = occupancy.of(launch, sm, probed.card.multiprocessors)
    placement = Placement(
        fit.grid_blocks,
        fit.multiprocessors,
        fit.blocks,
        speeds.l1_bytes,
        occupancy.shared_bytes(launch) + sm.reserved_bytes,
        kernel.resources.local_bytes * sample.geometry.padded,
        warm,
    )
    code = machine_code.parse(disassembler.with_encodings(kernel), kernel.name)
    prediction = model.predict(sample, code, placement, speeds)
    cycles = prediction.cycles
    return LaunchEstimate(
        launch,
        fit,
        speeds.clock,
        cycles / speeds.clock,
        prediction.launch / cycles,
        {
            unit: {line: own / cycles for line, own in lines.items()}
            for unit, lines in prediction.busy.items()
        },
        prediction.atomics / cycles,
        prediction.starts / cycles,
        prediction.blocks,
        prediction.spans,
        (*_sampling_doubts(sample), *_model_doubts(sample, code, prediction)),
    )


def of_call(
    run: Callable[[], object], probed: ProbedCard, warm: bool = False
) -> list[LaunchEstimate]:
    """Of each launch that the function makes. No array changes.

    Unless they are `warm`, its inputs start in DRAM. It looks for no mistakes, so a kernel should
    have had a dry run. Raises NoEstimateError where the model does not know.
    """
    with (
        simulator.without_collector(),
        simulator.scratch_variables(),
        backends.timed_run(),
        simulator.dispatching_as(probed.card),
        watching() as launches,
        simulator.sampling() as samples,
    ):
        try:
            run()
        except KernelError as error:
            if error.diagnosis != "deadlock":
                raise
            raise NoEstimateError(
                "its time cannot be estimated: the blocks that were sampled wait for something "
                f"that none of them does.\n\n{error}"
            ) from None
    pairs = zip(launches, samples, strict=True)
    with simulator.without_collector():
        return [_of_launch(launch, sample, probed, warm) for launch, sample in pairs]
