"""Repeat a launch on copies of its arguments, here or in a child process.

`python -m kernelsteps.profiling.replay FILE` runs the job that `nsight` has pickled in that file.
"""

import ctypes
import pickle
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernelsteps.runtime import gpu, sources
from kernelsteps.runtime.arrays import Array, describe, kind_of, overlaps
from kernelsteps.runtime.call import ALIGNMENT, Launch, calling
from kernelsteps.runtime.dtypes import UINT8
from kernelsteps.runtime.raw import unmapped
from kernelsteps.runtime.tensor_maps import TensorMap
from kernelsteps.runtime.views import View

if TYPE_CHECKING:
    from kernelsteps.measure.problem import Problem


class _Pointer(NamedTuple):
    buffer: int
    offset: int


class _Map(NamedTuple):
    start: _Pointer
    view: View
    box: tuple[int, ...]
    swizzle: int


def _arrays(launch: Launch, args: Sequence[Any]) -> dict[Array, int]:
    """Each with its place among the arguments."""
    return {
        describe("profile", "", value.detach() if kind_of(value) == "torch" else value): index
        for index, value in enumerate(unmapped(args))
        if kind_of(value)
        and (launch.kernel.parameters[index].takes_pointer or isinstance(args[index], TensorMap))
    }


def array_bytes(launch: Launch, args: Sequence[Any]) -> int:
    """What the arrays among these arguments hold, without gaps and without counting any twice."""
    return sum(
        min(end - start, sum(array.view.size * array.view.dtype.size for array in group))
        for group, start, end in overlaps(_arrays(launch, args))
    )


@dataclass(frozen=True)
class Snapshot:
    """A launch, with its arrays' bytes on the host. Strides, overlaps and alignment survive."""

    launch: Launch
    values: tuple[object, ...]
    buffers: tuple[NDArray[np.uint8], ...]
    integers: tuple[int, ...]  # the buffers that may hold counters

    @classmethod
    def of(cls, launch: Launch, args: Sequence[Any]) -> "Snapshot":
        """Work that writes arrays on a GPU must have ended."""
        values, buffers, integers = list(args), [], []
        places = _arrays(launch, args)
        for number, (group, start, end) in enumerate(overlaps(places)):
            on_device = any(array.device is not None for array in group)
            lead = start % ALIGNMENT if on_device or len(group) > 1 else 0
            buffer = np.zeros(lead + end - start + 1, np.uint8)  # never empty
            if on_device and end > start:
                gpu.copy_and_wait(buffer.ctypes.data + lead, start, end - start, 0)
            elif end > start:
                ctypes.memmove(buffer.ctypes.data + lead, start, end - start)
            buffers.append(buffer)
            for array in group:
                given = args[places[array]]
                pointer = _Pointer(number, lead + array.view.pointer - start)
                values[places[array]] = (
                    _Map(pointer, array.view, given.box, given.swizzle or 0)
                    if isinstance(given, TensorMap)
                    else pointer
                )
            if any("int" in array.view.dtype.name for array in group):
                integers.append(number)
        # Arrays also decide the stream, so a kernel that takes none gets a spare one.
        spare = [] if buffers else [np.zeros(1, np.uint8)]
        return cls(launch, tuple(values), (*buffers, *spare), tuple(integers))

    def run(self, buffers: Sequence[Any] | None = None) -> None:
        """On these copies of its buffers, or else on new ones."""
        kernel, grid, block, shared_bytes = self.launch
        arrays = [describe(kernel.title, "a copy", one) for one in buffers or self.buffers]
        with calling(kernel.title, arrays, raw=True) as call:

            def address(pointer: _Pointer) -> int:
                return call.view(arrays[pointer.buffer]).pointer + pointer.offset

            values = list(self.values)
            for index, value in enumerate(self.values):
                if isinstance(value, _Pointer):
                    values[index] = View(address(value), (), (), UINT8)
                elif isinstance(value, _Map):
                    view, parameter = (
                        value.view._replace(pointer=address(value.start)),
                        kernel.parameters[index],
                    )
                    values[index] = call.map_argument(parameter, view, value.box, value.swizzle)
            call.launch(kernel, grid, block, values, shared_bytes)


def run_rung(problem: "Problem", kernel: str) -> None:
    """Once, on random inputs."""
    from kernelsteps.measure.trials import seeded  # only now: a snapshot needs no torch

    problem.launcher(kernel, seeded())()


class ReplayJob(NamedTuple):
    """What a child process is to run, on which device, and with whose copy of the course."""

    run: Callable[[], object]
    device: int
    course: Path


def _main(file: Path) -> None:
    job: ReplayJob = pickle.loads(file.read_bytes())
    if job.course != sources.BUNDLED:
        sources.use_nearest(job.course)
    runtime = gpu.cupy().cuda.runtime
    runtime.setDevice(job.device)
    job.run()
    runtime.deviceSynchronize()


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
