"""Run a reader's code on an exercise's cases, always in the simulator, and judge it."""

import contextlib
import io
import math
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from kernelsteps.course.exercises import files, sharing, speed
from kernelsteps.course.exercises.marks import Marks, blank
from kernelsteps.course.exercises.model import (
    TOO_SLOW,
    WRONG_OUTPUT,
    Case,
    Exercise,
    Goal,
    Out,
    TensorMapArgument,
    View,
)
from kernelsteps.runtime import backends, simulator
from kernelsteps.runtime.arrays import describe
from kernelsteps.runtime.call import calling
from kernelsteps.runtime.errors import CompileError, KernelError, TooSlowError
from kernelsteps.runtime.kernel import Kernel, build
from kernelsteps.sim.arrays import Array
from kernelsteps.sim.report import Report

State = Literal["not started", "wrong", "too slow", "passed"]

# No solution comes near either limit.
MAX_STEPS = 40_000  # for one case
MAX_SECONDS = 2.0  # of the processor's time, for all the cases together
_LEAST_SECONDS = 0.4  # that any case gets, so that a slow computer fails no right answer
_MOST_PRINTED_LINES = 20
_LARGEST_CONSTANT = 2**18  # more than any block has bytes of shared memory


@dataclass(frozen=True, repr=False)
class ExerciseOutcome:
    """`reason` is why it fails, even if it is not started."""

    exercise: Exercise
    state: State
    reason: str = ""
    evidence: str = ""
    printed: str = ""  # by the kernel, in the last case that ran
    marks: Marks | None = None  # of a wrong output
    report: Report | None = None  # of the last case, if all were right
    view: View | None = None  # the picture of that report which shows why it is too slow


def _compiled(exercise: Exercise, code: str, filename: str) -> Kernel:
    target = simulator.compiler(), simulator.CARD.architecture
    try:
        kernel = build(code, filename, exercise.name, *target, (), exercise.constants)
    except CompileError as error:
        if "kernelsteps_constant" not in str(error):
            raise
        build(code, filename, exercise.name, *target)  # the reader's own errors come first
        needed = ", ".join(exercise.constants)
        raise CompileError(f"The launch is worked out from {needed}: keep them defined.") from None
    for name, value in kernel.constants.items():
        if not 0 < value <= _LARGEST_CONSTANT:
            raise CompileError(f"{name} is {value}, and no launch can be worked out from that.")
    return kernel


def _launch(kernel: Kernel, case: Case) -> dict[str, Array]:
    """Every array as the kernel left it."""
    data = {}
    for name, value in case.arguments.items():
        if isinstance(value, Out):
            data[name] = blank(value)
        elif isinstance(
            given := value.matrix if isinstance(value, TensorMapArgument) else value, np.ndarray
        ):
            data[name] = given.copy()
    arrays = {name: describe(kernel.name, f"`{name}`", array) for name, array in data.items()}
    listed = list(arrays.values())
    with calling(kernel.name, listed, listed) as call:
        values: list[object] = []
        for name, value in case.arguments.items():
            if isinstance(value, TensorMapArgument):
                view = call.view(arrays[name])
                stack = view.contiguous(view.pointer, (1, *view.shape), view.dtype)
                values.append(call.tensor_map(stack, value.rows))
            else:
                values.append(call.view(arrays[name]) if name in arrays else value)
        call.launch(kernel, case.grid, case.block, values, case.shared_bytes)
    return data


def _try(exercise: Exercise, kernel: Kernel, case: Case) -> ExerciseOutcome:
    def wrong(reason: str, evidence: str, marks: Marks | None = None) -> ExerciseOutcome:
        launch = f"With {case.label}, a grid of {case.grid} and blocks of {case.block}:"
        return ExerciseOutcome(exercise, "wrong", reason, f"{launch}\n\n{evidence}", marks=marks)

    try:
        with simulator.recording() as reports:
            arrays = _launch(kernel, case)
    except KernelError as error:
        # The verdict names the diagnosis, and here the limits cannot be raised.
        text = re.sub(r"^\w+, in the simulator: .*\n\n| If it only needs longer.*", "", str(error))
        return wrong(error.diagnosis or "bad launch", text)
    except TooSlowError as error:
        _, _, place = str(error).partition("a loop may be endless")
        return wrong("endless loop", f"It was still running when its time was up{place or '.'}")
    except MemoryError:
        return wrong("bad launch", "Its own arrays take more memory than this computer has.")
    except (TypeError, ValueError) as error:
        parameters = ", ".join(case.arguments)
        return wrong("bad launch", f"{error}\n\nThe kernel is given {parameters}, in that order.")
    for name, given in case.arguments.items():
        if isinstance(given, np.ndarray) and given.tobytes() != arrays[name].tobytes():
            return wrong("changes an input", f"The kernel changed {name}, which it may only read.")
        if isinstance(given, Out) and (marks := Marks.of(name, given, arrays[name])).marks.any():
            return wrong(WRONG_OUTPUT, marks.words(), marks)
    return ExerciseOutcome(exercise, "passed", report=reports[0])


def _standing(goal: Goal, report: Report) -> str:
    figure = goal.measure(report)
    text = f"{goal.name}: {figure:,.9g}, and the goal is {goal.limit:,.9g}"
    text += " or more" if goal.at_least else " or less" * (goal.limit > 0)
    if not goal.is_met(report) and (count := goal.by_line):
        number = max(report.lines, key=lambda number: count(report.lines[number]))
        share = f"{count(report.lines[number]):,} of them come from"
        text += f". {share}\n    {report.file}:{number}:  {report.source[number]}"
    return text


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


def _shortened(printed: str) -> str:
    lines = [line[:200] for line in printed.splitlines()]
    more = len(lines) - _MOST_PRINTED_LINES
    return "\n".join(lines[:_MOST_PRINTED_LINES] + [f"(and {more:,} more lines)"] * (more > 0))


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
        outcome = replace(outcome, printed=_shortened(printed.getvalue()))
        if not (report := outcome.report):
            return outcome

    assert report
    lines = [f"It is right on all {len(cases)} cases, and the simulator finds no mistake:"]
    lines += [f"    {one.label}" for one in cases]
    standings = [_standing(goal, report) for goal in exercise.goals]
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


def judge(exercise: Exercise, code: str, filename: str = "") -> ExerciseOutcome:
    """Whatever the code does, this returns. Messages call it `filename`, or by the exercise."""
    with backends.use_backend("sim", check=True, max_steps=MAX_STEPS, max_seconds=MAX_SECONDS):
        outcome = _run(exercise, code.removeprefix("\ufeff"), filename or f"{exercise.name}.cu")
    return outcome if files.is_started(exercise, code) else replace(outcome, state="not started")


def state(exercise: Exercise) -> State:
    """That of the reader's file, which is run only if it has been started."""
    code = files.current(exercise)
    return judge(exercise, code).state if files.is_started(exercise, code) else "not started"
