"""The GPU backend: CuPy loads what NVRTC compiled, and the driver launches it."""

import contextlib
import ctypes
import functools
import itertools
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from kernelsteps.runtime import cards, graphs, nvrtc
from kernelsteps.runtime.cards import unwrap
from kernelsteps.runtime.errors import KernelError, SetupError
from kernelsteps.runtime.kernel import Kernel
from kernelsteps.runtime.views import View

Dim3 = tuple[int, int, int]

DEPENDENT_LAUNCH_SINCE = (12, 3)  # before this release of CUDA, a graph cannot capture one
_SLOT = 64  # every argument starts on such a boundary, as a tensor map must
_TMA_TYPES = ("int32", "int64", "float16", "bfloat16", "float32", "float64")


def _cuda_majors(device: int) -> tuple[int, ...]:
    return cards.cuda_majors(cards.card(device).sm, cards.driver_cuda_version()[0])


@functools.cache
def cupy() -> Any:
    """CuPy, once it is known to work with this driver."""
    major = _cuda_majors(0)[0]
    try:
        import cupy as module

        module.cuda.runtime.getDeviceCount()
    except ModuleNotFoundError:
        raise SetupError(
            f"there is a GPU, but CuPy is not installed: {cards.install_line(major)}"
        ) from None
    except (ImportError, RuntimeError) as error:
        raise SetupError(
            f"CuPy is installed, but does not work with this driver ({error}): uninstall it, then "
            f"{cards.install_line(major)}"
        ) from None
    return module


@functools.cache
def compiler(device: int) -> nvrtc.Nvrtc:
    """The NVRTC whose code this device and its driver can run."""
    return nvrtc.find(_cuda_majors(device))


def current_device() -> int:
    """The number of this thread's current device."""
    return int(cupy().cuda.runtime.getDevice())


@functools.cache
def _primary_context(device: int) -> Any:
    api = cards.driver()
    return unwrap(api.cuDevicePrimaryCtxRetain(unwrap(api.cuDeviceGet(device))))


@contextlib.contextmanager
def on_device(device: int) -> Iterator[None]:
    """A `with` block in which this device is the current one.

    Going back with cudaSetDevice, as CuPy's Device does, would start a context on the device that
    was current before. That takes hundreds of megabytes of a GPU which the caller may never use.
    """
    if device == current_device():
        cupy().cuda.runtime.setDevice(device)  # this gives a new thread its context
        yield
        return
    unwrap(cards.driver().cuCtxPushCurrent(_primary_context(device)))
    try:
        yield
    finally:
        cards.driver().cuCtxPopCurrent()


def wrap_stream(handle: int) -> Any:
    """Somebody else's stream, as CuPy's."""
    cuda = cupy().cuda
    if hasattr(cuda.Stream, "from_external"):
        return cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))
    return cuda.ExternalStream(handle)  # CuPy 13


@contextlib.contextmanager
def torch_stream(handle: int, device: int) -> Iterator[None]:
    """A `with` block in which somebody else's stream, on this device, is torch's current one."""
    cuda = sys.modules["torch"].cuda
    stream = cuda.ExternalStream(handle, device) if handle else cuda.default_stream(device)
    with cuda.device(device), cuda.stream(stream):
        yield


_functions: weakref.WeakKeyDictionary[Kernel, dict[int, Any]] = weakref.WeakKeyDictionary()
# A CUDA graph may replay a kernel long after its Python object is gone, so modules are never freed.
_modules: dict[tuple[bytes, int], Any] = {}
_loading = threading.Lock()


def loaded(kernel: Kernel, device: int) -> Any:
    """CuPy's function for this kernel, on the current device, which has this number."""
    if function := _functions.get(kernel, {}).get(device):
        return function
    with _loading:
        cuda = cupy().cuda
        if (kernel.cubin, device) not in _modules:
            module = cuda.Module()
            module.load(kernel.cubin)
            # Not at exit either, where after a fault each one would print a traceback.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(module))
            _modules[kernel.cubin, device] = module
        function = _modules[kernel.cubin, device].get_function(kernel.name)
        # Past 48 KiB, static and dynamic together, a kernel must opt in. That reserves nothing.
        cuda.driver.funcSetAttribute(
            function.ptr,
            cuda.driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            cards.card(device).shared_bytes - kernel.resources.static_shared_bytes,
        )
        _functions.setdefault(kernel, {})[device] = function
    return function


def launch_config(grid: Dim3, block: Dim3, shared_bytes: int, dependent: bool, cluster: int) -> Any:
    """For the driver's extended launch, on the default stream."""
    api = cards.driver()
    config, names, attributes = api.CUlaunchConfig(), api.CUlaunchAttributeID, []
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = block
    config.sharedMemBytes = shared_bytes
    if dependent and cards.driver_cuda_version() >= DEPENDENT_LAUNCH_SINCE:
        attributes.append(overlap := api.CUlaunchAttribute())
        overlap.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
    if cluster > 1:
        attributes.append(clusters := api.CUlaunchAttribute())
        clusters.id = names.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        sizes = clusters.value.clusterDim
        sizes.x, sizes.y, sizes.z = cluster, 1, 1
    if attributes:
        config.attrs, config.numAttrs = attributes, len(attributes)
    return config


class DriverLaunch:
    """A launch in the driver's own structures. Every kernel on a GPU starts through one.

    CuPy's own launch cannot be a dependent one. `places` has the address of each argument's bytes,
    which may be changed between starts.
    """

    def __init__(
        self,
        device: int,
        kernel: Kernel,
        grid: Dim3,
        block: Dim3,
        arguments: Sequence[bytes],
        shared_bytes: int,
        dependent: bool,
        cluster: int,
    ) -> None:
        self._failing = f"{kernel.title} could not be launched"
        try:
            function = loaded(kernel, device).ptr
        except RuntimeError as error:
            raise failure(self._failing, error) from None
        slots = [-(-len(argument) // _SLOT) * _SLOT for argument in arguments]
        self._memory = ctypes.create_string_buffer(sum(slots) + _SLOT)
        first = -(-ctypes.addressof(self._memory) // _SLOT) * _SLOT
        self.places = list(itertools.accumulate(slots, initial=first))[:-1]
        for place, argument in zip(self.places, arguments, strict=True):
            ctypes.memmove(place, argument, len(argument))
        self._table = (ctypes.c_void_p * len(arguments))(*self.places)
        self._config = launch_config(grid, block, shared_bytes, dependent, cluster)
        self._stream = 0
        addresses = self._config.getPtr(), function, ctypes.addressof(self._table), None
        self._start = functools.partial(cards.driver_library().cuLaunchKernelEx, *addresses)

    def start(self, stream: int) -> None:
        """Queue the kernel. The driver copies the arguments at once."""
        if stream != self._stream:
            self._config.hStream, self._stream = cards.driver().CUstream(stream), stream
        if status := self._start():
            raise failure(self._failing, RuntimeError(cards.driver().CUresult(status).name))


def failure(what: str, error: Exception) -> KernelError:
    """The driver's complaint, with what to do about it."""
    text = str(error).upper().replace("_", "")
    if "OUTOFRESOURCES" in text or "INVALIDVALUE" in text:
        cure = "Check the block's size against the kernel's registers and __launch_bounds__"
    else:
        cure = (
            "After a fault in a kernel, this one or an earlier one, the GPU refuses all work from "
            "the process: restart Python, and run it with KERNELSTEPS_BACKEND=sim to find the line"
        )
    return KernelError(f"{what}: {str(error).splitlines()[0]}. {cure}")


@contextlib.contextmanager
def failing_clearly() -> Iterator[None]:
    """Around a wait, which is where a kernel's fault comes to light."""
    try:
        yield
    except RuntimeError as error:
        raise failure("a kernel failed", error) from None


@functools.lru_cache(maxsize=4096)
def tensor_map(stack: View, box: tuple[int, ...], swizzle: int) -> bytes:
    """Describe a stack of row-major matrices to TMA."""
    api, size = cards.driver(), stack.dtype.size
    # A copy cares only for the width, but a reduction adds in the map's type.
    element = stack.dtype.name.upper() if stack.dtype.name in _TMA_TYPES else f"UINT{8 * size}"
    steps = stack.strides[:-1] or (0,)  # with one axis the driver reads none, but refuses a null
    pattern = f"{swizzle}B" if swizzle else "NONE"
    encoded = unwrap(
        api.cuTensorMapEncodeTiled(
            getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"),
            len(box),
            stack.pointer,
            [api.cuuint64_t(length) for length in reversed(stack.shape)],
            [api.cuuint64_t(step * size) for step in reversed(steps)],
            [api.cuuint32_t(length) for length in reversed(box)],
            [api.cuuint32_t(1)] * len(box),
            api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(api.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{pattern}"),
            api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return ctypes.string_at(encoded.getPtr(), 128)


def copy_and_wait(destination: int, source: int, size: int, stream: int) -> None:
    """Copy bytes between the host and a device, in either direction."""
    runtime = cupy().cuda.runtime
    with failing_clearly():
        runtime.memcpyAsync(destination, source, size, runtime.memcpyDefault, stream)
        runtime.streamSynchronize(stream)


class Gpu:
    """The device of one call. Its memory comes from the allocator of the caller's library."""

    def __init__(self, device: int, stream: int, for_torch: bool) -> None:
        self._device, self._stream, self._for_torch = device, stream, for_torch
        self.card, self.compiler = cards.card(device), compiler(device)
        # Memory is let go when the call ends, perhaps before its kernels do. That is safe: torch
        # and CuPy hand it out again only to later work on the same stream.
        self._memory: list[Any] = []

    @property
    def capturing(self) -> bool:
        """Whether launches go into a graph, so that nothing may wait for them."""
        return graphs.is_capturing(self._stream)

    def keep(self, owner: Any) -> None:
        """Hold new memory until the call ends, or as long as the graph that captures the call."""
        self._memory.append(owner)
        graphs.keep(self._stream, owner)

    def allocate(self, size: int, name: str, item: int = 1, offset: int = 0) -> int:
        """A pointer to `size` bytes, `offset` past an aligned address."""
        if self._for_torch:
            torch = sys.modules["torch"]
            self.keep(tensor := torch.empty(offset + size, dtype=torch.uint8, device=self._device))
            return int(tensor.data_ptr()) + offset
        self.keep(memory := cupy().cuda.alloc(offset + size))
        return int(memory.ptr) + offset

    def send(self, pointer: int, source: int, size: int) -> None:
        """Copy the caller's bytes here."""
        copy_and_wait(pointer, source, size, self._stream)

    def post(self, pointer: int, content: bytes) -> None:
        """Queue a copy of a few bytes. The driver takes them at once, but a graph does not."""
        self.keep(content)
        runtime, source = cupy().cuda.runtime, np.frombuffer(content, np.uint8).ctypes.data
        runtime.memcpyAsync(pointer, source, len(content), runtime.memcpyHostToDevice, self._stream)

    def fetch(self, destination: int, pointer: int, size: int) -> None:
        """Copy bytes from here to the caller."""
        copy_and_wait(destination, pointer, size, self._stream)

    def tensor_map(self, stack: View, box: tuple[int, ...], swizzle: int) -> bytes:
        """Describe a stack of row-major matrices to TMA."""
        return tensor_map(stack, box, swizzle)

    def launch(self, *launch: Any) -> None:
        """Start a kernel. These are the arguments of `DriverLaunch`, after the device."""
        DriverLaunch(self._device, *launch).start(self._stream)
