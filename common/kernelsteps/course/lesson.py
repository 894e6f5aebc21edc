"""What a notebook calls: start, show a kernel, check it, race it."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from IPython.display import Markdown, display

from kernelsteps.course import listing, plots, tables
from kernelsteps.course.plots import Picture
from kernelsteps.course.run import ladder_shape
from kernelsteps.course.tables import Table
from kernelsteps.measure import gemm, timer
from kernelsteps.measure.machine import measuring_card
from kernelsteps.measure.results import Race
from kernelsteps.ops.gemm_ladder import GemmRung, named
from kernelsteps.runtime import dtypes, gpu, sources
from kernelsteps.runtime.dtypes import DType
from kernelsteps.runtime.errors import SetupError
from kernelsteps.runtime.kernel import from_course


def _type(rung: GemmRung, dtype: object) -> DType:
    return next(iter(rung.types)) if dtype is None else dtypes.parse("lesson", dtype)


def missing_for(kernels: Sequence[str]) -> str | None:
    """Why a lesson that runs these rungs cannot run here, if it cannot."""
    try:
        card = measuring_card()
    except SetupError as error:
        return str(error)
    rungs = (named("lesson", kernel) for kernel in kernels)
    return next(filter(None, (rung.refuses(_type(rung, None), card) for rung in rungs)), None)


def start() -> None:
    """Use the kernels in the reader's copy of the course, and say where they will run."""
    root = sources.use_nearest(Path.cwd())
    card = measuring_card()
    version = gpu.compiler(gpu.current_device()).version
    print(f"Running on {card.name}: SM{card.sm}, {card.multiprocessors} SMs, NVRTC {version}.")
    print(
        f"Kernels are read from the folder {root.name!r} ({os.path.relpath(root)}), edits included."
    )


def show(name: str, start: str | None = None, stop: str | None = None) -> None:
    """Display a rung or a header, or its lines from the one with `start` to the one with `stop`."""
    display(Markdown(listing.excerpt(name, start, stop)))


def source(name: str) -> str:
    """The text of a rung or a header, for `ks.RawKernel`."""
    return sources.read_text(listing.path_of(name))


def diff(before: str, after: str) -> None:
    """Display what changed from one rung to another."""
    display(Markdown(listing.diff(before, after)))


def check(kernel: str, dtype: object = None) -> None:
    """Hold a rung against float64 on awkward shapes. Raises AssertionError if it is wrong."""
    element = _type(named("check", kernel), dtype)
    verdict = gemm.check(kernel, element)
    if not verdict.passed:
        raise AssertionError(f"{kernel} is wrong for {element}: {verdict.detail}")
    print(f"{kernel} is right for {element}, on all {len(gemm.CHECK_SHAPES)} shapes.")


@dataclass(frozen=True, repr=False)
class Standings:
    """The outcome of a race. A notebook shows it as a table."""

    race: Race
    card: str

    def plot(self) -> Picture:
        """As bars, with the peer as a line."""
        return plots.ladder([self.race], self.card)

    def roofline(self, intensities: dict[str, float]) -> Picture:
        """Under this card's roofline, given each rung's FLOP per byte."""
        return plots.roofline(self.race, intensities, timer.copy_bandwidth(), self.card)

    def _repr_markdown_(self) -> str:
        return tables.rungs(self.race, self.card).markdown()

    def __repr__(self) -> str:
        return repr(tables.rungs(self.race, self.card))


def race(
    *kernels: str,
    dtype: object = None,
    shape: tuple[int, int, int] | None = None,
    stages: Sequence[int | None] = (None,),
) -> Standings:
    """Check rungs, and time them beside their peer, on a shape (M, N, K) that suits the card."""
    card = measuring_card()
    element = _type(named("race", kernels[0] if kernels else None), dtype)
    problem = gemm.Problem(shape or ladder_shape(card), element, gemm.usual_layout(element))
    outcome = gemm.race(problem, kernels, stages)
    for entry in outcome.entries:
        if entry.status == "wrong":
            raise AssertionError(f"{entry.kernel} is wrong for {element}: {entry.note}")
    return Standings(outcome, card.name)


def seconds(work: Callable[[], object]) -> float:
    """The GPU's time for one call of `work`, which must use torch tensors that are on the GPU."""
    measuring_card()
    return timer.race({"work": lambda _: work()})["work"].median


def resources(*kernels: str) -> Table:
    """What each rung takes from an SM, according to the compiler."""
    card, rows = measuring_card(), []
    for rung in (named("resources", kernel) for kernel in kernels):
        element, geometry = _type(rung, None), rung.geometry
        options = rung.options(element, dtypes.INT32 if element == dtypes.INT8 else element)
        compiler = gpu.compiler(gpu.current_device())
        kernel = from_course(
            rung.file, rung.name, compiler, card.architecture, options, geometry.expressions
        )
        threads = "×".join(str(kernel.constants[size]) for size in geometry.block)
        used = kernel.resources
        shared = used.static_shared_bytes + kernel.constants[geometry.shared_bytes]
        rows.append(
            [
                rung.name,
                threads,
                str(used.registers),
                f"{shared / 1024:.1f}",
                str(used.spilled_bytes),
            ]
        )
    header = [
        "Kernel",
        "Threads a block",
        "Registers a thread",
        "Shared KB a block",
        "Bytes spilled",
    ]
    return Table(f"Compiled for {card.name}", header, rows)
