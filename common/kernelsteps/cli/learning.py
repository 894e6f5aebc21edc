"""The commands that set a reader up, and judge their exercises."""

import re
from pathlib import Path
from typing import Annotated

import typer

from kernelsteps.cli import copy_out
from kernelsteps.cli.doctor import findings
from kernelsteps.cli.terminal import BadInput, say, stage_named
from kernelsteps.runtime import sources

_FIRST_LESSON = "step1_fp32_gemm/fp32_gemm.ipynb"


def check(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[EXERCISE]...", help="Names, files, or stages for their exercises."
        ),
    ] = None,
    hint: Annotated[int, typer.Option(help="Show this many of the hints instead.")] = 0,
) -> None:
    """Judge your exercises and projects, in the simulator. With no argument, show your progress."""
    from kernelsteps.course.exercises import catalogue, files, judge, terminal
    from kernelsteps.course.exercises.model import Exercise
    from kernelsteps.course.exercises.project import Project

    chosen: list[Exercise | Project] = []
    for name in names or ():
        if re.fullmatch(r"[0-9]+|step[0-9]+(_\w+)?", Path(name).name):
            chosen += [one for one in catalogue.ALL if one.stage == stage_named(name)]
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
        say(terminal.hints(chosen[0], hint))
    elif not chosen:
        say(terminal.progress())
    else:
        passed = True
        for index, exercise in enumerate(dict.fromkeys(chosen)):
            outcome = judge.judge(exercise, files.current(exercise))
            say(f"\n{'─' * 60}\n" * (index > 0) + terminal.outcome(outcome))
            passed &= outcome.state == "passed"
        raise typer.Exit(0 if passed else 1)


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where the copy goes.")],
) -> None:
    """Copy the lessons and kernels to a folder of your own, or upgrade a copy. Edits are kept."""
    changes = copy_out.copy_out(folder)
    for file, remark in changes.kept.items():
        say(f"Kept your {file}, {remark}.")
    if changes.replaced or changes.removed:
        say(
            f"Of the files that you had not changed, {len(changes.replaced)} were replaced and "
            f"{len(changes.removed)} removed."
        )
    say(f"Added {len(changes.added)} files to {folder.absolute()}")
    say(f"To begin, run `jupyter lab` in that folder, and open {_FIRST_LESSON}.")


def doctor() -> None:
    """Say what was found, what is missing, and how to get it."""
    fine = True
    for finding in findings():
        say(f"{finding.state:8}{finding.subject:10}{finding.text}")
        fine &= finding.state != "MISSING"
    raise typer.Exit(0 if fine else 1)
