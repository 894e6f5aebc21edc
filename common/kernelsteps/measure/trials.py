"""Try a rung before it is timed, whatever its ladder."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from kernelsteps.measure.checker import Expectation, Verdict
from kernelsteps.measure.machine import measuring_card
from kernelsteps.measure.problem import Problem
from kernelsteps.measure.results import Entry
from kernelsteps.measure.room import is_full
from kernelsteps.runtime import backends, gpu
from kernelsteps.runtime.errors import CardLimitError, CompileError


def seeded() -> torch.Generator:
    """For a check's inputs: on the GPU, or on the host if kernels are simulated."""
    if backends.backend() == "sim":
        return torch.Generator("cpu").manual_seed(0)
    measuring_card()
    return torch.Generator("cuda").manual_seed(0)


def judged(kernel: str | None, expected: Expectation, result: Tensor) -> Verdict:
    """Wait for the kernel first, so that a fault is put down to it and not to the checker."""
    try:
        if result.is_cuda:
            torch.cuda.synchronize()
    except RuntimeError as error:
        raise gpu.failure(f"{kernel or 'the default rung'} failed", error) from None
    return expected.judge(result)


def worst(cases: Iterable[tuple[str, Verdict]]) -> Verdict:
    """The first that fails, with the words that say which case it is. Or else the closest call."""
    found = Verdict(0, 0.0)
    for case, verdict in cases:
        if not verdict.passed:
            return Verdict(verdict.wrong, verdict.worst, f"{case}, {verdict.detail}")
        found = max(found, verdict, key=lambda verdict: verdict.worst)
    return found


def with_edges(
    trial: Callable[[], Verdict], problem: Problem, kernel: str | None
) -> Callable[[], Verdict]:
    """For a layer: in its race on one token, a named rung must pass the awkward shapes too."""

    def both() -> Verdict:
        verdict = trial()
        if not (verdict.passed and kernel and problem.shape[0] == 1):
            return verdict
        edges = problem.check(kernel)
        return verdict if edges.passed else edges

    return both


def entered(operator: str, name: str, trial: Callable[[], Verdict]) -> Entry:
    """A rung's entry in a race, still without a time."""
    try:
        verdict = trial()
    except CardLimitError as error:
        note = str(error).removeprefix(f"{operator}: ").partition(". Leave")[0]
        return Entry(kernel=name, status="unavailable", note=note)
    except (CompileError, ValueError, TypeError) as error:  # a reader's edit broke it
        if is_full(error):  # as attention's rungs report that their scores do not fit
            raise
        return Entry(kernel=name, status="wrong", note=str(error))
    if verdict.passed:
        return Entry(kernel=name, status="ok", error=verdict.worst)
    return Entry(kernel=name, status="wrong", note=verdict.detail)


def unavailable(name: str, error: RuntimeError) -> Entry:
    """The entry of a peer that refuses the problem. If the card is full, this raises instead."""
    if is_full(error):
        raise error
    return Entry(kernel=name, status="unavailable", note=str(error).partition("\n")[0])
