"""Run a reader's code on an exercise's cases, always in the simulator, and judge it."""

import contextlib
import io
import math
import re
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kernelsteps.course.exercises import files, project_judge, running, sharing, speed
from kernelsteps.course.exercises.marks import Marks, blank
from kernelsteps.course.exercises.model import (
    TOO_SLOW,
    WRONG_OUTPUT,
    Case,
    Exercise,
    Out,
    TensorMapArgument,
    View,
)
from kernelsteps.course.exercises.outcome import ExerciseOutcome
from kernelsteps.course.exercises.project import Project
from kernelsteps.runtime import backends, simulator
from kernelsteps.runtime.errors import CompileError, KernelError, TooSlowError
from kernelsteps.runtime.kernel import Kernel
from kernelsteps.sim.arrays import Array
from kernelsteps.sim.report import Report

# No solution comes near either limit.
MAX_STEPS = 40_000  # for one case
MAX_SECONDS = 2.0  # of the processor's time, for all the cases together
_LEAST_SECONDS = 0.4  # that any case gets, so that a slow computer fails no right answer


def _compiled(exercise: Exercise, code: str, filename: str) -> Kernel:
    with backends.use_backend("sim"):
        return running.compiled(code, filename, exercise.name, exercise.constants)


def _launch(kernel: Kernel, case: Case) -> dict[str, Array]:
    """Run the case on copies of its arrays, and give them as the kernel left them."""
    data, arguments = {}, dict(case.arguments)
    for name, value in case.arguments.items():
        if isinstance(value, TensorMapArgument):
            data[name] = value.matrix.copy()
            arguments[name] = replace(value, matrix=data[name])
        elif isinstance(value, Out | np.ndarray):
            arguments[name] = data[name] = blank(value) if isinstance(value, Out) else value.copy()
    running.start(kernel, replace(case, arguments=arguments), list(data.values()))
    return data


def _try(exercise: Exercise, kernel: Kernel, case: Case) -> ExerciseOutcome:
    def wrong(reason: str, evidence: str, marks: Marks | None = None) -> ExerciseOutcome:
        text = running.in_case(case, evidence)
        return ExerciseOutcome(exercise, "wrong", reason, text, marks=marks)

    arrays: dict[str, Array] = {}
    with simulator.recording() as reports:
        if failure := running.failure_of(lambda: arrays.update(_launch(kernel, case)), case):
            return wrong(*failure)
    for name, given in case.arguments.items():
        if isinstance(given, np.ndarray) and given.tobytes() != arrays[name].tobytes():
            return wrong("changes an input", f"The kernel changed {name}, which it may only read.")
        if isinstance(given, Out) and (marks := Marks.of(name, given, arrays[name])).marks.any():
            return wrong(WRONG_OUTPUT, marks.words(), marks)
    return ExerciseOutcome(exercise, "passed", report=reports[0])


def _long_loop(exercise: Exercise, kernel: Kernel, case: Case) -> str:
    """Words for a loop in which a few threads do the work of many, if there is one."""
    if exercise.most_steps is None:
        return ""
    with (
        backends.use_backend("sim", check=False, max_steps=exercise.most_steps),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        outcome = _try(exercise, kernel, case)
    if outcome.reason != "endless loop":
        return ""
    quoted = "".join(re.findall(r"\n    .*", outcome.evidence))
    return (
        f"Some threads are still in a loop after {exercise.most_steps:,} instructions, so they do "
        f"work that is meant for others. Give each thread its own element.{quoted}"
    )


def _unfair_block(kernel: Kernel, case: Case) -> str:
    """Words for a first block that does the work of others, or none, if it does."""
    if math.prod(case.grid) == 1:
        return ""
    with backends.use_backend("sim", check=False), contextlib.redirect_stdout(io.StringIO()):
        try:
            arrays = _launch(*sharing.first_block_alone(kernel, case))
        except (KernelError, TooSlowError):  # it waits for the others
            return ""
    return sharing.among_blocks(case, arrays)


def _unshared_work(
    exercise: Exercise, kernel: Kernel, cases: Sequence[Case], report: Report
) -> str:
    """Words for a few blocks or threads that do the work of all. `report` is the last case's."""
    workers, widest = exercise.workers, max(cases, key=lambda case: math.prod(case.grid))
    return (
        _long_loop(exercise, kernel, cases[-1])
        or _unfair_block(kernel, widest)
        or (sharing.among_threads(workers, cases[-1], report) if workers else "")
    )


def _speed(exercise: Exercise, kernel: Kernel, case: Case, least: float) -> tuple[bool, str]:
    """Whether the estimate of this case meets the goal, and the words for that."""
    original = _compiled(exercise, files.original(exercise), f"{exercise.name}.cu")
    *_, its_case = exercise.cases(original.constants)
    return speed.standing(lambda: _launch(kernel, case), lambda: _launch(original, its_case), least)


def _run(exercise: Exercise, code: str, filename: str) -> ExerciseOutcome:
    try:
        kernel = _compiled(exercise, code, filename)
    except CompileError as error:
        return ExerciseOutcome(exercise, "wrong", "does not compile", str(error))
    cases = list(exercise.cases(kernel.constants))
    deadline = time.thread_time() + MAX_SECONDS
    for case in cases:
        seconds = max(deadline - time.thread_time(), _LEAST_SECONDS)
        with (
            backends.use_backend("sim", max_seconds=seconds),
            contextlib.redirect_stdout(io.StringIO()) as printed,
        ):
            outcome = _try(exercise, kernel, case)
        outcome = replace(outcome, printed=running.shortened(printed.getvalue()))
        if not (report := outcome.report):
            return outcome

    assert report
    lines = [f"It is right on all {len(cases)} cases, and the simulator finds no mistake:"]
    lines += [f"    {one.label}" for one in cases]
    standings = [running.standing(goal, report) for goal in exercise.goals]
    views: list[View] = [goal.view for goal in exercise.goals if not goal.is_met(report)]
    if exercise.speedup:
        fast, words = _speed(exercise, kernel, case, exercise.speedup)
        standings.insert(0, words)
        if not fast:
            views.append("pipeline")
    if unshared := _unshared_work(exercise, kernel, cases, report):
        standings.append(unshared)
        views.append("source")
    if standings:
        lines += ["", f"With {case.label}:", *standings]
    outcome = replace(outcome, evidence="\n".join(lines))
    return replace(outcome, state="too slow", reason=TOO_SLOW, view=views[0]) if views else outcome


def judge(exercise: Exercise | Project, code: str, filename: str = "") -> ExerciseOutcome:
    """Whatever the code does, this returns. Messages call it `filename`, or by the exercise."""
    code, filename = code.removeprefix("\ufeff"), filename or f"{exercise.name}.cu"
    if isinstance(exercise, Project):
        return project_judge.judge(exercise, code, filename)
    with backends.use_backend("sim", check=True, max_steps=MAX_STEPS, max_seconds=MAX_SECONDS):
        outcome = _run(exercise, code, filename)
    return outcome if files.is_started(exercise, code) else replace(outcome, state="not started")


def standing(exercise: Exercise | Project) -> ExerciseOutcome:
    """The outcome of the reader's file, which is run only if it has been started."""
    code = files.current(exercise)
    started = files.is_started(exercise, code)
    return judge(exercise, code) if started else ExerciseOutcome(exercise, "not started")
