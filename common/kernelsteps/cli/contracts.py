"""The commands that read JSON definitions."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import rich.progress
import typer

from kernelsteps.cli.terminal import BadInput, PlainConsole, complain, print_table, say
from kernelsteps.runtime import backends, simulator, sources
from kernelsteps.sim.printable import PlainStream, printable

if TYPE_CHECKING:
    from kernelsteps.cli.verify_run import Run


_Files = Annotated[
    list[Path],
    typer.Argument(metavar="FILE-OR-FOLDER...", help="Definitions, or workloads as .jsonl."),
]
_Axes = Annotated[list[str] | None, typer.Option(help="Such as M=64. May be repeated.")]


def _axes(texts: list[str] | None) -> dict[str, int]:
    found = {}
    for text in texts or ():
        if not (parts := re.fullmatch(r"\s*(.+?)\s*=\s*([0-9]{1,18})\s*", text)):
            raise BadInput(f"--axis is {text!r}, but must be a name and a whole size, as M=64")
        found[parts[1]] = int(parts[2])
    return found


def verify(
    files: _Files,
    axis: _Axes = None,
    kernel: Annotated[str | None, typer.Option(help="A rung, or `all`.")] = None,
    solution: Annotated[str | None, typer.Option(help="Your own, as file.py::run.")] = None,
    validate_only: Annotated[
        bool, typer.Option("--validate-only", help="Only check the files. No code is run.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, and no table.")] = False,
    traces: Annotated[
        Path | None, typer.Option(help="Add flashinfer-bench's Trace lines to this file.")
    ] = None,
) -> None:
    """Check the library's kernels, or your own, against JSON definitions.

    This runs each definition's `reference`, which is Python code: verify only files that you trust.
    """
    from kernelsteps.cli.verify_run import Run
    from kernelsteps.course import verify_report

    if kernel is not None and solution is not None:
        raise BadInput("--kernel and --solution both say what to run: leave one out")
    if validate_only and (axis or kernel or solution or traces):
        raise BadInput("--validate-only runs nothing, so it takes no option but --json")
    if traces and traces.suffix.lower() != ".jsonl":  # a slip must not add lines to a definition
        raise BadInput(f"--traces is {traces}, but must be a .jsonl file to add lines to")
    axes, found = _axes(axis), Run.of(files)
    if found.items and not validate_only:
        sources.use_nearest(Path.cwd())
        with _working() as report:
            found.require_axes(axes)
            found.verify(axes, kernel, solution, traces, report)

    valid = [str(item.file) for item in found.items]
    if as_json:
        print(
            verify_report.as_json(valid, found.errors, found.warnings, found.outcomes, found.card)
        )
        raise typer.Exit(found.status)
    for file in valid if validate_only else ():
        say(f"{file} is valid")
    if found.outcomes:
        print_table(
            verify_report.table([one for _, one in found.outcomes], str(found.card)), wrap=True
        )
    _complain(found)


def export(
    files: _Files,
    out: Annotated[Path, typer.Option(help="The top of the dataset.")],
    axis: _Axes = None,
) -> None:
    """Write definitions as a dataset for flashinfer-bench, with a workload for each."""
    from kernelsteps.cli.verify_run import Run
    from kernelsteps.definitions import flashinfer

    axes, found, written = _axes(axis), Run.of(files), list[Path]()
    for item in found.items:
        item.lines.clear()
    try:
        with _working() as report, backends.use_backend("sim"):  # so that any machine draws alike
            found.require_axes(axes)
            found.each_case(
                axes, lambda _, case: written.extend(flashinfer.export(case, out)), report
            )
    finally:
        for path in written:
            say(f"Wrote {path}")
    _complain(found)


@contextlib.contextmanager
def _working() -> Iterator[Callable[[str], None]]:
    """Gives a function that shows what is under way. A ValueError within is the user's mistake."""
    column = rich.progress.TextColumn("{task.description}", markup=False)
    terminal = PlainConsole(file=sys.stderr)
    settings = {"transient": True, "redirect_stdout": False, "disable": not terminal.is_terminal}
    try:
        with (
            rich.progress.Progress(column, console=terminal, **settings) as bar,  # type: ignore[arg-type]
            contextlib.redirect_stderr(PlainStream(sys.stderr)),  # for a reference's own prints
            simulator.quietly(),
        ):
            task = bar.add_task("")
            yield lambda text: bar.update(task, description=printable(text))
    except ValueError as error:
        raise BadInput(str(error).removeprefix("verify: ")) from None


def _complain(found: "Run") -> None:
    """Print the files' warnings and faults, and exit."""
    for kind, errors in (("warning", found.warnings), ("error", found.errors)):
        for line in (f"{one.file}: {fault}" for one in errors for fault in one.faults):
            complain(f"{kind}: {line}")
    raise typer.Exit(found.status)
