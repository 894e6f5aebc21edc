"""Turn results into tables, plots and one self-contained HTML page."""

import base64
from collections.abc import Sequence
from pathlib import Path

import jinja2

from kernelsteps.bench import stored
from kernelsteps.bench.report import (
    attention_tables,
    estimate_plots,
    estimates,
    output,
    plots,
    tables,
)
from kernelsteps.bench.report.tables import Table
from kernelsteps.bench.run import LAYER_TOKENS, MAIN_LAYERS, MAIN_SHAPES, SWEEP_LAYER, SWEEP_TOKENS
from kernelsteps.bench.suites.w4a8 import QUANTIZING
from kernelsteps.bench.suites.w4a16 import READING, TORCH_INT4
from kernelsteps.measure.results import EstimatedRace, Race, Results
from kernelsteps.ops.gemm.ladder import LADDER
from kernelsteps.ops.ladders import RACED


def _of_kind(results: Results, kind: str, ladder: str = "gemm") -> list[Race]:
    return [race for race in results.races if (race.kind, race.ladder) == (kind, ladder)]


def _counted(results: Results) -> list[Race]:
    return [race for race in results.races if race.kind == "counts"]


def provenance(results: Results) -> str:
    """Where, when and from what the results were made."""
    machine = results.machine
    software = ", ".join(f"{name} {version}" for name, version in machine.software.items())
    commit, plus, edits = (results.commit or "").partition("+")
    origin = f", at commit {commit[:10]}{plus}{edits}" if commit else ""
    driver = f", driver {machine.driver}" if machine.driver else ""
    card = machine.card[0].upper() + machine.card[1:]
    return f"{card}{driver}, {software}; {results.date}{origin}."


def timed(results: Results) -> Results:
    """The results themselves, or for the simulator's, the stored times of the same rungs."""
    return stored.beside(results) if _counted(results) else results


def omissions(results: Results) -> list[str]:
    """What a run leaves out, in lines. The jobs that it did not reach are only counted."""
    lines = []
    if unfit := [one.job for one in results.skipped if one.reason == "did not fit"]:
        lines.append(
            "These jobs did not fit in the card's free memory, and are in no table or mean:"
        )
        lines += [f"  {job}" for job in unfit]
    lines += [f"{one.job} failed: {one.note}" for one in results.skipped if one.reason == "failed"]
    if left := sum(one.reason == "not reached" for one in results.skipped):
        lines.append(f"The run stopped early, and did not reach {left} of its jobs.")
    return lines


def count_tables(results: Results) -> list[Table]:
    return [tables.counted(race) for race in _counted(results)]


def estimate_tables(results: Results) -> list[Table]:
    return [estimates.table(race) for race in results.estimates]


def rung_tables(results: Results) -> list[Table]:
    return [tables.rungs(race, results.machine.card) for race in _of_kind(results, "rungs")]


def dispatch_tables(results: Results) -> list[Table]:
    """The library against its peers: on the main shapes, and on any others."""
    races = _of_kind(results, "dispatch")
    groups = {
        "main shapes": [race for race in races if race.shape in MAIN_SHAPES],
        "other shapes": [race for race in races if race.shape not in MAIN_SHAPES],
    }
    title = f"ks.matmul as a multiple of its peer's speed, on {results.machine.card}"
    return [tables.dispatch(group, f"{title}: {name}") for name, group in groups.items() if group]


def _sweep(results: Results, ladder: str) -> list[Race]:
    """A ladder's rungs on their one layer, through the numbers of tokens."""
    return [race for race in _of_kind(results, "rungs", ladder) if race.shape[1:] == SWEEP_LAYER]


def _layer_tables(results: Results, ladder: str, what: str, others: Sequence[str]) -> list[Table]:
    """The library and these others, main layers first. Then the rungs, but for those plotted."""
    card, found = results.machine.card, []
    groups: dict[tuple[str, bool], list[Race]] = {}
    for race in _of_kind(results, "dispatch", ladder):
        of_peer = "float16" if race.dtype == "int8" else race.dtype
        groups.setdefault((of_peer, race.shape[1:] in MAIN_LAYERS), []).append(race)
    for (dtype, main), races in groups.items():
        title = f"{what} as a multiple of {dtype} cuBLAS's speed, on {card}"
        found.append(tables.by_tokens(races, others, title + ": other layers" * (not main)))
    sweep = _sweep(results, ladder)
    plotted = sweep[1:] if len(sweep) == len(SWEEP_TOKENS) else []
    for race in _of_kind(results, "rungs", ladder):
        if race not in plotted or any(entry.status == "wrong" for entry in race.entries):
            found.append(tables.rungs(race, card))
    return found


def layer_tables(results: Results) -> list[Table]:
    """W4A16, and the conversions."""
    found = _layer_tables(results, "w4a16", "ks.linear on prepared Q4_0", [TORCH_INT4, READING])
    if results.bandwidths and _of_kind(results, "dispatch", "w4a16"):
        title = f"Converting 2²⁶ values, on {results.machine.card}"
        found.append(tables.bandwidths(results.bandwidths, title))
    return found


def eight_bit_tables(results: Results) -> list[Table]:
    """The library's speed with 8-bit activations: W4A8, and `quantized_gemm`."""
    return [
        *_layer_tables(results, "w4a8", "ks.linear on Q8_1 and prepared Q4_0", [QUANTIZING]),
        *_layer_tables(results, "quantized_gemm", "ks.quantized_gemm on prepared weights", []),
    ]


def attention_rung_tables(results: Results) -> list[Table]:
    """One for each race of attention's rungs, and one for the small operators."""
    card = results.machine.card
    found = [tables.rungs(race, card) for race in _of_kind(results, "rungs", "attention")]
    if found and results.operators:
        title = f"The small operators as a share of a copy's speed, on {card}"
        found.append(tables.operators(results.operators, title))
    return found


def stage_table(results: Results) -> Table:
    """Each stage's fastest rung, for each ladder."""
    races, rows = _of_kind(results, "rungs"), []

    def best(race: Race, stage: str) -> str:
        names = {rung.name for rung in LADDER if rung.stage == stage}
        timed = [entry for entry in race.entries if entry.kernel in names and entry.seconds]
        if not timed:
            return ""
        fastest = max(timed, key=lambda entry: race.rate(entry) or 0)
        ratio = race.ratio(fastest)
        return f"{race.rate(fastest):,.1f}" + (f" ({ratio:.0%})" if ratio else "")

    for stage in dict.fromkeys(rung.stage for rung in LADDER):
        if any(cells := [best(race, stage) for race in races]):
            rows.append([stage, *cells])
    return Table(
        f"Each step's best on {results.machine.card}, in TFLOP/s or TOP/s (share of the peer)",
        ["Step", *(f"{race.dtype}, {tables.shape_name(race.shape)}" for race in races)],
        rows,
    )


def _drawn(results: Results, kind: str) -> list[Race]:
    """bfloat16's ladder is left out beside float16's, which it repeats."""
    races = _of_kind(results, kind)
    repeated = any(race.dtype == "float16" for race in races)
    return [race for race in races if not (repeated and race.dtype == "bfloat16")]


def _drawn_estimates(results: Results) -> list[EstimatedRace]:
    """Those that have a time, and again without bfloat16's beside float16's."""
    races = [race for race in results.estimates if race.has_times]
    repeated = any(race.dtype == "float16" for race in races)
    return [race for race in races if not (repeated and race.dtype == "bfloat16")]


def pictures(results: Results) -> dict[str, bytes]:
    """PNG files by name."""
    files, times = {}, timed(results)
    if races := [*_drawn(results, "counts"), *(r for r in _counted(results) if r.ladder != "gemm")]:
        files["counts.png"] = plots.counts(races).png()
    if estimated := _drawn_estimates(results):
        files["estimates.png"] = estimate_plots.ladder(estimated).png()
    if races := _drawn(times, "rungs"):
        files["ladder.png"] = plots.ladder(races, times.machine.card).png()
    if races := _of_kind(times, "dispatch"):
        files["dispatch.png"] = plots.dispatch(races, times.machine.card).png()
    for ladder in ("w4a16", "w4a8"):
        if len(races := _sweep(times, ladder)) > 1:
            files[f"{ladder}.png"] = plots.by_tokens(races, times.machine.card).png()
    races = times.choices(list(LAYER_TOKENS), SWEEP_LAYER)
    if len({race.layout for race in races}) > 1 and not _counted(results):
        files["formats.png"] = plots.by_layout(races, times.machine.card).png()
    if races := [race for race in _of_kind(times, "rungs", "attention") if race.shape[3] > 1]:
        files["attention.png"] = plots.ladder(races, times.machine.card).png()
    return files


def page(results: Results, images: dict[str, bytes]) -> str:
    """HTML that needs no other file."""
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    times = timed(results)
    return environment.get_template("page.html").render(
        results=results,
        provenance=provenance(results),
        omissions=omissions(results),
        counts=count_tables(results),
        estimates=estimate_tables(results),
        timed_on=provenance(times),
        stages=stage_table(times),
        ladders=rung_tables(times),
        dispatch=dispatch_tables(times),
        images={name: base64.b64encode(png).decode() for name, png in images.items()},
        layers=layer_tables(times),
        eight_bits=eight_bit_tables(times),
        attention=attention_tables.library(times) + attention_rung_tables(times),
        rungs=RACED,
    )


def write(results: Results, folder: Path) -> Sequence[Path]:
    """Write the results, their plots and their page into a folder that exists.

    Raises FileExistsError rather than replace a file that no earlier run wrote.
    """
    output.save(results, folder / output.RESULTS)  # first, so that nothing after it can lose them
    images = pictures(results)
    output.save_page(page(results, images), images, folder)
    return [folder / name for name in (output.RESULTS, *images, output.PAGE)]
