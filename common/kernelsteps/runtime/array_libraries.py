"""The few things that a warm call needs of torch or of CuPy, each by its quickest way."""

import functools
import sys
from collections.abc import Callable, Hashable
from typing import Any

from kernelsteps.runtime import gpu
from kernelsteps.runtime.views import View


class TorchArrays:
    """Where this takes a private function of torch's, the public one costs microseconds more."""

    backend = "gpu"  # the one that works on such arrays in place

    def __init__(self) -> None:
        self._torch = torch = sys.modules["torch"]
        self.pointer = torch.Tensor.data_ptr
        self._is_functional = torch._is_functional_tensor
        self.note_written = torch.autograd.graph.increment_version

    def current_device(self) -> int | None:
        """The device on which `maker`'s functions allocate."""
        return self._torch._C._cuda_getDevice()  # type: ignore[no-any-return]

    def current_stream(self, device: int) -> int:
        """The driver's name for it."""
        return self._torch._C._cuda_getCurrentRawStream(device)  # type: ignore[no-any-return]

    def form(self, x: Any) -> Hashable:
        """All that a check or a choice can see of an array, but for its address."""
        implied = x.is_neg() or x._is_zerotensor() or self._is_functional(x)
        return x.shape, x.stride(), x.dtype, x.device, implied, x.requires_grad

    @staticmethod
    def is_whole(x: Any, size: int) -> bool:
        """Whether the array's storage has so many bytes. It may have been freed."""
        held: int = x.untyped_storage().nbytes() - x.storage_offset() * x.itemsize
        return held >= size

    def maker(self, like: View) -> Callable[[], Any]:
        """A function that allocates such an array, as torch.compile's code does."""
        empty = self._torch._C._dynamo.guards._empty_strided_cuda
        dtype = getattr(self._torch, like.dtype.library_name)
        return functools.partial(empty, like.shape, like.strides, dtype)


class CuPyArrays:
    """The same as `TorchArrays`, for CuPy's."""

    backend = "gpu"

    def current_device(self) -> int | None:
        """The device on which `maker`'s functions allocate."""
        return gpu.current_device()

    def current_stream(self, device: int) -> int:
        """The driver's name for it."""
        return int(gpu.cupy().cuda.get_current_stream().ptr)

    @staticmethod
    def pointer(x: Any) -> int:
        """The address of the first element."""
        return int(x.data.ptr)

    @staticmethod
    def note_written(x: Any) -> None:
        """CuPy keeps no versions."""

    @staticmethod
    def form(x: Any) -> Hashable:
        """All that a check or a choice can see of an array, but for its address."""
        return x.shape, x.strides, x.dtype, x.data.device_id

    @staticmethod
    def is_whole(x: Any, size: int) -> bool:
        """An array of CuPy's always holds on to its memory."""
        return True

    def maker(self, like: View) -> Callable[[], Any]:
        """A function that allocates such an array, which has no gaps."""
        cupy, item = gpu.cupy(), like.dtype.size
        size, strides = like.size * item, tuple(step * item for step in like.strides)
        return lambda: cupy.ndarray(like.shape, like.dtype.numpy, cupy.cuda.alloc(size), strides)


Library = TorchArrays | CuPyArrays


def library_of(kind: type) -> Library | None:
    """The one whose plain arrays are of this type. A subclass may do anything."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and kind in (torch.Tensor, torch.nn.Parameter):
        return TorchArrays()
    return CuPyArrays() if cupy and kind is cupy.ndarray else None
