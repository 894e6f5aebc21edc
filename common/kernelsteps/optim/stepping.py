"""Hand torch's tensors to the kernels: check them, find their addresses, and launch."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kernelsteps.ops import optimizer_launch
from kernelsteps.ops.floats import VECTOR_BYTES, describe_floats
from kernelsteps.ops.optimizer_launch import Arrays, Step, Stepper
from kernelsteps.optim import paging
from kernelsteps.optim.state import NORMS, Layout, State
from kernelsteps.runtime import backends
from kernelsteps.runtime.arrays import describe, require_output
from kernelsteps.runtime.call import Call, calling

_TYPES = torch.float32, torch.float16, torch.bfloat16


class Job(NamedTuple):
    """One parameter's step, checked and ready."""

    parameter: Tensor
    gradient: Tensor
    state: State
    layout: Layout
    step: Step


def is_direct(tensor: Tensor) -> bool:
    """Whether a kernel can use it as it lies."""
    return tensor.is_contiguous() and tensor.data_ptr() % VECTOR_BYTES == 0 and not tensor.is_neg()


def require_steppable(me: str, name: str, parameter: Tensor, gradient: Tensor) -> None:
    """Refuse a parameter or a gradient that the kernels cannot take."""
    if gradient.layout != torch.strided:
        raise TypeError(
            f"{me}: {name} has a sparse gradient, but it must be dense: make its layer with "
            "sparse=False"
        )
    placed = parameter.layout == torch.strided and (parameter.is_cuda or parameter.is_cpu)
    if not (placed and parameter.dtype in _TYPES and is_direct(parameter)):  # most skip this
        require_output(me, describe_floats(me, name, parameter))
    if parameter.numel() and not parameter.data_ptr():
        raise TypeError(f"{me}: {name} has no memory of its own, but must be an ordinary tensor")
    forms = [(one.dtype, one.shape, one.device) for one in (parameter, gradient)]
    if forms[0] != forms[1]:
        own, other = (f"{dtype} of {tuple(shape)} on {device}" for dtype, shape, device in forms)
        raise ValueError(f"{me}: {name} is {own} and its gradient is {other}, but they must agree")


@functools.cache
def _maps(device: torch.device) -> Tensor:
    return torch.frombuffer(bytearray(optimizer_launch.maps()), dtype=torch.uint8).to(device)


def _direct(tensor: Tensor) -> Tensor:
    return tensor if is_direct(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def run(me: str, jobs: Sequence[Job]) -> None:
    """Step parameters that are on one device. A strided one goes by way of a copy."""
    direct = [
        job._replace(parameter=_direct(job.parameter), gradient=_direct(job.gradient))
        for job in jobs
    ]
    maps = _maps(jobs[0].parameter.device)
    if maps.is_cuda and backends.backend() == "gpu":  # where describing each would only cost time
        with calling(me, [describe(me, "the maps", maps)]) as call:
            _launch(call, direct, maps, Tensor.data_ptr)
        torch.autograd.graph.increment_version([job.parameter for job in direct])
    else:
        for job in direct:  # in turn, since two parameters may share memory
            _launch_on_copies(me, job, maps)
    for job, stepped in zip(jobs, direct, strict=True):
        if stepped.parameter is not job.parameter:
            job.parameter.copy_(stepped.parameter)


def _launch_on_copies(me: str, job: Job, maps: Tensor) -> None:
    read = {
        maps: describe(me, "the maps", maps),
        job.gradient: describe(me, "the gradient", job.gradient),
    }
    written = {job.state[name]: describe(me, name, job.state[name]) for name in job.layout.forms}
    written[job.parameter] = describe(me, "the parameter", job.parameter)
    arrays = read | written
    with calling(me, list(arrays.values()), list(written.values())) as call:
        _launch(call, [job], maps, lambda tensor: call.view(arrays[tensor]).pointer)


def _launch(
    call: Call, jobs: Sequence[Job], maps: Tensor, address: Callable[[Tensor], int]
) -> None:
    stepper = Stepper(call)
    for parameter, gradient, state, layout, step in jobs:
        paging.prefetch(state[name] for name in layout.forms)
        arrays = Arrays(
            address(parameter),
            address(gradient),
            parameter.numel(),
            [address(state[name]) for name in layout.moments],
            [address(state[name]) for name in layout.scales],
            address(maps),
            address(state[NORMS]) if NORMS in state else 0,
        )
        stepper.run(step, arrays)
