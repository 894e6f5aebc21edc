"""Run two blocks of a large grid in the simulator, and keep what they write."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelsteps.measure.unwritten import bits
from kernelsteps.runtime import backends, simulator
from kernelsteps.runtime.arrays import Array
from kernelsteps.runtime.call import Call, standing_in
from kernelsteps.runtime.errors import KernelError
from kernelsteps.sim.report import Report

_WAITING = ("deadlock", "endless loop")  # what comes of waiting for a block that does not run


class _KeepingSimulator(simulator.Simulator):
    """A dry run's device that hands back its memory, which must go to the host."""

    def fetch(self, destination: int, pointer: int, size: int) -> None:
        ctypes.memmove(destination, self._memory.bytes_from(pointer).ctypes.data, size)


class _KeepingCall(Call):
    """`changed` marks the elements of `output` that its launches have changed."""

    def __init__(self, output: Tensor) -> None:
        super().__init__("torch", None, _KeepingSimulator(backends.settings(), None))
        self._output = output
        self._written: Sequence[Array] = ()
        self.changed = torch.zeros_like(output, dtype=torch.bool)

    def take(self, arrays: Sequence[Array], written: Sequence[Array]) -> None:
        self.upload_as_they_lie(arrays)
        self._written = written

    def launch(self, *arguments: Any, **keywords: Any) -> None:
        before = bits(self._output).clone()
        super().launch(*arguments, **keywords)
        self.download(self._written)
        self.changed |= bits(self._output) != before


def blocks_stand_alone(reports: Sequence[Report]) -> bool:
    """Whether a block's results are final: no other launch or atomic has a part in them."""
    return len(reports) == 1 and not reports[0].counters.global_atomic_requests


def written_by_two_blocks(run: Callable[[], object], output: Tensor, inner: bool) -> Tensor | None:
    """Run the first and last blocks, or two `inner` ones, and mark what they write to `output`.

    The arrays must be on the host. It gives None if those blocks need others for their results.
    """
    with backends.dry_run(inner), simulator.recording() as reports:
        call = _KeepingCall(output)
        try:
            with standing_in(call):
                run()
        except KernelError as error:
            if error.diagnosis in _WAITING:
                return None
            raise
    return call.changed if blocks_stand_alone(reports) and call.changed.any() else None
