"""The exercises, as a notebook uses them. `kernelsteps check` does the same in a terminal."""

from typing import TYPE_CHECKING

from kernelsteps.course.exercises import catalogue, files, judge, terminal
from kernelsteps.runtime.sources import in_readers_copy

if TYPE_CHECKING:
    from kernelsteps.course.exercises.notebook import ExerciseReport

__all__ = ["check", "edit", "progress"]


@in_readers_copy
def check(name: str) -> "ExerciseReport":
    """Judge the exercise's file, in the simulator. A wrong kernel raises nothing."""
    from kernelsteps.course.exercises.notebook import (
        ExerciseReport,  # a terminal needs no matplotlib
    )

    exercise = catalogue.named(name)
    return ExerciseReport(judge.judge(exercise, files.current(exercise)))


@in_readers_copy
def edit(name: str, original: bool = False) -> None:
    """Add a cell with the exercise's file, or its `original` text. Running the cell checks it."""
    from IPython.core.getipython import get_ipython

    from kernelsteps.course import magic

    exercise = catalogue.named(name)
    if not (shell := get_ipython()):
        raise RuntimeError(f"edit: this is no notebook, so open {exercise.file} in an editor")
    magic.register(shell)
    code = files.original(exercise) if original else files.current(exercise)
    shell.set_next_input(f"%%cuda --exercise {exercise.name}\n{code.rstrip()}")


@in_readers_copy
def progress() -> None:
    """Print how every exercise stands."""
    print(terminal.progress())
