"""What `kernelsteps check` prints."""

import itertools
import os
import textwrap

from kernelsteps.course.exercises import catalogue, files, judge, wording
from kernelsteps.course.exercises.judge import ExerciseOutcome
from kernelsteps.course.exercises.model import Exercise


def _wrapped(text: str) -> str:
    return "\n\n".join(
        textwrap.fill(paragraph, 96, break_on_hyphens=False) for paragraph in text.split("\n\n")
    )


def outcome(found: ExerciseOutcome) -> str:
    """The verdict, its evidence, and what to do next."""
    exercise = found.exercise
    parts = [f"{exercise.name}: {wording.verdict(found)}"]
    if found.state == "not started":
        parts.append(_wrapped(exercise.task))
    if wording.shows_evidence(found):
        parts.append(wording.evidence(found, with_map=True))
    if found.state == "passed":
        solution = files.top() / exercise.solution
        parts.append(f"Compare it with {os.path.relpath(solution)}")
    else:
        hint = f"For a hint: kernelsteps check {exercise.name} --hint 1"
        parts.append(wording.missing_file(exercise) or f"Edit {wording.place(exercise)}\n{hint}")
    return "\n\n".join(parts)


def hints(exercise: Exercise, count: int) -> str:
    """The first so many."""
    total = len(exercise.hints)
    shown = [f"Hint {n} of {total}: {hint}" for n, hint in enumerate(exercise.hints[:count], 1)]
    last = f"The solution is in {exercise.solution}" if count >= total else ""
    return "\n\n".join([*map(_wrapped, shown), last]).rstrip()


def progress() -> str:
    """A line for each exercise, and the next one to do."""
    states, lines = [(exercise, judge.state(exercise)) for exercise in catalogue.ALL], []
    for stage, group in itertools.groupby(states, lambda pair: pair[0].stage):
        lines.append(stage)
        lines += [f"  {one.name:22}{one.kind:15}{state}" for one, state in group]
    left = [exercise for exercise, state in states if state != "passed"]
    summary = f"{len(states) - len(left)} of {len(states)} passed."
    return "\n".join(
        [*lines, "", summary + (f" Next: kernelsteps check {left[0].name}" if left else "")]
    )
