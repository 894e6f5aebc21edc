"""An outcome in words, for a terminal and a notebook alike."""

import os

from kernelsteps.course.exercises import files
from kernelsteps.course.exercises.judge import ExerciseOutcome
from kernelsteps.course.exercises.model import Exercise
from kernelsteps.runtime.copy_record import is_clone

NO_COPY = "This is no copy of the course. Make one with `kernelsteps init DIR`, and work there."


def place(exercise: Exercise) -> str:
    """The reader's file, from the working directory."""
    return os.path.relpath(files.path(exercise))


def missing_file(exercise: Exercise) -> str:
    """What to do if the reader has no file to work in. Otherwise nothing."""
    if not files.is_own_copy():
        return NO_COPY
    if not files.path(exercise).exists() and is_clone(files.top()):
        return f"The file is missing. `git restore {place(exercise)}` brings it back."
    if not files.path(exercise).exists():
        return (
            "The file is missing. `kernelsteps init .`, at the top of the course, brings it back."
        )
    return ""


def verdict(outcome: ExerciseOutcome) -> str:
    """Such as "wrong: data race"."""
    if outcome.state == "wrong" and not outcome.reason.startswith("wrong"):
        return f"wrong: {outcome.reason}"
    if outcome.state == "too slow":
        return "right, but too slow"
    return outcome.reason if outcome.state == "wrong" else outcome.state


def shows_evidence(outcome: ExerciseOutcome) -> bool:
    """Lines that are still blank need no diagnosis."""
    return outcome.state != "not started" or outcome.exercise.kind != "fill in"


def evidence(outcome: ExerciseOutcome, with_map: bool) -> str:
    """What the check found."""
    parts = [outcome.evidence]
    if outcome.state == "not started":
        parts.insert(0, f"As it stands: {outcome.reason}.")
    if outcome.marks and with_map:
        parts.append(outcome.marks.map())
    if outcome.printed:
        parts.append(f"The kernel printed:\n{outcome.printed}")
    return "\n\n".join(parts)
