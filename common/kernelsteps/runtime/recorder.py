"""A device that runs nothing: it writes down what a call would allocate and launch."""

from collections.abc import Sequence
from typing import NamedTuple

from kernelsteps.runtime.cards import Card
from kernelsteps.runtime.gpu import Dim3
from kernelsteps.runtime.kernel import Kernel
from kernelsteps.runtime.nvrtc import Nvrtc
from kernelsteps.runtime.views import View

_ALIGNMENT = 256


class RecordedTensorMap(bytes):
    """Stands for a tensor map, and keeps what is needed to make it."""

    stack: View
    box: tuple[int, ...]
    swizzled: bool


class Recorded(NamedTuple):
    """A launch that was written down and not run."""

    kernel: Kernel
    grid: Dim3
    block: Dim3
    arguments: Sequence[bytes]
    shared_bytes: int
    dependent: bool


class Recorder:
    """Its scratch memory is one stretch, from the address `workspace` on."""

    capturing = False

    def __init__(self, card: Card, compiler: Nvrtc, workspace: int) -> None:
        self.card, self.compiler, self._workspace = card, compiler, workspace
        self.launches: list[Recorded] = []
        self.workspace_bytes = 0

    def allocate(self, size: int, name: str, item: int = 1, offset: int = 0) -> int:
        """The next free address."""
        pointer = self._workspace + self.workspace_bytes
        self.workspace_bytes += -(-size // _ALIGNMENT) * _ALIGNMENT
        return pointer

    def send(self, *_: object) -> None:
        """Only launches can be written down."""
        raise NotImplementedError("a call that copies to or from the host cannot be recorded")

    fetch = post = send

    def tensor_map(self, stack: View, box: tuple[int, ...], swizzled: bool) -> bytes:
        """The driver makes the real one, once the address is known."""
        boxes = RecordedTensorMap(128)
        boxes.stack, boxes.box, boxes.swizzled = stack, box, swizzled
        return boxes

    def launch(
        self,
        kernel: Kernel,
        grid: Dim3,
        block: Dim3,
        arguments: Sequence[bytes],
        shared_bytes: int,
        dependent: bool,
    ) -> None:
        """Add it to `launches`."""
        self.launches.append(Recorded(kernel, grid, block, arguments, shared_bytes, dependent))
