"""Race a step of Adam against bitsandbytes' and torch's."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from kernelsteps import optim
from kernelsteps.bench.suites.bitsandbytes_family import BITSANDBYTES, upstream
from kernelsteps.bench.suites.operators import LIBRARY
from kernelsteps.measure import timer
from kernelsteps.measure.checker import Expectation, Verdict
from kernelsteps.measure.results import Entry, Race
from kernelsteps.measure.trials import entered, judged, seeded
from kernelsteps.runtime import dtypes

FUSED = "torch's fused Adam"
RATE, CHECKED_STEPS = 0.125, 3

Step = Callable[[], object]


def _ours(parameter: Tensor, bits: int) -> Step:
    return optim.Adam([parameter], RATE, state_bits=bits).step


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


def entrants(
    bits: int, dtype: torch.dtype, shape: tuple[int, ...]
) -> tuple[list[Entry], dict[str, Step]]:
    """Ours, which is checked, first and the peer last; and the steps of those that can run."""
    generator = seeded()
    start = torch.randn(shape, generator=generator, device=generator.device, dtype=dtype)
    gradient, own = torch.empty_like(start).normal_(generator=generator), start.clone()
    steps = {LIBRARY: _ours(own, bits)}
    entries = [entered("", LIBRARY, lambda: _trial(own, steps[LIBRARY], bits))]
    own.grad = gradient
    rivals = {BITSANDBYTES: _bitsandbytes} | ({FUSED: _fused} if bits == 32 else {})
    for name, make in rivals.items():
        (parameter := start.clone()).grad = gradient
        try:
            steps[name] = make(parameter, bits)
            steps[name]()
        except RuntimeError as error:
            note = str(error).strip().partition("\n")[0]
            entries.append(Entry(kernel=name, status="unavailable", note=note))
        else:
            narrow = name == FUSED and dtype != torch.float32
            note = "its state has the parameter's type, and so half the bytes" if narrow else ""
            entries.append(Entry(kernel=name, status="ok", note=note))
    return entries, {one.kernel: steps[one.kernel] for one in entries if one.status == "ok"}


def race(
    study: str, bits: int, dtype: torch.dtype, shape: tuple[int, ...] = (10_000, 10_000)
) -> Race:
    """On a GPU. The peer is bitsandbytes for 8-bit state, and torch's fused Adam for 32-bit."""
    entries, steps = entrants(bits, dtype, shape)
    timings, name = timer.race_directly(steps), dtypes.of(dtype).name
    *timed, peer = (e.model_copy(update={"seconds": timings.get(e.kernel)}) for e in entries)
    return Race(
        ladder=study,
        kind="dispatch",
        dtype=name,
        layout=f"{name} parameters",
        shape=shape,
        peer=peer,
        entries=tuple(timed),
    )
