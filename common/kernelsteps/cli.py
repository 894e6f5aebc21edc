"""The `kernelsteps` command. It exits with 0, with 1 if a check failed, or with 2 on bad input."""

import contextlib
import functools
import io
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import rich.box
import rich.progress
import rich.table
import typer
from rich.console import Console

from kernelsteps.course import copy_out
from kernelsteps.course.doctor import findings
from kernelsteps.ops.gemm_ladder import RACED_TYPES
from kernelsteps.ops.ladders import RACED, STAGES
from kernelsteps.ops.product import MAX_EXTENT
from kernelsteps.runtime import backends, dtypes, sources
from kernelsteps.runtime.dtypes import DType
from kernelsteps.runtime.errors import CompileError, KernelError, SetupError, TooSlowError

if TYPE_CHECKING:
    from kernelsteps.course.tables import Table
    from kernelsteps.course.verify_run import Run

app = typer.Typer(
    help="LLM kernels, step by step.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
console = Console(markup=False, emoji=False, highlight=False)


class BadInput(Exception):
    """A mistake on the command line."""


def _stage(text: str) -> str:
    for stage in STAGES:
        short = stage.partition("_")[0]
        if Path(text).name in (stage, short, short.removeprefix("step")):
            return stage
    raise BadInput(f"there is no stage {text!r}: choose from {', '.join(STAGES)}, or their numbers")


def _sizes(text: str) -> tuple[int, ...]:
    """None at all, unless every part is a number."""
    parts = [part.strip() for part in re.split("[xX×,]", text)]
    return tuple(map(int, parts)) if all(re.fullmatch("[0-9]{1,10}", x) for x in parts) else ()


def _shape(text: str) -> tuple[int, int, int]:
    if len(sizes := _sizes(text)) in (1, 3):
        m, n, k = (sizes * 3)[:3]
        if max(m * n, m * k, n * k) > 2**40:
            raise BadInput(f"--shape is {text!r}, which no card has the memory for")
        if min(m, n, k) > 0 and max(m, n, k) <= MAX_EXTENT:
            return m, n, k
    raise BadInput(
        f"--shape is {text!r}, but must be one size, or three as MxNxK, each from 1 to {MAX_EXTENT}"
    )


def _dtype(text: str) -> DType:
    if (dtype := dtypes.BY_NAME.get(text.lower())) and dtype in RACED_TYPES:
        return dtype
    raise BadInput(f"--dtype is {text!r}, but must be {dtypes.listed(list(RACED_TYPES))}")


def _say(text: str) -> None:
    console.print(text, soft_wrap=True)


def _print(table: "Table", wrap: bool = False) -> None:
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, name in enumerate(table.header):
        name = re.sub(r"(?<=\d)×", "\n×", name)  # three sizes take three lines
        name = name.replace(" ", "\n") if index and len(table.header) > 5 else name
        grid.add_column(
            name, justify="right" if index else "left", no_wrap=not (index or wrap), overflow="fold"
        )
    for row in table.rows:
        grid.add_row(*row)
    _say(table.title)
    # A pipe has no width, and whoever searches it for a name wants that whole.
    (
        Console(markup=False, emoji=False, width=250)
        if wrap and not console.is_terminal
        else console
    ).print(grid)
    for note in table.notes:
        _say(note)


@app.command()
def run(
    stages: Annotated[
        list[str] | None,
        typer.Argument(metavar="[STAGE]...", help="Folders or numbers; all by default."),
    ] = None,
    out: Annotated[Path, typer.Option(help="The folder for the results.")] = Path("results"),
    shape: Annotated[
        list[str] | None, typer.Option(help="One size, or MxNxK. May be repeated.")
    ] = None,
    dtype: Annotated[
        list[str] | None, typer.Option(help="float32, float16, bfloat16 or int8. May be repeated.")
    ] = None,
) -> None:
    """Check and time every rung, then write results.json, plots and an HTML page.

    Without a GPU, check and count them in the simulator, and show stored times.
    """
    chosen = [_stage(text) for text in stages or STAGES]
    shapes = list(dict.fromkeys(map(_shape, shape or [])))
    types = list(dict.fromkeys(map(_dtype, dtype))) if dtype else list(RACED_TYPES)
    if not any(rung.stage in chosen and t in rung.types for rung in RACED for t in types):
        raise BadInput(f"no rung of {', '.join(chosen)} takes {dtypes.listed(types)}")
    root = sources.use_nearest(Path.cwd())
    simulated = backends.backend() == "sim"

    import torch

    from kernelsteps.course import attention_tables, report, tables
    from kernelsteps.course.run import Job, measure, plan
    from kernelsteps.measure.machine import measuring_card

    card = backends.card() if simulated else measuring_card()
    if not (jobs := plan(card, chosen, types, shapes)):
        raise BadInput(
            "there is nothing to run: weights in blocks need float16 or bfloat16, with K a "
            "multiple of 32, and attention takes no --shape"
        )
    out.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=out).close()  # find out now, and not after minutes of measuring
    _say(f"Running {'in' if simulated else 'on'} {card.name}, with the kernels in {root}")
    bar = rich.progress.Progress(
        *rich.progress.Progress.get_default_columns()[:2],
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeElapsedColumn(),
        console=console,
    )

    def tracked() -> Iterator[Job]:
        task = bar.add_task("", total=len(jobs))
        for job in jobs:
            what = "every rung" if job.kernels else job.problem.layout
            label = f"{job.problem.dtype} {tables.shape_name(job.problem.shape)}, {what}"
            bar.update(task, description=f"{label:32}")
            yield job
            bar.advance(task)
        bar.update(task, description="Counted" if simulated else "Measured")

    try:
        with bar:
            results = measure(tracked())
    except torch.OutOfMemoryError:
        raise BadInput(
            f"{card.name} has too little free memory for this: choose a smaller --shape"
        ) from None
    except TooSlowError:
        raise BadInput(
            "this would take the simulator too long: choose a --shape of 512 or less, or allow "
            "more seconds for a launch with KERNELSTEPS_MAX_SECONDS"
        ) from None

    written = report.write(results, out)
    for table in report.count_tables(results):
        _print(table)
    if simulated:
        times = report.timed(results)
        shown = [report.stage_table(times), *report.layer_tables(times)[:1]]
        shown += report.eight_bit_tables(times) + attention_tables.library(times)
        if any(table.rows for table in shown):
            _say("The simulator has no times. These came with the course:")
    else:
        shown = report.rung_tables(results) + report.dispatch_tables(results)
        shown += report.layer_tables(results) + report.eight_bit_tables(results)
        shown += report.attention_rung_tables(results) + attention_tables.library(results)
    for table in shown:
        if table.rows:
            _print(table)
    _say(f"Wrote {', '.join(map(str, written))}")
    if results.failures:
        _say(
            f"Wrong results from {', '.join(dict.fromkeys(e.kernel for _, e in results.failures))}"
        )
        raise typer.Exit(1)


@app.command()
def study(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[STUDY]...", help="Such as gemv, fp8 or conv2d; all by default."),
    ] = None,
    out: Annotated[Path, typer.Option(help="The folder for the results.")] = Path("results"),
) -> None:
    """Check and time the operators beside the ladders, and write a file for each study.

    Without a GPU, show the stored times.
    """
    sources.use_nearest(Path.cwd())

    import torch

    from kernelsteps.course import studies
    from kernelsteps.course.study_report import Findings

    try:
        chosen = {name: studies.named("study", name) for name in names or studies.STUDIES}
    except ValueError as error:
        raise BadInput(str(error).removeprefix("study: ")) from None
    if not (simulated := backends.backend() == "sim"):
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    right = True
    for name, one in chosen.items():
        bar = functools.partial(
            rich.progress.track, description=one.title, console=console, transient=True
        )
        try:
            results = studies.measure(name, bar)
        except torch.OutOfMemoryError:
            raise BadInput(f"the card has too little free memory for the study {name}") from None
        _print(Findings(results).table())
        right &= not results.failures
        if not simulated:
            results.save(path := out / f"{name}.json")
            _say(f"Wrote {path}\n")
    raise typer.Exit(0 if right else 1)


@app.command()
def check(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[EXERCISE]...", help="Names, files, or stages for all of theirs."),
    ] = None,
    hint: Annotated[int, typer.Option(help="Show this many of the hints instead.")] = 0,
) -> None:
    """Judge your exercises, in the simulator. With no argument, show your progress."""
    from kernelsteps.course.exercises import catalogue, files, judge, terminal

    chosen = []
    for name in names or ():
        if re.fullmatch(r"[0-9]+|step[0-9]+(_\w+)?", Path(name).name):
            chosen += [one for one in catalogue.ALL if one.stage == _stage(name)]
            continue
        try:
            chosen.append(catalogue.named(name))
        except ValueError as error:
            raise BadInput(str(error)) from None
    if hint and (hint < 0 or len(chosen) != 1):
        raise BadInput("--hint takes a number from 1, and goes with one exercise")
    sources.use_nearest(Path.cwd())
    for name in names or ():
        if name.endswith(".cu") and Path(name).exists():
            own = files.path(catalogue.named(name))
            if not (own.exists() and own.samefile(name)):
                raise BadInput(f"{name} is not the exercise's file, which here is {own}")

    if hint:
        _say(terminal.hints(chosen[0], hint))
    elif not chosen:
        _say(terminal.progress())
    else:
        passed = True
        for index, exercise in enumerate(dict.fromkeys(chosen)):
            outcome = judge.judge(exercise, files.current(exercise))
            _say(f"\n{'─' * 60}\n" * (index > 0) + terminal.outcome(outcome))
            passed &= outcome.state == "passed"
        raise typer.Exit(0 if passed else 1)


@app.command()
def profile(
    rung: Annotated[str, typer.Argument(metavar="RUNG", help="Such as gemm_naive.")],
    dtype: Annotated[str | None, typer.Option(help="float32, float16, bfloat16 or int8.")] = None,
    shape: Annotated[
        str | None, typer.Option(help="One size, MxNxK, or attention's six sizes.")
    ] = None,
    nsight: Annotated[bool, typer.Option(help="Ask Nsight Compute too, if it is there.")] = True,
) -> None:
    """Say what limits a rung, and what to try next. Without a GPU, say it for a stored H100."""
    element = None if dtype is None else _dtype(dtype)
    sizes = None if shape is None else _sizes(shape)
    if sizes == ():
        raise BadInput(
            f"--shape is {shape!r}, but must be one size, three as MxNxK, or attention's six"
        )
    if sizes and len(sizes) == 1 and not rung.startswith("attention"):
        sizes *= 3
    sources.use_nearest(Path.cwd())

    import torch

    from kernelsteps.course import profiling

    try:
        _say(repr(profiling.profile(rung, dtype=element, shape=sizes, nsight=nsight)))
    except (TypeError, ValueError) as error:
        raise BadInput(str(error)) from None
    except (MemoryError, torch.OutOfMemoryError):
        raise BadInput("there is too little free memory: choose a smaller --shape") from None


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


@app.command()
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
    """Hold the library's kernels, or your own, against JSON definitions.

    This runs each definition's `reference`, which is Python code: verify only files that you trust.
    """
    from kernelsteps.course import verify_report
    from kernelsteps.course.verify_run import Run

    if kernel is not None and solution is not None:
        raise BadInput("--kernel and --solution both say what to run: leave one out")
    if validate_only and (axis or kernel or solution or traces):
        raise BadInput("--validate-only runs nothing, so it takes no option but --json")
    axes, found = _axes(axis), Run.of(files)
    if found.items and not validate_only:
        sources.use_nearest(Path.cwd())
        with _working() as say:
            found.require_axes(axes)
            found.verify(axes, kernel, solution, traces, say)

    valid = [str(item.file) for item in found.items]
    if as_json:
        print(
            verify_report.as_json(valid, found.errors, found.warnings, found.outcomes, found.card)
        )
        raise typer.Exit(found.status)
    for file in valid if validate_only else ():
        _say(verify_report.printable(f"{file} is valid"))
    if found.outcomes:
        _print(verify_report.table([one for _, one in found.outcomes], str(found.card)), wrap=True)
    _complain(found)


@app.command()
def export(
    files: _Files,
    out: Annotated[Path, typer.Option(help="The top of the dataset.")],
    axis: _Axes = None,
) -> None:
    """Write definitions as a dataset for flashinfer-bench, with a workload for each."""
    from kernelsteps.course.verify_report import printable
    from kernelsteps.course.verify_run import Run
    from kernelsteps.definitions import flashinfer

    axes, found, written = _axes(axis), Run.of(files), list[Path]()
    for item in found.items:
        item.lines.clear()
    try:
        with _working() as say, backends.use_backend("sim"):  # so that any machine draws alike
            found.require_axes(axes)
            found.each_case(axes, lambda _, case: written.extend(flashinfer.export(case, out)), say)
    finally:
        for path in written:
            _say(printable(f"Wrote {path}"))
    _complain(found)


@contextlib.contextmanager
def _working() -> Iterator[Callable[[str], None]]:
    """Gives a function that shows what is under way. A ValueError within is the user's mistake."""
    from kernelsteps.course.verify_report import printable

    column = rich.progress.TextColumn("{task.description}", markup=False)
    terminal = Console(stderr=True)
    settings = {"transient": True, "redirect_stdout": False, "disable": not terminal.is_terminal}
    try:
        with rich.progress.Progress(column, console=terminal, **settings) as bar:  # type: ignore[arg-type]
            task = bar.add_task("")
            yield lambda text: bar.update(task, description=printable(text))
    except ValueError as error:
        raise BadInput(printable(str(error).removeprefix("verify: "))) from None


def _complain(found: "Run") -> None:
    """Print the files' warnings and faults, and exit."""
    from kernelsteps.course.verify_report import printable

    for kind, errors in (("warning", found.warnings), ("error", found.errors)):
        for line in (f"{one.file}: {fault}" for one in errors for fault in one.faults):
            print(printable(f"{kind}: {line}"), file=sys.stderr)
    raise typer.Exit(found.status)


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where the copy goes.")],
) -> None:
    """Copy the lessons and kernels to a folder of your own. No file there is overwritten."""
    added, kept = copy_out.copy_out(folder)
    for file in kept:
        _say(f"Kept your {file}, which differs from this version's")
    _say(f"Added {len(added)} files to {folder}. Start with {STAGES[0]}, in `jupyter lab`.")


@app.command()
def doctor() -> None:
    """Say what was found, what is missing, and how to get it."""
    fine = True
    for finding in findings():
        _say(f"{finding.state:8}{finding.subject:10}{finding.text}")
        fine &= finding.state != "MISSING"
    raise typer.Exit(0 if fine else 1)


def main() -> None:
    """Run the command. A user's mistake gets one message, and no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack some of our characters
        sys.stdout.reconfigure(errors="replace")
    try:
        app()
    except (BadInput, SetupError, CompileError, KernelError, OSError) as error:
        print(f"kernelsteps: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, CompileError | KernelError) else 2)
