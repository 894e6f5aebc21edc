"""The one launch path: a call's device, its stream, its memory and its launches."""

import contextlib
import math
import sys
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from kernelsteps.runtime import arguments, backends, devices, gpu, tensor_maps
from kernelsteps.runtime.arrays import Array, Kind, describe, overlaps
from kernelsteps.runtime.context import setting
from kernelsteps.runtime.dtypes import UINT8, DType
from kernelsteps.runtime.errors import CardLimitError
from kernelsteps.runtime.gpu import Gpu
from kernelsteps.runtime.kernel import Kernel, Parameter, from_course
from kernelsteps.runtime.recorder import Recorder
from kernelsteps.runtime.simulator import Simulator
from kernelsteps.runtime.spec import KernelSpec, macro_options
from kernelsteps.runtime.structs import Struct
from kernelsteps.runtime.views import View

MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
MAX_THREADS = 1024
ALIGNMENT = 256  # of every allocation on a device


Device = Gpu | Simulator | Recorder


class Launch(NamedTuple):
    """A kernel that was started, and with what sizes."""

    kernel: Kernel
    grid: gpu.Dim3
    block: gpu.Dim3
    shared_bytes: int  # dynamic


_watchers: ContextVar[tuple[list[Launch], ...]] = ContextVar("kernelsteps_launches", default=())
_skip = ContextVar("kernelsteps_skip", default=False)
_stand_in: ContextVar["Call | None"] = ContextVar("kernelsteps_stand_in", default=None)


@contextlib.contextmanager
def watching(skip: bool = False) -> Iterator[list[Launch]]:
    """Gives a list that gains each of this thread's launches, on either backend.

    With `skip` they are compiled and listed but not run, so results hold rubbish.
    """
    launches: list[Launch] = []
    with setting(_watchers, (*_watchers.get(), launches)), setting(_skip, skip or _skip.get()):
        yield launches


def is_watched() -> bool:
    """Whether a `watching` block is open."""
    return bool(_watchers.get())


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """For launches that are only written down."""
    with setting(_watchers, ()), setting(_skip, False):
        yield


@contextlib.contextmanager
def standing_in(call: "Call") -> Iterator[None]:
    """In a `with` block, `calling` gives this call. The block is watched, so none is replayed."""
    with watching(), setting(_stand_in, call):
        yield


class Call:
    """One use of a backend on behalf of a caller. Make one with `calling`."""

    def __init__(self, kind: Kind, home: int | None, device: Device) -> None:
        self.device, self.card = device, device.card
        self._kind, self._home = kind, home  # the caller's GPU, or None for the host
        self._views: dict[Array, View] = {}  # where each copied array stands on the device
        self._results: list[Array] = []  # those of them that `new` has made
        self._lent = (0, 0)  # the start and the end of what is left of the caller's workspace

    def take(self, arrays: Sequence[Array], written: Sequence[Array]) -> None:
        """Make these arrays ready for `view`. Kernels will write some of them."""
        for array in filter(self.is_copied, arrays):
            self.upload(array)

    def is_copied(self, array: Array) -> bool:
        """Whether kernels cannot use it where it is."""
        return array.device is None or isinstance(self.device, Simulator)

    def view(self, array: Array) -> View:
        """Where kernels find this array."""
        return self._views.get(array, array.view)

    def scratch(self, shape: Sequence[int], dtype: DType, name: str = "a temporary array") -> View:
        """Device memory for this call alone."""
        size, (start, end) = math.prod(shape) * dtype.size, self._lent
        if 0 < size <= end - start:
            self._lent = start + -(-size // ALIGNMENT) * ALIGNMENT, end
            return View.contiguous(start, shape, dtype)
        return View.contiguous(self.device.allocate(size, name, dtype.size), shape, dtype)

    def lend(self, workspace: Array) -> None:
        """Take scratch memory from this contiguous array while it lasts, if kernels can use it."""
        if not self.is_copied(workspace):
            self._lent = self.view(workspace).span

    def table(self, content: bytes, name: str) -> View:
        """These bytes on the device, without waiting for it."""
        table = self.scratch((len(content),), UINT8, name)
        self.device.post(table.pointer, content)
        return table

    def new(self, shape: Sequence[int], dtype: DType) -> Array:
        """A result for kernels to fill: an array of the caller's kind, on the caller's device."""
        if self._kind == "torch":
            torch = sys.modules["torch"]
            place = "cpu" if self._home is None else self._home
            owner = torch.empty(
                tuple(shape), dtype=getattr(torch, dtype.library_name), device=place
            )
        else:
            owner = (np if self._home is None else gpu.cupy()).empty(tuple(shape), dtype.numpy)
        array = describe("", "the result", owner)
        if self.is_copied(array):
            self._views[array] = self.scratch(shape, dtype, array.name)
            self._results.append(array)
        elif isinstance(self.device, Gpu):
            self.device.keep(owner)
        return array

    def kernel(
        self, spec: KernelSpec, *options: str, structs: tuple[Struct, ...] = (), **macros: object
    ) -> "BoundKernel":
        """The kernel, compiled for this call's card with these options and macros.

        `structs` are those beyond the spec's own, which depend on the options.
        """
        options += macro_options(**macros)
        target = self.device.compiler, self.card.architecture
        questions = spec.expressions, spec.structs + structs
        kernel = from_course(spec.file, spec.name, *target, options, *questions)
        return BoundKernel(self, spec, kernel)

    def tensor_map(self, stack: View, box_rows: int) -> bytes:
        """A TensorMap argument (see tma.cuh) for row-major matrices, in swizzled 128-byte rows."""
        box = *(1 for _ in stack.shape[:-2]), box_rows, 128 // stack.dtype.size
        return self.encoded_map(stack, box, swizzle=128)

    def encoded_map(self, view: View, box: tuple[int, ...], swizzle: int = 0) -> bytes:
        """Any tensor map, the library's or a reader's. See `ks.tensor_map` for its rules."""
        if self.card.sm < 90:
            raise CardLimitError(
                f"tensor_map: TMA needs SM90, and {self.card.name} is SM{self.card.sm}: use the "
                "simulator, as `kernel.simulate` does"
            )
        return self.device.tensor_map(tensor_maps.checked(view, box, swizzle), box, swizzle)

    def map_argument(
        self, parameter: Parameter, view: View, box: tuple[int, ...], swizzle: int
    ) -> bytes | View:
        """A tensor map itself, or for a pointer parameter its copy in global memory."""
        encoded = self.encoded_map(view, box, swizzle)
        return self.table(encoded, "a tensor map") if parameter.takes_pointer else encoded

    def launch(
        self,
        kernel: Kernel,
        grid: Sequence[int],
        block: Sequence[int],
        values: Sequence[object],
        shared_bytes: int = 0,
        dependent: bool = False,
        cluster: int = 1,
    ) -> None:
        """Start a kernel. From SM90 on, a `dependent` one may begin before the last has ended.

        `cluster` is the blocks along x in a cluster, for a kernel without __cluster_dims__.
        """
        packed = arguments.pack(kernel, values)
        grid3 = _dim3(kernel, "grid", grid, 0, MAX_GRID)
        block3 = _dim3(kernel, "block", block, 1, MAX_BLOCK)
        if math.prod(block3) > MAX_THREADS:
            raise ValueError(
                f"{kernel.title}: block is {tuple(block)}, or {math.prod(block3)} threads, but a "
                f"block has at most {MAX_THREADS}"
            )
        needed = shared_bytes + kernel.resources.static_shared_bytes
        if needed > self.card.shared_bytes:
            raise CardLimitError(
                f"{kernel.title} needs {needed} bytes of shared memory, but a block on "
                f"{self.card.name} has at most {self.card.shared_bytes}: use smaller tiles or "
                "fewer stages"
            )
        if all(grid3):
            if not _skip.get():
                dependent &= self.card.sm >= 90
                self.device.launch(kernel, grid3, block3, packed, shared_bytes, dependent, cluster)
            for launches in _watchers.get():
                launches.append(Launch(kernel, grid3, block3, shared_bytes))

    def _sent(self, arrays: Sequence[Array], start: int, end: int, offset: int = 0) -> int:
        """The device address of a copy of these bytes, `offset` past an aligned one."""
        name = " and ".join(array.name for array in arrays)
        item = math.gcd(*(array.view.dtype.size for array in arrays))
        copy = self.device.allocate(end - start, name, item, offset)
        if end > start:
            self.device.send(copy, start, end - start)
        return copy

    def upload(self, array: Array) -> None:
        """Copy an array to the device. A host view that is mostly gaps goes without them."""
        view, (start, end) = array.view, array.view.span
        if array.device is None and end - start > 2 * view.size * view.dtype.size:
            packed = view.as_numpy().copy()
            view = View.contiguous(packed.ctypes.data, view.shape, view.dtype)
            start, end = view.span
        base = self._sent([array], start, end)
        self._views[array] = view._replace(pointer=view.pointer - start + base)

    def upload_as_they_lie(self, arrays: Sequence[Array]) -> None:
        """Copy arrays, gaps and all. Those that share memory here share it there."""
        for group, start, end in overlaps(arrays):
            # Not all of a group can be aligned afresh, so each keeps the alignment that it has.
            base = self._sent(group, start, end, start % ALIGNMENT if len(group) > 1 else 0)
            for array in group:
                self._views[array] = array.view._replace(pointer=array.view.pointer - start + base)

    def download(self, written: Sequence[Array]) -> None:
        """Bring back these arrays and the new ones, leaving the gaps in a view untouched."""
        for array in (*written, *self._results):
            there = self._views[array]
            start, end = there.span
            if end == start:
                continue
            if array.device is not None or (there.is_contiguous and array.view.is_contiguous):
                self.device.fetch(array.view.span[0], start, end - start)
            else:
                landing = np.empty(end - start, np.uint8)
                self.device.fetch(landing.ctypes.data, start, end - start)
                here = there._replace(pointer=there.pointer - start + landing.ctypes.data)
                array.view.as_numpy()[...] = here.as_numpy()


class BoundKernel:
    """A compiled kernel, with the call that it runs in. `kernel["kRows"]` is a constant's value."""

    def __init__(self, call: Call, spec: KernelSpec, kernel: Kernel) -> None:
        self._call, self._spec, self._kernel = call, spec, kernel
        self.per_block = kernel.constants[spec.per_block or spec.block[0]]

    def __getitem__(self, expression: str) -> int:
        return self._kernel.constants[expression]

    def blocks(self, items: int) -> int:
        """How many blocks it takes for so many items."""
        return -(-items // self.per_block)

    def launch(self, grid: int | tuple[int, ...], *arguments: object, cluster: int = 1) -> None:
        """Start it with the block and the shared memory that its spec names."""
        call, spec, sizes = self._call, self._spec, self._kernel.constants
        grid = grid if isinstance(grid, tuple) else (grid,)
        block, shared_bytes = [sizes[name] for name in spec.block], sizes[spec.shared_bytes]
        call.launch(self._kernel, grid, block, arguments, shared_bytes, spec.dependent, cluster)

    def launch_over(self, items: int, *arguments: object) -> None:
        """Start it with enough blocks for so many items."""
        self.launch(self.blocks(items), *arguments)


def _dim3(kernel: Kernel, name: str, given: Sequence[int], least: int, most: gpu.Dim3) -> gpu.Dim3:
    x, y, z = (*given, 1, 1)[:3]
    if not (least <= x <= most[0] and least <= y <= most[1] and least <= z <= most[2]):
        raise ValueError(
            f"{kernel.title}: {name} is {tuple(given)}, but its sizes must lie between {least} and "
            f"{most}"
        )
    return x, y, z


def stream_handle(operator: str, stream: Any) -> int:
    """The driver's name for anybody's stream."""
    for attribute in ("cuda_stream", "ptr"):  # torch's and CuPy's
        if isinstance(handle := getattr(stream, attribute, None), int):
            return handle
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    raise TypeError(
        f"{operator}: stream is of type {type(stream).__name__}, but must be a ks.Stream, or a "
        "torch or CuPy stream"
    )


def _make_current(
    stack: contextlib.ExitStack, home: int | None, handle: int | None, for_torch: bool
) -> tuple[int, int]:
    """Switch to a GPU and a stream, or stay with the current ones. Gives both."""
    device = gpu.current_device() if home is None else home
    stack.enter_context(gpu.on_device(device))
    # A given stream becomes the current one, so that memory is allocated for that stream.
    if for_torch:
        if handle is not None:
            stack.enter_context(gpu.torch_stream(handle, device))
        return device, sys.modules["torch"].cuda.current_stream(device).cuda_stream
    if handle is not None:
        stack.enter_context(gpu.wrap_stream(handle))
    return device, gpu.cupy().cuda.get_current_stream().ptr


@contextlib.contextmanager
def calling(
    operator: str,
    arrays: Sequence[Array],
    written: Sequence[Array] = (),
    stream: object = None,
    raw: bool = False,
    device_id: object = None,
) -> Iterator[Call]:
    """Work on these arrays, on their device and on the caller's current stream.

    A GPU uses its own arrays where they are, and nothing waits. All others are copied to the
    device, and those in `written` come back at the end, unless the body raises. A `raw` kernel
    knows its arrays' strides and distances by itself, and does not say which of them it writes.
    `device_id` is the GPU for host arrays.
    """
    handle = None if stream is None else stream_handle(operator, stream)
    chosen = None if device_id is None else devices.checked(operator, "device_id", device_id)
    if stand_in := _stand_in.get():
        stand_in.take(arrays, written)
        yield stand_in
        return
    on_device = [array for array in arrays if array.device is not None]
    leader = next(iter(on_device or arrays), None)
    kind = leader.kind if leader else "NumPy"
    home = leader.device if leader else None
    simulated = backends.backend() == "sim"

    with contextlib.ExitStack() as stack:
        device: Gpu | Simulator
        if simulated and home is None:
            device = Simulator(backends.settings(), None)
        else:
            for_torch = kind == "torch" and home is not None
            index, handle = _make_current(
                stack, chosen if home is None else home, handle, for_torch
            )
            if simulated:
                device = Simulator(backends.settings(), handle)
            else:
                device = Gpu(index, handle, for_torch)

        call = Call(kind, home, device)
        if raw:
            call.upload_as_they_lie([array for array in arrays if call.is_copied(array)])
        else:
            call.take(arrays, written)
        yield call
        if simulated and backends.settings().dry_run:
            return
        call.download([array for array in written if call.is_copied(array)])
        if kind == "torch" and not raw:
            for array in written:  # so that autograd refuses to use a saved value that has changed
                sys.modules["torch"].autograd.graph.increment_version(array.owner)
