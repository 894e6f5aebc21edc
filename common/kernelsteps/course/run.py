"""`kernelsteps run`: decide what to measure, and measure it."""

import datetime
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from kernelsteps.measure import counts, gemm, machine
from kernelsteps.measure.gemm import LAYOUTS, Problem, usual_layout
from kernelsteps.measure.results import Results
from kernelsteps.ops.gemm_ladder import LADDER
from kernelsteps.runtime import backends, simulator
from kernelsteps.runtime.cards import Card
from kernelsteps.runtime.dtypes import INT8, DType

Shape = tuple[int, int, int]

# Squares, and the two large layers of an 8-billion-parameter Llama on 2048 tokens.
MAIN_SHAPES: tuple[Shape, ...] = (
    *((size, size, size) for size in (1024, 2048, 4096, 8192)),
    (2048, 14336, 4096),
    (2048, 4096, 14336),
)
# Between those, off the tile grid, and (4095) with rows that are not aligned at all.
OTHER_SHAPES: tuple[Shape, ...] = (
    *((size, size, size) for size in (768, 1536, 2304, 3000, 4095, 5000)),
    (512, 4096, 14336),
)


@dataclass(frozen=True)
class Job:
    """One race: these rungs, or with None the library's own choice."""

    problem: Problem
    kernels: tuple[str, ...] | None


def _is_large(card: Card) -> bool:
    """Data-centre cards since the A100. Others take seconds for one float64 reference at 8192³."""
    return card.sm in (80, 90, 100, 103)


def ladder_shape(card: Card) -> Shape:
    """Large enough to fill the card, and small enough for gemm_naive."""
    return (4096, 4096, 4096) if _is_large(card) else (2048, 2048, 2048)


def plan(
    card: Card, stages: Sequence[str], types: Sequence[DType], shapes: Sequence[Shape]
) -> list[Job]:
    """Race the stages' rungs. On a GPU the last stage also brings the library's own choices."""
    jobs, simulated = [], card is simulator.CARD
    for dtype in types:
        if names := tuple(r.name for r in LADDER if r.stage in stages and dtype in r.types):
            for shape in shapes or [counts.usual_shape(dtype) if simulated else ladder_shape(card)]:
                jobs.append(Job(Problem(shape, dtype, usual_layout(dtype)), names))
    if simulated or LADDER[-1].stage not in stages:
        return jobs

    usual = [s for s in (*MAIN_SHAPES, *OTHER_SHAPES) if _is_large(card) or max(s) <= 4096]
    for dtype in types:
        if all(rung.refuses(dtype, card) for rung in LADDER):
            continue
        for layout in [usual_layout(dtype)] if dtype == INT8 else LAYOUTS:
            for shape in shapes or usual:
                if shapes or shape in MAIN_SHAPES or layout == usual_layout(dtype):
                    jobs.append(Job(Problem(shape, dtype, layout), None))
    return jobs


def measure(jobs: Iterable[Job]) -> Results:
    """Time the jobs, or in the simulator count them."""
    simulated = backends.backend() == "sim"
    return Results(
        date=datetime.date.today().isoformat(),
        commit=machine.commit(),
        machine=machine.describe(),
        races=tuple(
            counts.survey(job.problem, job.kernels or ())
            if simulated
            else gemm.race(job.problem, job.kernels)
            for job in jobs
        ),
    )
