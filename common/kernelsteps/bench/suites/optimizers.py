"""The case of a step of Adam, against bitsandbytes' and torch's."""

import functools
from collections.abc import Callable

import torch
from torch import Generator, Tensor

from kernelsteps import optim
from kernelsteps.bench.suites.bitsandbytes_family import BITSANDBYTES, upstream
from kernelsteps.measure.case import LIBRARY, Baseline, BenchmarkCase, Candidate, deferred
from kernelsteps.measure.checker import Expectation, Verdict
from kernelsteps.measure.results import Parameters
from kernelsteps.measure.timer import Run
from kernelsteps.measure.trials import judged, seeded
from kernelsteps.runtime import dtypes

FUSED = "torch's fused Adam"
_NARROW = "its state has the parameter's type, and so half the bytes"
RATE, CHECKED_STEPS = 0.125, 3

Step = Callable[[], object]


def _fused(parameter: Tensor, bits: int) -> Step:
    return torch.optim.Adam([parameter], RATE, fused=True).step


def _bitsandbytes(parameter: Tensor, bits: int) -> Step:
    """Its `step` waits for the GPU after each parameter. This is the same work without the wait."""
    optimizer = upstream().optim.Adam([parameter], RATE, optim_bits=bits)
    optimizer.step()
    return functools.partial(optimizer.update_step, optimizer.param_groups[0], parameter, 0, 0)


def _trial(parameter: Tensor, step: Step, bits: int) -> Verdict:
    """Each step is held against torch's in float32, from the parameter as it then is.

    The gradients are within a factor of 2 of each other, so that 8 bits cost each one little.
    """
    generator, reference = seeded(), parameter.to(torch.float32, copy=True)
    theirs, verdicts = torch.optim.Adam([reference], RATE), []
    for _ in range(CHECKED_STEPS):
        drawn = torch.empty_like(reference).uniform_(-1, 1, generator=generator)
        parameter.grad = (drawn.abs() + 1).copysign(drawn).to(parameter.dtype)
        reference.copy_(parameter).grad = parameter.grad.float()
        step()
        theirs.step()
        rounding = torch.finfo(parameter.dtype).eps * reference.abs()
        bound = rounding + RATE * (0.03 if bits == 8 else 1e-5)
        verdicts.append(judged(LIBRARY, Expectation(reference, bound), parameter))
    return max(verdicts, key=lambda verdict: verdict.worst)


def case(
    generator: Generator, bits: int, dtype: torch.dtype, shape: tuple[int, ...] = (10_000, 10_000)
) -> BenchmarkCase:
    """The peer is bitsandbytes for 8-bit state, and torch's fused Adam for 32-bit."""
    start = torch.randn(shape, generator=generator, device=generator.device, dtype=dtype)
    gradient, own = torch.empty_like(start).normal_(generator=generator), start.clone()
    step, name = optim.Adam([own], RATE, state_bits=bits).step, dtypes.of(dtype).name

    def check() -> Verdict:
        verdict = _trial(own, step, bits)
        own.grad = gradient  # it is timed on the same one as the others
        return verdict

    def theirs(make: Callable[[Tensor, int], Step]) -> Run:
        (parameter := start.clone()).grad = gradient
        their_step = make(parameter, bits)
        return lambda _: their_step()

    baselines = [Baseline(BITSANDBYTES, deferred(lambda: theirs(_bitsandbytes)))]
    if bits == 32:
        note = "" if dtype == torch.float32 else _NARROW
        baselines.append(Baseline(FUSED, deferred(lambda: theirs(_fused)), note))
    parameters = Parameters(dtype=name, shape=shape, label=f"{name} parameters")
    ours = Candidate(LIBRARY, lambda _: step(), check)
    return BenchmarkCase(parameters, [ours, *baselines], [baselines[-1].name], timing="direct")
