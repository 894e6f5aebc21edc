"""Device memory for the caller: a pool, and managed arrays. In the simulator both are NumPy's."""

import math
import numbers
from typing import Any

import numpy as np

from kernelsteps.runtime import cards, devices, dtypes, gpu
from kernelsteps.runtime.arrays import describe
from kernelsteps.runtime.call import stream_handle


def _form(operator: str, name: str, shape: object, dtype: object) -> tuple[tuple[int, ...], Any]:
    sizes = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
    if not all(isinstance(n, numbers.Integral) and int(n) >= 0 for n in sizes):
        raise ValueError(f"{operator}: {name} is {shape!r}, but must be a count, or a shape")
    if not (element := dtypes.parse(operator, dtype)).c_name:
        raise TypeError(f"{operator}: dtype is {element}, which no kernel takes")
    return tuple(map(int, sizes)), element.numpy


class MemoryPool:
    """Arrays whose memory is used again once they are freed, without asking the driver.

    >>> import kernelsteps as ks
    >>> pool = ks.MemoryPool()
    >>> array = pool.allocate(1024, ks.DataType.F16)
    >>> pool.used_bytes
    2048
    >>> pool.free(array)
    """

    def __init__(self, device_id: int | None = None) -> None:
        self.device_id = devices.chosen("MemoryPool", device_id)
        self._pool = None if devices.is_simulated() else gpu.cupy().cuda.MemoryPool()
        self._given: dict[int, Any] = {}

    @property
    def used_bytes(self) -> int:
        """Of the arrays that have not been freed."""
        return sum(array.nbytes for array in self._given.values())

    def allocate(self, size: int | tuple[int, ...], dtype: object = "uint8") -> Any:
        """An uninitialized CuPy array of so many elements, or of this shape."""
        shape, element = _form("allocate", "size", size, dtype)
        if self._pool is None:
            array = np.empty(shape, element)
        else:
            with gpu.on_device(self.device_id):
                memory = self._pool.malloc(math.prod(shape) * element.itemsize)
                array = gpu.cupy().ndarray(shape, element, memory)
        self._given[id(array)] = array
        return array

    def free(self, array: Any) -> None:
        """Give an array back. Its memory is reused only once nothing refers to it any more."""
        if self._given.pop(id(array), None) is None:
            raise ValueError("free: the array is not from this pool, or has been freed already")

    def reset(self) -> None:
        """Free every array, and return to the driver all the memory that nothing refers to."""
        self._given.clear()
        if self._pool is not None:
            with gpu.on_device(self.device_id):
                self._pool.free_all_blocks()


def managed_empty(shape: int | tuple[int, ...], dtype: object = "float32") -> Any:
    """An uninitialized CuPy array whose pages move between the host and the device as needed."""
    sizes, element = _form("managed_empty", "shape", shape, dtype)
    if devices.is_simulated():
        return np.empty(sizes, element)
    memory = gpu.cupy().cuda.malloc_managed(math.prod(sizes) * element.itemsize)
    return gpu.cupy().ndarray(sizes, element, memory)


def prefetch(array: Any, device_id: int | None = None, *, stream: object = None) -> None:
    """Start moving a managed array to a device, so that kernels need not fault its pages in.

    Where pages do not move on demand, as under WSL, there is nothing to start, and it does nothing.

    >>> import kernelsteps as ks
    >>> ks.prefetch(ks.managed_empty((4, 4), ks.DataType.F32))
    """
    given, device = describe("prefetch", "array", array), devices.chosen("prefetch", device_id)
    handle = None if stream is None else stream_handle("prefetch", stream)
    start, end = given.view.span
    if devices.is_simulated() or start == end:
        return
    api, cuda = cards.driver(), gpu.cupy().cuda
    status, managed = api.cuPointerGetAttribute(
        api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_IS_MANAGED, start
    )
    if status != 0 or not managed:
        raise ValueError("prefetch: array is not in managed memory: make it with `managed_empty`")
    if not cards.card(device).concurrent_managed_access:
        return
    with gpu.on_device(device):
        handle = cuda.get_current_stream().ptr if handle is None else handle
        cuda.runtime.memPrefetchAsync(start, end - start, device, handle)
