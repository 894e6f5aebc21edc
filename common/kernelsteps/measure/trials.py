"""What checks are made of: seeded inputs, and verdicts on results."""

from collections.abc import Iterable

import torch
from torch import Tensor

from kernelsteps.measure.checker import Expectation, Verdict
from kernelsteps.measure.hard_cases import Pattern
from kernelsteps.measure.machine import measuring_card
from kernelsteps.runtime import backends, gpu

Trials = Iterable[tuple[str, Verdict]]  # each with the words that say which case it is


def seeded() -> torch.Generator:
    """For a check's inputs: on the GPU, or on the host if kernels are simulated."""
    if backends.backend() == "sim":
        return torch.Generator("cpu").manual_seed(0)
    measuring_card()
    return torch.Generator("cuda").manual_seed(0)


def random(generator: torch.Generator, *shape: int, dtype: torch.dtype = torch.float16) -> Tensor:
    """An array of standard normal values, on the generator's device."""
    return torch.randn(shape, generator=generator, device=generator.device).to(dtype)


def patterned(x: Tensor, pattern: Pattern) -> Tensor:
    """With a pattern of hard values, in its own type. If that changes nothing, x itself."""
    if all(isinstance(part, float) for part in pattern) and pattern == Pattern():
        return x
    scale, shift = (torch.tensor(part, dtype=torch.float32, device=x.device) for part in pattern)
    return (x.float() * scale + shift).to(x.dtype)


def judged(kernel: str | None, expected: Expectation, result: Tensor) -> Verdict:
    """Wait for the kernel first, so that a fault is put down to it and not to the checker."""
    try:
        if result.is_cuda:
            torch.cuda.synchronize()
    except RuntimeError as error:
        raise gpu.failure(f"{kernel or 'the default rung'} failed", error) from None
    return expected.judge(result)


def within(share: float, result: Tensor, expected: Tensor, words: str) -> Verdict:
    """Hold the error's norm to this share of the expected one. `words` formats the share found."""
    distance = float((result.float() - expected).norm() / expected.float().norm())
    if distance <= share:
        return Verdict(0, distance / share)
    return Verdict(1, distance / share, words.format(distance))


def worst(cases: Trials) -> Verdict:
    """The first that fails, with its words, or else the closest call."""
    found = Verdict(0, 0.0)
    for case, verdict in cases:
        if not verdict.passed:
            return Verdict(verdict.wrong, verdict.worst, f"{case}, {verdict.detail}")
        found = max(found, verdict, key=lambda verdict: verdict.worst)
    return found
