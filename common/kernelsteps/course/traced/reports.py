"""Get the report that a picture is drawn from, and find the lines that the reader means."""

from collections.abc import Sequence

from kernelsteps.course.readers_kernels import AnyKernel, launched, own_report, problem_for
from kernelsteps.runtime import simulator
from kernelsteps.runtime.sources import in_readers_copy
from kernelsteps.sim.faults import SourceLine, Where
from kernelsteps.sim.report import Report

Line = int | str  # a number in the kernel's file, or a piece of a line's text


@in_readers_copy
def run(
    kernel: AnyKernel,
    dtype: object = None,
    shape: Sequence[int] | None = None,
    *,
    operation: str = "gemm",
) -> Report:
    """Simulate a rung on a small problem, as `lesson.counts` does.

    A function that launches your own kernel gets the arrays of the `operation`, and the report is
    that of its longest launch.
    """
    from kernelsteps.bench import counts  # only now, since it needs torch

    if report := own_report("traced", kernel):
        if dtype is not None or shape is not None:
            raise TypeError("traced: dtype and shape are for a rung or a function: leave them out")
        return report
    problem = problem_for("traced", [kernel], dtype, shape, operation)
    if callable(kernel):
        return max(launched("traced", kernel, problem), key=lambda one: one.counters.instructions)
    with simulator.recording() as reports:
        counts.count(problem, str(kernel))
    return next((report for report in reports if report.kernel == kernel), reports[-1])


def report_of(caller: str, given: AnyKernel) -> Report:
    """A rung or a function stands for its usual run."""
    return own_report(caller, given) or run(given)


def own_line(report: Report, where: Where) -> SourceLine:
    """Of the lines through which an instruction was inlined, the first in the kernel's file.

    The compiler sometimes records only a header's line, and sometimes none.
    """
    unknown = where[-1] if where else SourceLine(report.file, 0, "")
    return next((line for line in where if line.file == report.file), unknown)


def label(report: Report, line: SourceLine) -> str:
    """To begin a title."""
    return f"Line {line.number}" if line.file == report.file else str(line)


def is_at(report: Report, where: Where, wanted: Line) -> bool:
    """Whether the instruction comes from that line, or from what that line calls."""
    if isinstance(wanted, str):
        return any(wanted in line.text for line in where)
    return any((line.file, line.number) == (report.file, wanted) for line in where)


def not_found(caller: str, report: Report, what: str, wanted: Line, places: Sequence[Where]) -> str:
    """Why there is nothing to draw, with the lines for which there is."""
    lines = sorted({own_line(report, where) for where in places}, key=lambda line: line.number)
    start = f"{caller}: the first block of {report.kernel} has no {what}"
    if not lines:
        return start
    return f"{start} at {wanted!r}. It has at" + "".join(
        f"\n    line {line.number}:  {line.text}" for line in lines
    )
