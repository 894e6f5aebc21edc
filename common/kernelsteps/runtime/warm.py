"""Warm calls: one that is just like an earlier one skips the checks and the choices.

What is kept depends on all that those look at: the options, and each array's shape, strides, type,
device and alignment. Only the addresses and the stream are new. Anything unusual goes the long way.
"""

import sys
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from kernelsteps.runtime import backends, gpu, graphs, sources
from kernelsteps.runtime.arrays import Array
from kernelsteps.runtime.call import Call, is_watched
from kernelsteps.runtime.kernel import stamps_of
from kernelsteps.runtime.plan import ALIGNMENT, Launcher, Plan, Work
from kernelsteps.runtime.views import View

Key = tuple[object, ...]  # a call's options

MOST_KEPT = 512  # for each thread
# The sources are looked at again after this long, which is about a file's clock's tick.
_RECHECK_SECONDS = 0.004


class _Torch:
    """The few things that a warm call needs of an array's library."""

    def __init__(self) -> None:
        torch = sys.modules["torch"]
        self.types = torch.Tensor, torch.nn.Parameter
        self.current_device = torch._C._cuda_getDevice
        self.current_stream = torch._C._cuda_getCurrentRawStream  # the public one takes 5 µs
        self.pointer = torch.Tensor.data_ptr
        self.note_written = torch.autograd.graph.increment_version
        self._torch = torch

    @staticmethod
    def form(x: Any) -> Hashable:
        implied = x.is_neg() or x._is_zerotensor()
        return x.shape, x.stride(), x.dtype, x.get_device(), implied, x.requires_grad

    @staticmethod
    def is_whole(x: Any, size: int) -> bool:
        """Whether the array's storage has so many bytes. It may have been freed."""
        return bool(x.untyped_storage().nbytes() - x.storage_offset() * x.itemsize >= size)

    def maker(self, like: Any) -> Callable[[], Any]:
        empty, shape, strides = self._torch.empty_strided, tuple(like.shape), like.stride()
        dtype, device = like.dtype, like.device
        return lambda: empty(shape, strides, dtype=dtype, device=device)

    def scratch(self, size: int, device: int) -> Any:
        return self._torch.empty(size, dtype=self._torch.uint8, device=device)


class _CuPy:
    """The same few things as `_Torch`, for CuPy's arrays."""

    def __init__(self) -> None:
        self._cupy = gpu.cupy()
        self.types = (self._cupy.ndarray,)
        self.current_device = self._cupy.cuda.runtime.getDevice

    def current_stream(self, device: int) -> int:
        return int(self._cupy.cuda.get_current_stream().ptr)

    @staticmethod
    def pointer(x: Any) -> int:
        return int(x.data.ptr)

    @staticmethod
    def note_written(x: Any) -> None:
        """CuPy keeps no versions."""

    @staticmethod
    def form(x: Any) -> Hashable:
        return x.shape, x.strides, x.dtype, x.data.device_id

    @staticmethod
    def is_whole(x: Any, size: int) -> bool:
        """An array of CuPy's always holds on to its memory."""
        return True

    def maker(self, like: Any) -> Callable[[], Any]:
        empty, dtype = self._cupy.empty, like.dtype
        if like.flags.c_contiguous:
            shape = like.shape
            return lambda: empty(shape, dtype)
        turned = like.swapaxes(-1, -2).shape
        return lambda: empty(turned, dtype).swapaxes(-1, -2)

    def scratch(self, size: int, device: int) -> Any:
        return self._cupy.empty(size, "uint8")


_Library = _Torch | _CuPy
_libraries: dict[type, _Library] = {}  # by the type of an array that has been seen on a GPU


class _Kept:
    """One plan, and what a replay must still check."""

    def __init__(self, plan: Plan, views: Sequence[View], make: Callable[[], Any], device: int):
        self.launch, self.workspace_bytes = Launcher(plan, device).launch, plan.workspace_bytes
        self.make, self.device = make, device
        self.spans = [(v.span[0] - v.pointer, v.span[1] - v.pointer) for v in views]
        self.ends = [end for _, end in self.spans]
        self.is_current = stamps_of({launch.kernel for launch in plan.launches})
        self.roots, self.generation, self.due = sources.roots(), _generation, 0.0

    def meets(self, start: int, end: int, pointers: Sequence[int]) -> bool:
        """Whether these bytes may lie in one of the first arrays."""
        for pointer, (low, high) in zip(pointers, self.spans, strict=False):
            if pointer + low < end and start < pointer + high:
                return True
        return False


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.kept: dict[Hashable, _Kept | None] = {}  # None for a call that was seen just once


_own = _PerThread()
_generation = 0


def forget() -> None:
    """In every thread, since dispatch may now choose otherwise."""
    global _generation
    _generation += 1


def _identify(key: Key, library: _Library, arrays: Sequence[Any]) -> tuple[Hashable, list[int]]:
    # With their types, since 1, 1.0, 1 + 0j and True are equal, but no option takes them all.
    identity, pointers = [key, len(arrays), *map(type, key)], []
    for array in arrays:
        if type(array) not in library.types:
            raise TypeError
        pointers.append(pointer := library.pointer(array))
        identity += library.form(array), pointer % ALIGNMENT
    return tuple(identity), pointers


def replay(
    key: Key,
    inputs: tuple[Any, ...],
    output: Any,
    stream: object,
    workspace: Array | None = None,
) -> Any:
    """Launch what was kept for such a call, and give its result. Or do nothing, and give None."""
    if not (library := _libraries.get(type(inputs[0]))):
        return None
    try:
        arrays = inputs if output is None else (*inputs, output)
        identity, pointers = _identify(key, library, arrays)
        kept = _own.kept.get(identity)
        if kept is None or not all(map(library.is_whole, arrays, kept.ends)):
            return None
    except (TypeError, RuntimeError):  # an option that cannot be hashed, or a tensor without memory
        return None
    if (
        kept.generation != _generation
        or kept.roots is not sources.roots()
        or kept.device != library.current_device()
        or is_watched()
        or backends.backend() != "gpu"
    ):
        return None
    if (now := time.monotonic()) > kept.due:
        if not kept.is_current():
            return None
        kept.due = now + _RECHECK_SECONDS

    handle = library.current_stream(kept.device)
    if stream is not None:
        given = getattr(stream, "cuda_stream", None) or getattr(stream, "ptr", None)
        allocates = output is None or (kept.workspace_bytes and not workspace)
        if given is None or (given != handle and allocates):  # memory belongs to a stream
            return None
        handle = given
    if output is None:
        output = kept.make()
        graphs.keep(handle, output)
        pointers.append(library.pointer(output))
    else:
        low, high = kept.spans[-1]
        if kept.meets(pointers[-1] + low, pointers[-1] + high, pointers[:-1]):
            return None
        library.note_written(output)

    if workspace:
        start, end = workspace.view.span
        fits = workspace.device == kept.device and end - start >= kept.workspace_bytes
        if not (fits and workspace.writable) or kept.meets(start, end, pointers):
            return None
        pointers.append(start)
    elif kept.workspace_bytes:
        scratch = library.scratch(kept.workspace_bytes, kept.device)
        graphs.keep(handle, scratch)
        pointers.append(library.pointer(scratch))
    kept.launch(pointers, handle)
    return output


def offer(
    key: Key,
    inputs: tuple[Any, ...],
    output: Any,
    result: Any,
    call: Call,
    views: Sequence[View],
    work: Work,
) -> None:
    """After a call that went the long way. The second of its kind is kept, for `replay`.

    `work` made its launches, on `views`: those of the inputs and of the result.
    """
    library = _library_of(inputs[0]) if call.works_in_place else None
    if not library or type(result) not in library.types or getattr(output, "requires_grad", False):
        return
    try:
        identity, pointers = _identify(
            key, library, inputs if output is None else (*inputs, output)
        )
        seen = identity in _own.kept
    except TypeError:
        return
    if pointers != [view.pointer for view in views[: len(pointers)]]:  # one was copied
        return
    if not seen:
        if len(_own.kept) >= MOST_KEPT:
            del _own.kept[next(iter(_own.kept))]
        _own.kept[identity] = None
    elif not (kept := _own.kept[identity]) or not _still_holds(kept):
        plan = Plan(call.card, call.device.compiler, views, work)
        _own.kept[identity] = _Kept(plan, views, library.maker(result), gpu.current_device())


def _still_holds(kept: _Kept) -> bool:
    return kept.generation == _generation and kept.roots is sources.roots() and kept.is_current()


def _library_of(array: Any) -> _Library | None:
    if type(array) not in _libraries:
        library: _Library
        if getattr(array, "is_cuda", False):
            library = _Torch()
        elif isinstance(array, gpu.cupy().ndarray):
            library = _CuPy()
        else:
            return None
        _libraries.update(dict.fromkeys(library.types, library))
    return _libraries.get(type(array))
