"""A call's launches, worked out once, with the places in their arguments that hold addresses.

The call is recorded twice, with its arrays at made-up addresses that differ between the two. The
words that differ are then the addresses, whatever struct they stand in.
"""

import ctypes
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from kernelsteps.runtime import backends, cards, gpu
from kernelsteps.runtime.arrays import Array, describe, kind_of
from kernelsteps.runtime.call import Call, standing_in
from kernelsteps.runtime.dtypes import UINT8, DType
from kernelsteps.runtime.recorder import NotRepeatableError, RecordedTensorMap, Recorder
from kernelsteps.runtime.views import View

ALIGNMENT = 16  # no choice of a kernel looks at more of an address than its remainder by this
_STRETCH = 1 << 48  # each array lies in the middle of its own stretch of made-up addresses
_SECOND_TIME = 1 << 62
_SCRATCH = -1  # a plan's arrays are its arguments, then its results, and last its scratch memory


class Relocation(NamedTuple):
    """An address in a launch's arguments."""

    argument: int
    byte: int  # within the argument
    array: int  # the index of the array that it points into
    offset: int  # from that array's own address
    tensor_map: RecordedTensorMap | None  # if the address is part of one


class _Recording(Call):
    """Runs a function on the given arrays, and stands in for its calls. Nothing is launched."""

    def __init__(self, function: Callable[[], Any], given: Sequence[Array], shift: int) -> None:
        self._given, self._shift = given, shift
        self.recorder = Recorder(backends.card(), backends.compiler(), self.address(_SCRATCH))
        super().__init__(given[0].kind, given[0].device, self.recorder)
        self.written: set[int] = set()
        self._unused = set(range(len(given)))
        self.made: list[View] = []  # the results' real views

        with standing_in(self):
            result = function()
        if self._unused or not self.recorder.launches:  # the host may have read such an array
            raise NotRepeatableError("an argument goes to no kernel")
        self.is_tuple = type(result) is tuple
        self.returned = [self._index(one) for one in (result if self.is_tuple else [result])]
        self._views.clear()  # which lets go of the results' memory

    def address(self, array: int) -> int:
        """The made-up address of the array with this index."""
        remainder = self._given[array].view.pointer if 0 <= array < len(self._given) else 0
        return self._shift + (array + 1) * _STRETCH + _STRETCH // 2 + remainder % ALIGNMENT

    def _argument(self, array: Array) -> int:
        """The index of the argument that has this array's memory."""
        place = array.view.pointer, array.view.span
        same = [i for i, x in enumerate(self._given) if (x.view.pointer, x.view.span) == place]
        if not same:
            raise NotRepeatableError(f"{array.name} is not an argument")
        self._unused.difference_update(same)
        return same[0]

    def _index(self, result: Any) -> int:
        """A result is an argument, or a new array, perhaps in another order of axes."""
        for index, array in enumerate(self._given):
            if result is array.owner:
                return index
        if kind_of(result):
            view = describe("", "the result", result).view
            for index, made in enumerate(self.made):
                if (made.pointer, made.size) == (view.pointer, view.size):
                    self.made[index] = view._replace(pointer=-1)  # so that it matches only once
                    return len(self._given) + index
        raise NotRepeatableError("the result is not an array that kernels have filled")

    def take(self, arrays: Sequence[Array], written: Sequence[Array]) -> None:
        for array in arrays:
            self._views[array] = array.view._replace(pointer=self.address(self._argument(array)))
        self.written.update(map(self._argument, written))

    def lend(self, workspace: Array) -> None:
        self.take([workspace], [workspace])
        super().lend(workspace)

    def is_copied(self, array: Array) -> bool:
        return False

    def view(self, array: Array) -> View:
        return self._views[array]  # never its real address

    def new(self, shape: Sequence[int], dtype: DType) -> Array:
        array = super().new(shape, dtype)
        index = len(self._given) + len(self.made)
        self._views[array] = array.view._replace(pointer=self.address(index))
        self.made.append(array.view)
        return array


class Plan:
    """What a function launches, for any arrays that have the given ones' strides and alignment.

    Raises NotRepeatableError if the function does more than allocate its results and launch.
    """

    def __init__(self, function: Callable[[], Any], given: Sequence[Array]) -> None:
        first, second = (_Recording(function, given, shift) for shift in (0, _SECOND_TIME))
        self.launches = first.recorder.launches
        self.relocations = [
            list(_relocations(first, one.arguments, other.arguments))
            for one, other in zip(self.launches, second.recorder.launches, strict=True)
        ]
        self.written, self.returned, self.is_tuple = first.written, first.returned, first.is_tuple
        self.given = [array.view._replace(pointer=0) for array in given]
        self.made = [view._replace(pointer=0) for view in first.made]  # what a replay allocates
        if size := first.recorder.scratch_bytes:
            self.made.append(View.contiguous(0, (size,), UINT8))


def _relocations(
    recording: _Recording, arguments: Sequence[bytes], again: Sequence[bytes]
) -> Iterator[Relocation]:
    for index, (one, other) in enumerate(zip(arguments, again, strict=True)):
        for byte in range(0, len(one), 8):
            if one[byte : byte + 8] != other[byte : byte + 8]:
                (pointer,) = struct.unpack_from("<Q", one, byte)
                array = pointer // _STRETCH - 1
                tensor_map = recording.recorder.tensor_map_at(one, byte)
                yield Relocation(index, byte, array, pointer - recording.address(array), tensor_map)


class Launcher:
    """Starts a plan on a GPU again and again. It is for one thread, with that device current."""

    def __init__(self, plan: Plan, device: int) -> None:
        self._launches = [gpu.DriverLaunch(device, *launch) for launch in plan.launches]
        self._words: list[tuple[ctypes.c_uint64, int, int]] = []
        self._maps: list[tuple[int, int, int, RecordedTensorMap]] = []
        for launch, relocations in zip(self._launches, plan.relocations, strict=True):
            for argument, byte, array, offset, tensor_map in relocations:
                place = launch.places[argument] + byte
                if tensor_map:
                    self._maps.append((place, array, offset, tensor_map))
                else:
                    self._words.append((ctypes.c_uint64.from_address(place), array, offset))
        self._pointers: list[int] = []  # those that the arguments hold now
        self._move_map = cards.driver_library().cuTensorMapReplaceAddress

    def launch(self, pointers: list[int], stream: int) -> None:
        """`pointers` are the addresses of the plan's arrays: those given, and then those made."""
        if pointers != self._pointers:
            before, self._pointers = self._pointers, []
            for word, array, offset in self._words:
                word.value = pointers[array] + offset
            for place, array, offset, (stack, box, swizzle) in self._maps:
                if before and before[array] == pointers[array]:
                    continue
                address = pointers[array] + offset
                if not before or self._move_map(place, address):  # which is 0 if it went well
                    encoded = gpu.tensor_map(stack._replace(pointer=address), box, swizzle)
                    ctypes.memmove(place, encoded, len(encoded))
            self._pointers = pointers
        for launch in self._launches:
            launch.start(stream)
