"""A call's launches, worked out once, with the places in their arguments that hold addresses.

The work is recorded twice, with its arrays at made-up addresses that differ between the two. The
words that differ are then the addresses, whatever struct they stand in.
"""

import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kernelsteps.runtime import cards, gpu
from kernelsteps.runtime.call import Call, unwatched
from kernelsteps.runtime.cards import Card
from kernelsteps.runtime.nvrtc import Nvrtc
from kernelsteps.runtime.recorder import Recorded, RecordedTensorMap, Recorder
from kernelsteps.runtime.views import View

Work = Callable[[Call, Sequence[View]], Any]

ALIGNMENT = 16  # dispatch looks at no more of an address than its remainder by this
_STRETCH = 1 << 48  # each array lies in the middle of its own stretch of made-up addresses
_SECOND_TIME = 1 << 62
_SLOT = 64  # every argument starts on such a boundary, as a tensor map must


class Relocation(NamedTuple):
    """One that a launch needs."""

    argument: int
    byte: int  # within the argument
    array: int  # the index of the view that it points into; one more is the workspace
    offset: int  # from that view's own address


class Plan:
    """What `work` launches, for any arrays that have these views' shapes, strides and alignment."""

    def __init__(self, card: Card, compiler: Nvrtc, views: Sequence[View], work: Work) -> None:
        self._bases = [
            index * _STRETCH + _STRETCH // 2 + pointer % ALIGNMENT
            for index, pointer in enumerate([*(view.pointer for view in views), 0])
        ]

        def record(shift: int) -> tuple[Recorder, Any]:
            *bases, workspace = (base + shift for base in self._bases)
            device = Recorder(card, compiler, workspace)
            moved = [view._replace(pointer=at) for view, at in zip(views, bases, strict=True)]
            with unwatched():
                return device, work(Call("NumPy", None, device), moved)

        (first, self.outcome), (second, _) = record(0), record(_SECOND_TIME)
        self.launches, self.workspace_bytes = first.launches, first.workspace_bytes
        self.addresses = list(map(self._addresses, first.launches, second.launches))

    def _addresses(self, launch: Recorded, again: Recorded) -> list[Relocation]:
        found = []
        for index, (one, other) in enumerate(zip(launch.arguments, again.arguments, strict=True)):
            if isinstance(one, RecordedTensorMap):
                places = {0: one.stack.pointer}
            else:
                differing = (i for i in range(0, len(one), 8) if one[i : i + 8] != other[i : i + 8])
                places = {i: struct.unpack_from("<Q", one, i)[0] for i in differing}
            for byte, pointer in places.items():
                array = pointer // _STRETCH
                found.append(Relocation(index, byte, array, pointer - self._bases[array]))
        return found


class _Step:
    """One launch, in the driver's own structures."""

    def __init__(
        self,
        launch: Recorded,
        addresses: Sequence[Relocation],
        device: int,
        pointers: Sequence[int],
    ) -> None:
        self.name, arguments = launch.kernel.name, list(launch.arguments)
        self.config = gpu.launch_config(
            launch.grid, launch.block, launch.shared_bytes, 0, launch.dependent
        )
        starts = [0]
        for argument in arguments:
            starts.append(starts[-1] + -(-len(argument) // _SLOT) * _SLOT)
        self._memory = ctypes.create_string_buffer(starts[-1] + _SLOT)
        base = -(-ctypes.addressof(self._memory) // _SLOT) * _SLOT

        self.words: list[tuple[ctypes.c_uint64, int, int]] = []
        self.maps: list[tuple[int, int, int]] = []
        for index, byte, array, offset in addresses:
            if isinstance(boxes := launch.arguments[index], RecordedTensorMap):
                stack = boxes.stack._replace(pointer=pointers[array] + offset)
                arguments[index] = gpu.tensor_map(stack, boxes.box, boxes.swizzled)
                self.maps.append((base + starts[index], array, offset))
            else:
                word = ctypes.c_uint64.from_address(base + starts[index] + byte)
                self.words.append((word, array, offset))
        for start, argument in zip(starts, arguments, strict=False):
            ctypes.memmove(base + start, argument, len(argument))
        self._table = (ctypes.c_void_p * len(arguments))(*(base + at for at in starts[:-1]))
        function = gpu.loaded(launch.kernel, device).ptr
        self.call = self.config.getPtr(), function, ctypes.addressof(self._table), None


class Launcher:
    """Starts a plan on a GPU again and again. It is for one thread, with that device current."""

    def __init__(self, plan: Plan, device: int) -> None:
        self._plan, self._device = plan, device
        self._steps: list[_Step] = []
        self._pointers: Sequence[int] = [-1] * 8
        self._stream = 0
        library = cards.driver_library()
        self._start, self._move = library.cuLaunchKernelEx, library.cuTensorMapReplaceAddress

    def launch(self, pointers: list[int], stream: int) -> None:
        """`pointers` are the addresses of the plan's views, and then of the workspace."""
        if pointers != self._pointers:
            self._point_at(pointers)
        if stream != self._stream:
            for step in self._steps:
                step.config.hStream = cards.driver().CUstream(stream)
            self._stream = stream
        for step in self._steps:
            if status := self._start(*step.call):
                error = RuntimeError(cards.driver().CUresult(status).name)
                raise gpu.failure(f"{step.name} could not be launched", error)

    def _point_at(self, pointers: list[int]) -> None:
        if not self._steps:
            pairs = zip(self._plan.launches, self._plan.addresses, strict=True)
            self._steps = [_Step(*pair, self._device, pointers) for pair in pairs]
        before, self._pointers = self._pointers, [-1] * 8
        for step in self._steps:
            for word, array, offset in step.words:
                word.value = pointers[array] + offset
            for place, array, offset in step.maps:
                if pointers[array] != before[array] and self._move(place, pointers[array] + offset):
                    raise gpu.failure(f"{step.name} could not be launched", RuntimeError("bad map"))
        self._pointers = pointers
