"""The command that measures a card for estimates."""

import dataclasses
import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import rich.progress
import typer

from kernelsteps.cli.terminal import BadInput, console, print_table, say
from kernelsteps.runtime import backends, user_folders

if TYPE_CHECKING:
    from kernelsteps.bench.probed_cards import ProbedCard
    from kernelsteps.bench.report.tables import Table


def probe(
    output: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write the card here, and not among your own cards."),
    ] = None,
) -> None:
    """Measure this GPU's latencies and rates, so that times on it can be estimated anywhere."""
    if backends.backend() == "sim":
        reason = backends.why_no_gpu() or "KERNELSTEPS_BACKEND chooses the simulator"
        raise BadInput(f"probing a card needs a GPU, but {reason}")
    path = _prepared(output, backends.card().name)

    from kernelsteps.bench import probes

    bar = functools.partial(
        rich.progress.track, description="Probing", console=console, transient=True
    )
    probed = probes.record(probes.measure(bar))
    print_table(_table(probed))
    probed.save(path)
    say(f"Wrote {path}")


def _prepared(output: Path | None, card: str) -> Path:
    """Where the card will go. A place that cannot take it is refused before anything runs."""
    from kernelsteps.bench import probed_cards

    if output is None:
        if not (folder := probed_cards.own_folder()):
            raise BadInput(f"{user_folders.NO_HOME}: say where the card goes with --output")
        output = folder / f"{probed_cards.slug(card)}.json"
    elif output.exists():
        try:
            probed_cards.load(output)
        except ValueError as error:
            raise BadInput(f"--output replaces only a card's file, and {error}") from None
    output.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(output.parent, os.W_OK):
        raise BadInput(f"{output.parent} cannot be written: choose another place with --output")
    return output


def _row(name: str, value: float | None) -> tuple[str, str, str]:
    if value is None:
        return name, "none", ""
    if name == "clock":
        return name, f"{value / 1e6:,.0f}", "MHz"
    if isinstance(value, int):
        return name, f"{value / 1024:,.0f}", "KiB"
    units = {"bytes": "bytes a cycle", "flops": "FLOP a cycle and SM"}
    digits = f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return name, digits, units.get(name.rpartition("_")[2], "cycles")


def _table(probed: "ProbedCard") -> "Table":
    from kernelsteps.bench.report.tables import Table

    rows = [_row(*field) for field in dataclasses.asdict(probed.speeds).items()]
    return Table(
        f"{probed.card.name}, with driver {probed.driver}", ("Probe", "Value", "Unit"), rows
    )
