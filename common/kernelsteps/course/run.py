"""`kernelsteps run`: decide what to measure, and measure it."""

import datetime
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from kernelsteps.measure import counts, gemm, machine, w4a16
from kernelsteps.measure.gemm import LAYOUTS, Problem, usual_layout
from kernelsteps.measure.results import Race, Results
from kernelsteps.ops import w4a16_ladder
from kernelsteps.ops.formats import BLOCK_SIZE
from kernelsteps.ops.gemm_ladder import LADDER
from kernelsteps.runtime import backends, simulator
from kernelsteps.runtime.cards import Card
from kernelsteps.runtime.dtypes import BFLOAT16, FLOAT16, INT8, DType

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
# N x K. The layers of an 8-billion-parameter Llama, and then some of other sizes and models.
MAIN_LAYERS = ((4096, 4096), (14336, 4096), (4096, 14336))
OTHER_LAYERS: Sequence[tuple[int, int]] = (
    (2048, 2048),
    (11008, 4096),
    (3584, 18944),
    (5120, 13824),
)
LAYER_TOKENS = (1, 8, 16, 64, 256, 2048)
# Every W4A16 rung is followed on one layer, through more numbers of tokens.
SWEEP_LAYER, SWEEP_TOKENS = MAIN_LAYERS[1], (1, 4, 8, 16, 32, 64, 128, 256, 1024)


@dataclass(frozen=True)
class Job:
    """One race: these rungs, or with None the library's own choice."""

    problem: counts.Problem
    kernels: tuple[str, ...] | None


def _is_large(card: Card) -> bool:
    """Data-centre cards since the A100. Others take seconds for one float64 reference at 8192³."""
    return card.sm in (80, 90, 100, 103)


def ladder_shape(card: Card) -> Shape:
    """Large enough to fill the card, and small enough for gemm_naive."""
    return (4096, 4096, 4096) if _is_large(card) else (2048, 2048, 2048)


def within_reach(kernels: Iterable[str], tokens: int) -> tuple[str, ...]:
    """The W4A16 rungs that are worth racing on so many tokens."""
    return tuple(name for name in kernels if tokens <= w4a16.MOST_TOKENS.get(name, tokens))


def _layer_jobs(
    card: Card, stages: Sequence[str], types: Sequence[DType], shapes: Sequence[Shape]
) -> list[Job]:
    """The W4A16 rungs on the first 16-bit type, and with step 4 the library's own choices too."""
    names = [rung.name for rung in w4a16_ladder.LADDER if rung.stage in stages]
    halves = [dtype for dtype in (FLOAT16, BFLOAT16) if dtype in types]
    if not names or not halves:
        return []
    usual = (
        [counts.LAYER_SHAPE]
        if card is simulator.CARD
        else [(m, *SWEEP_LAYER) for m in SWEEP_TOKENS]
    )
    jobs = [
        Job(w4a16.Problem(shape, halves[0]), within_reach(names, shape[0]))
        for shape in shapes or usual
        if shape[2] % BLOCK_SIZE == 0 and within_reach(names, shape[0])
    ]
    if card is simulator.CARD or shapes or w4a16_ladder.MMA.stage not in stages:
        return jobs
    others = OTHER_LAYERS if _is_large(card) else ()
    for dtype, layers in zip(halves, ((*MAIN_LAYERS, *others), [SWEEP_LAYER]), strict=False):
        if not w4a16_ladder.MMA.refuses(dtype, card):
            tokens = LAYER_TOKENS if _is_large(card) else LAYER_TOKENS[:-1]
            jobs += [Job(w4a16.Problem((m, n, k), dtype), None) for n, k in layers for m in tokens]
    return jobs


def _product_jobs(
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


def plan(
    card: Card, stages: Sequence[str], types: Sequence[DType], shapes: Sequence[Shape]
) -> list[Job]:
    """All that these stages have to show, on these types, and on these shapes if any are given."""
    return [*_product_jobs(card, stages, types, shapes), *_layer_jobs(card, stages, types, shapes)]


def _race(job: Job) -> Race:
    if backends.backend() == "sim":
        return counts.survey(job.problem, job.kernels or ())
    if isinstance(job.problem, Problem):
        return gemm.race(job.problem, job.kernels)
    return w4a16.race(job.problem, job.kernels)


def measure(jobs: Iterable[Job]) -> Results:
    """Time the jobs, or in the simulator count them."""
    races = tuple(map(_race, jobs))
    converts = any((race.ladder, race.kind) == ("w4a16", "dispatch") for race in races)
    return Results(
        date=datetime.date.today().isoformat(),
        commit=machine.commit(),
        machine=machine.describe(),
        races=races,
        bandwidths=w4a16.bandwidths() if converts else {},
    )
