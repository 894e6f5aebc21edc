"""A device that runs nothing: it writes down what a call would allocate and launch."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from kernelsteps.runtime.cards import Card
from kernelsteps.runtime.gpu import Dim3
from kernelsteps.runtime.kernel import Kernel
from kernelsteps.runtime.nvrtc import Nvrtc
from kernelsteps.runtime.views import View

_ALIGNMENT = 256
# In a tensor map's 128 bytes stand its address, a mark, and its place in `Recorder.tensor_maps`.
_STAND_IN, _MARK = struct.Struct("<Q112sQ"), b"a tensor map".ljust(112)


class NotRepeatableError(Exception):
    """A call does something besides launching kernels on its arguments and its results."""


class RecordedTensorMap(NamedTuple):
    """What it takes to make one."""

    stack: View
    box: tuple[int, ...]
    swizzle: int


class Recorded(NamedTuple):
    """A launch that was written down and not run."""

    kernel: Kernel
    grid: Dim3
    block: Dim3
    arguments: Sequence[bytes]
    shared_bytes: int
    dependent: bool
    cluster: int


class Recorder:
    """Its scratch memory is one stretch, from the address `scratch` on."""

    capturing = False

    def __init__(self, card: Card, compiler: Nvrtc, scratch: int = 0) -> None:
        self.card, self.compiler, self._scratch = card, compiler, scratch
        self.launches: list[Recorded] = []
        self.tensor_maps: list[RecordedTensorMap] = []
        self.scratch_bytes = 0

    def allocate(self, size: int, name: str, item: int = 1, offset: int = 0) -> int:
        """The next free address."""
        pointer = self._scratch + self.scratch_bytes
        self.scratch_bytes += -(-size // _ALIGNMENT) * _ALIGNMENT
        return pointer

    def send(self, *_: object) -> None:
        """Only launches can be written down."""
        raise NotRepeatableError("it copies to or from the host")

    fetch = post = send

    def tensor_map(self, stack: View, box: tuple[int, ...], swizzle: int) -> bytes:
        """A stand-in. The driver makes the real one, once the address is known."""
        self.tensor_maps.append(RecordedTensorMap(stack, box, swizzle))
        return _STAND_IN.pack(stack.pointer, _MARK, len(self.tensor_maps) - 1)

    def tensor_map_at(self, argument: bytes, byte: int) -> RecordedTensorMap | None:
        """The one whose stand-in starts at this byte of a recorded argument, if any does."""
        if not argument.startswith(_MARK, byte + 8):
            return None
        index: int = _STAND_IN.unpack_from(argument, byte)[2]
        return self.tensor_maps[index]

    def launch(
        self,
        kernel: Kernel,
        grid: Dim3,
        block: Dim3,
        arguments: Sequence[bytes],
        shared_bytes: int,
        dependent: bool,
        cluster: int,
    ) -> None:
        """Add it to `launches`."""
        launch = Recorded(kernel, grid, block, arguments, shared_bytes, dependent, cluster)
        self.launches.append(launch)
