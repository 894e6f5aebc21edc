"""Goals which make sure that an answer uses the means that its exercise is about."""

from kernelsteps.course.exercises.model import Goal, counted
from kernelsteps.course.schedule import Schedule
from kernelsteps.sim.report import Report


def at_least(name: str, counter: str, least: int) -> Goal:
    """A floor under one counter."""
    return Goal(name, lambda report: report.counters[counter], least, "source", at_least=True)


def on_tensor_cores(m: int, n: int, k: int, other_flops: int) -> tuple[Goal, Goal]:
    """Tensor cores must do this product, and the lanes too little to work it out again."""
    return (
        at_least("FLOP on tensor cores", "tensor_flops", 2 * m * n * k),
        counted("other FLOP", ["flops"], other_flops),
    )


def times(name: str, activity: str, limit: int) -> Goal:
    """A limit on how often any one warp of the first block turns to this activity."""

    def most(report: Report) -> int:
        rows = Schedule(report.trace.events).rows.values()
        return max((sum(activity in step.activities for step in row) for row in rows), default=0)

    return Goal(name, most, limit, "pipeline")


def meetings(warps: int, limit: int) -> Goal:
    """A limit on the barriers at which all these warps of the first block meet."""

    def count(report: Report) -> int:
        events = report.trace.events
        return sum(one.activity == "barrier" and len(one.warps) >= warps for one in events)

    return Goal("times that the whole block meets", count, limit, "pipeline")
