"""Hand torch's tensors to the kernels: check them, find their addresses, and launch."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kernelsteps.ops import optimizer_launch
from kernelsteps.ops.optimizer_launch import StepAddresses, StepOptions, Stepper
from kernelsteps.optim import paging
from kernelsteps.optim.state import NORMS, State, StateLayout
from kernelsteps.primitives.floats import VECTOR_BYTES, describe_floats
from kernelsteps.runtime import backends
from kernelsteps.runtime.arrays import describe, require_output
from kernelsteps.runtime.call import Call, calling
from kernelsteps.runtime.tensors import has_storage, with_storage

_TYPES = torch.float32, torch.float16, torch.bfloat16


class ParameterStep(NamedTuple):
    """One parameter's step, checked and ready."""

    parameter: Tensor
    gradient: Tensor
    state: State
    layout: StateLayout
    step: StepOptions


def _is_aligned_row(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.data_ptr() % VECTOR_BYTES == 0


def is_direct(tensor: Tensor) -> bool:
    """Whether a kernel can use it as it lies."""
    return has_storage(tensor) and _is_aligned_row(tensor)


def require_no_capture(me: str, device: torch.device) -> None:
    """Refuse to step while a CUDA graph captures this device's current stream."""
    if not torch.cuda.is_initialized():
        return
    with torch.cuda.device(device if device.type == "cuda" else -1):  # -1 stays on the current one
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"{me}: a CUDA graph would repeat one step's number for ever: call `step` outside "
                "the capture"
            )


def checked_gradient(me: str, name: str, parameter: Tensor, gradient: Tensor) -> Tensor:
    """The gradient, with its values in memory. Refuses what the kernels cannot take."""
    if gradient.layout != torch.strided:
        raise TypeError(
            f"{me}: {name} has a sparse gradient, but it must be dense: make its layer with "
            "sparse=False"
        )
    if not (parameter.dtype in _TYPES and is_direct(parameter)):  # most skip this
        require_output(me, describe_floats(me, name, parameter))
    if not has_storage(gradient):
        gradient = with_storage(me, f"the gradient of {name}", gradient)
    forms = [(one.dtype, one.shape, one.device) for one in (parameter, gradient)]
    if forms[0] != forms[1]:
        own, other = (f"{dtype} of {tuple(shape)} on {device}" for dtype, shape, device in forms)
        raise ValueError(f"{me}: {name} is {own} and its gradient is {other}, but they must agree")
    return gradient


@functools.cache
def _maps(device: torch.device) -> Tensor:
    return torch.frombuffer(bytearray(optimizer_launch.maps()), dtype=torch.uint8).to(device)


def _direct(tensor: Tensor) -> Tensor:
    return (
        tensor if _is_aligned_row(tensor) else tensor.clone(memory_format=torch.contiguous_format)
    )


def _in_turn(jobs: Sequence[ParameterStep]) -> Iterator[ParameterStep]:
    """Each job with tensors that a kernel can use. The caller launches it before taking the next.

    Parameters may share memory, so a copy is made only after the steps before it, and goes back
    before those after it.
    """
    for job in jobs:
        parameter, gradient = _direct(job.parameter), _direct(job.gradient)
        if abs(parameter.data_ptr() - gradient.data_ptr()) < parameter.nbytes:
            gradient = gradient.clone()  # or the step would overwrite what it has yet to read
        yield job._replace(parameter=parameter, gradient=gradient)
        if parameter is not job.parameter:
            job.parameter.copy_(parameter)


def run(me: str, jobs: Sequence[ParameterStep]) -> None:
    """Step parameters that are on one device. A strided one goes by way of a copy."""
    maps = _maps(jobs[0].parameter.device)
    if maps.is_cuda and backends.backend() == "gpu":  # where describing each would only cost time
        with calling(me, [describe(me, "the maps", maps)]) as call:
            _launch(call, _in_turn(jobs), maps, Tensor.data_ptr)
        torch.autograd.graph.increment_version([job.parameter for job in jobs])
    else:
        for job in _in_turn(jobs):
            _launch_on_copies(me, job, maps)


def _launch_on_copies(me: str, job: ParameterStep, maps: Tensor) -> None:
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
    call: Call, jobs: Iterable[ParameterStep], maps: Tensor, address: Callable[[Tensor], int]
) -> None:
    stepper = Stepper(call)
    for parameter, gradient, state, layout, step in jobs:
        paging.prefetch(state[name] for name in layout.forms)
        arrays = StepAddresses(
            address(parameter),
            address(gradient),
            parameter.numel(),
            [address(state[name]) for name in layout.moments],
            [address(state[name]) for name in layout.scales],
            address(maps),
            address(state[NORMS]) if NORMS in state else 0,
        )
        stepper.run(step, arrays)
