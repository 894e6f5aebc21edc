"""The GPU measurements that come with the course, for a reader who has no GPU to measure."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from kernelsteps.bench import edited, probed_cards
from kernelsteps.bench.ceilings import Ceilings, Roof, roof_of
from kernelsteps.bench.suites.attention import CUDNN, FLASH_2
from kernelsteps.bench.suites.w4a8 import QUANTIZING
from kernelsteps.bench.suites.w4a16 import READING, TORCH_INT4
from kernelsteps.measure.results import EstimatedRace, Race, Results, load
from kernelsteps.runtime import simulator, sources
from kernelsteps.runtime.cards import Multiprocessor
from kernelsteps.runtime.dtypes import DType

FILE = f"{probed_cards.STORED}.json"
FOLDER = sources.BUNDLED / "common/results"
LESSONS = FOLDER / "lessons"  # the few races that only a lesson runs, and the bandwidths
STUDIES = FOLDER / "studies"  # a folder for each
# That card's SM. In all else it is the card that the simulator stands for.
SM = Multiprocessor(
    threads=2048,
    blocks=32,
    registers=65536,
    shared_bytes=228 << 10,
    reserved_bytes=1024,
    clock=1.98e9,
)
_NOT_RUNGS = READING, TORCH_INT4, QUANTIZING, CUDNN, FLASH_2
# The library's own choices on a ladder come with the stage of this rung.
_BROUGHT_BY = {
    "w4a16": "w4a16_mma",
    "w4a8": "w4a8_mma",
    "quantized_gemm": "gemm_few_rows",
    "attention": "attention_mma",
    "attention_backward": "attention_mma",
}


def file_in(folder: Path) -> Path:
    """The stored card's file, or another card's where that one has not been measured."""
    return folder / FILE if (folder / FILE).exists() else min(folder.glob("*.json"))


def _labelled(folder: Path, edits: bool = False) -> Results:
    """With a name for the card that no table or plot can show without saying that it is stored."""
    results = load(file_in(folder))
    card = f"{results.machine.card} (stored run{', without your edits' * edits})"
    return results.model_copy(update={"machine": results.machine.model_copy(update={"card": card})})


def _shown(folder: Path) -> Results:
    """For times that stand by themselves. The card's name also says if they may be out of date."""
    return _labelled(folder, edited.any_file())


def _only(race: Race, kernels: Collection[str]) -> Race | None:
    """With these rungs and the entries that are no rungs. None if it has none of them."""
    entries = tuple(e for e in race.entries if e.kernel in (*kernels, *_NOT_RUNGS))
    kept = race.model_copy(update={"entries": entries})
    return kept if any(entry.kernel in kernels for entry in entries) else None


def whole() -> Results:
    """All that `kernelsteps run` measured."""
    return _shown(FOLDER)


def study(name: str) -> Results:
    """What `kernelsteps study` measured."""
    return _shown(STUDIES / name)


def beside(counted: Results) -> Results:
    """What was measured for the rungs and types that these results count."""
    results = whole()
    kernels = {entry.kernel for race in counted.races for entry in race.entries}
    types = {race.dtype for race in counted.races}

    def wanted(race: Race) -> Race | None:
        if race.kind == "dispatch" and race.ladder in _BROUGHT_BY:  # a mean needs every race
            return race if _BROUGHT_BY[race.ladder] in kernels else None
        return _only(race, kernels)

    races = (wanted(race) for race in results.races if race.dtype in types)
    return results.model_copy(update={"races": tuple(filter(None, races))})


def race(labels: Collection[str], dtype: str, shape: tuple[int, ...]) -> tuple[Race, str] | None:
    """A race that has all these entries, and its card."""
    for results in map(_labelled, (FOLDER, LESSONS)):
        for full in results.races:
            found = _only(full, labels)
            matches = (full.kind, full.dtype, full.shape) == ("rungs", dtype, shape)
            if matches and found and set(labels) <= {entry.kernel for entry in found.entries}:
                return found, results.machine.card
    return None


def race_like(estimated: EstimatedRace) -> Race | None:
    """The race on this problem that has the most of these rungs, without its other rungs."""
    labels = {entry.kernel for entry in estimated.entries}
    problem = "rungs", estimated.ladder, estimated.dtype, estimated.shape, estimated.layout
    races = [
        race
        for folder in (FOLDER, LESSONS)
        for race in load(file_in(folder)).races
        if (race.kind, race.ladder, race.dtype, race.shape, race.layout) == problem
    ]
    if not races:
        return None
    best = max(races, key=lambda race: sum(entry.kernel in labels for entry in race.entries))
    return _only(best, labels) or best.model_copy(update={"entries": ()})


def choices(layouts: Sequence[str], layer: tuple[int, int]) -> tuple[list[Race], str]:
    """The races of the library's own choices on one layer, and their card."""
    results = whole()
    return results.choices(layouts, layer), results.machine.card


def bandwidths() -> tuple[dict[str, float], str]:
    """Those of `bandwidth.of_card`, and their card."""
    results = _shown(LESSONS)
    return results.bandwidths, results.machine.card


def softmax_rates() -> tuple[dict[str, float], str]:
    """Those of `small.softmax_rates` for all the rungs, and their card."""
    results = _shown(LESSONS)
    return results.operators, results.machine.card


def ceilings() -> Ceilings:
    """The stored card's limits, from its copy and its GEMM ladders."""
    ladders = {r.dtype: r for r in whole().races if (r.ladder, r.kind) == ("gemm", "rungs")}

    def roof(dtype: DType) -> Roof:
        return roof_of(ladders[dtype.name])

    results = _labelled(LESSONS)
    rates, card = results.bandwidths, results.machine.card
    return Ceilings(replace(simulator.CARD, name=card), SM, rates["copy"], rates["L2"], roof)
