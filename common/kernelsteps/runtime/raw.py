"""A reader's own kernel, called as cupy.RawKernel is."""

import functools
import operator
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from kernelsteps.runtime import autograd, backends, simulator, sources, tensor_maps
from kernelsteps.runtime.arrays import Array, describe, kind_of, require_together
from kernelsteps.runtime.call import Call, Launch, calling, watching
from kernelsteps.runtime.errors import CompileError, message_alone
from kernelsteps.runtime.kernel import Kernel, Parameter
from kernelsteps.runtime.loading.cuda_source import CudaSource
from kernelsteps.runtime.loading.ptx_source import PtxSource, is_ptx
from kernelsteps.runtime.loading.signature import Declared
from kernelsteps.runtime.nvrtc import Nvrtc
from kernelsteps.runtime.tensor_maps import TensorMap
from kernelsteps.runtime.views import View
from kernelsteps.sim.report import Counters, Report


class Simulation(NamedTuple):
    """One call of `simulate`."""

    launch: Launch
    report: Report


class RawKernel:
    """A kernel in a string, compiled when it is first called.

    `code` is CUDA C++ or PTX. It may be an ordinary .cu file: its host code is set aside and never
    run. `name` is a kernel's plain or qualified name, or a template's instance, as "gemm<128, 8>".
    `options` go to NVRTC, or for PTX to ptxas. The course's headers can be included by name.

    >>> import numpy as np, kernelsteps as ks
    >>> code = '__global__ void scale(float* x, float by) { x[threadIdx.x] *= by; }'
    >>> x = np.ones(3, np.float32)
    >>> ks.RawKernel(code, "scale")((1,), (3,), (x, 2.0))
    >>> x.tolist()
    [2.0, 2.0, 2.0]
    """

    _file = "kernel.cu"  # what messages call the code

    @message_alone
    def __init__(self, code: str, name: str, options: Sequence[str] = ()) -> None:
        for label, value in (("code", code), ("name", name)):
            if not isinstance(value, str):
                raise TypeError(f"RawKernel: {label} is of type {type(value).__name__}, not str")
        listed = isinstance(options, Iterable) and not isinstance(options, str)
        given = tuple(options) if listed else ()
        if not listed or not all(isinstance(option, str) for option in given):
            raise TypeError(f"RawKernel: options is {options!r}, but must be a tuple of strings")
        self.code, self.name, self.options = code, name, given
        self._kernels: dict[object, Kernel] = {}
        self._loaded: CudaSource | PtxSource | None = None
        self._latest: Simulation | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A pickle or a copy has the source, and nothing that was made from it."""
        return {"code": self.code, "name": self.name, "options": self.options, "_file": self._file}

    def __setstate__(self, state: dict[str, Any]) -> None:
        type(self).__init__(self, state["code"], state["name"], state["options"])
        self._file = state.get("_file", self._file)

    @staticmethod
    @message_alone
    def from_file(
        path: str | os.PathLike[str], name: str, options: Sequence[str] = ()
    ) -> "RawKernel":
        """A kernel in a .cu, .cuh or .ptx file. Headers in quotes are looked for beside the file.

        >>> import kernelsteps as ks
        >>> ks.RawKernel.from_file("sgemm.cu", "sgemm<128, 8>", ["-Iinclude"])  # doctest: +SKIP
        """
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"RawKernel.from_file: path is of type {type(path).__name__}, not str")
        file = Path(path).expanduser()
        try:
            code = sources.read_text(file)
        except OSError as error:
            message = f"RawKernel.from_file: {str(file)!r} cannot be read: {error.strerror}"
            raise type(error)(message) from None
        kernel = RawKernel(code, name, options)
        kernel._file = str(file.resolve())
        return kernel

    @property
    def _source(self) -> CudaSource | PtxSource:
        if not self._loaded:
            code = self.code.removeprefix("\ufeff")
            if is_ptx(code):
                file = "kernel.ptx" if self._file == RawKernel._file else self._file
                self._loaded = PtxSource(code, file, self.options)
            else:
                self._loaded = CudaSource(code, self._file, self.options)
        return self._loaded

    @functools.cached_property
    def _declared(self) -> tuple[Declared, ...]:
        return self._source.parameters(self.name)

    def _declaration(self, index: int) -> Declared | None:
        return self._declared[index] if index < len(self._declared) else None

    def _built(self, compiler: Nvrtc, architecture: str) -> Kernel:
        if (target := (compiler, architecture)) not in self._kernels:
            try:
                self._kernels[target] = self._source.kernel(self.name, compiler, architecture)
            except CompileError:
                self._loaded = None  # a header may be mended before the next call
                vars(self).pop("_declared", None)
                raise
        return self._kernels[target]

    @message_alone
    def __call__(
        self,
        grid: Sequence[int],
        block: Sequence[int],
        args: Sequence[Any],
        shared_mem: int = 0,
        *,
        stream: object = None,
        dependent: bool = False,
    ) -> None:
        """Launch `grid` blocks of `block` threads, with `shared_mem` bytes of dynamic memory each.

        An array arrives as a pointer to its first element. Its last axis must be contiguous, and
        its other strides are the kernel's business. Host arrays are copied to the device, and back
        if they are writable. Python numbers take the width of their parameter; a NumPy scalar or
        record must have it already. A `CUtensorMap`, or a pointer to one, takes a `tensor_map`.

        From SM90 on, a `dependent` launch may start before the kernel ahead of it has ended. The
        kernel must then call `cudaGridDependencySynchronize()` before it uses that one's results.
        """
        grid, block = self._sizes("grid", grid), self._sizes("block", block)
        if not isinstance(args, tuple | list):
            raise TypeError(f"{self.name}: args must be a tuple, such as (x,)")
        if not isinstance(shared_mem, int | np.integer) or shared_mem < 0:
            raise ValueError(f"{self.name}: shared_mem is {shared_mem!r}, but must count bytes")
        if not isinstance(dependent, bool):
            raise TypeError(f"{self.name}: dependent is {dependent!r}, but must be True or False")
        arrays = self._arrays(args)
        if on_device := [array for array in arrays.values() if array.device is not None]:
            require_together(self.name, *on_device)
        written = [array for array in arrays.values() if array.writable]
        if "torch" in sys.modules:
            autograd.refuse_tangents(self.name, unmapped(args))

        with calling(self.name, list(arrays.values()), written, stream, raw=True) as call:
            kernel = self._built(call.device.compiler, call.card.architecture)
            values = list(args)
            for index, parameter in enumerate(kernel.parameters[: len(args)]):
                if isinstance(args[index], TensorMap):
                    values[index] = self._map(call, index, args[index], arrays[index], parameter)
                elif index in arrays and not _by_value(args[index], parameter):
                    self._refuse_for_map(index, arrays[index], parameter)
                    values[index] = call.view(arrays[index])
            call.launch(kernel, grid, block, values, int(shared_mem), dependent)
        if "torch" in sys.modules and sys.modules["torch"].is_grad_enabled():
            self._tell_autograd(args)

    @message_alone
    def __getitem__(self, sizes: object) -> NoReturn:
        """Always raises, since Numba's and Triton's way to launch is not this one."""
        raise TypeError(
            f"{self.name} takes no square brackets: launch it as kernel(grid, block, args), with a "
            "tuple for each, such as kernel((1,), (64,), (x,))"
        )

    def _tell_autograd(self, args: Sequence[Any]) -> None:
        """The kernel may have written through any tensor map, and any pointer that is not const."""
        maps = {index for index, value in enumerate(args) if isinstance(value, TensorMap)}
        read_only = {index for index, one in enumerate(self._declared) if one.read_only} - maps
        args = unmapped(args)
        written = [value for index, value in enumerate(args) if index not in read_only]
        autograd.note_written(written)
        if autograd.is_recording(args):
            autograd.refuse_backward(
                f"{self.name} has no derivative, but a backward pass has reached a tensor that it "
                "may have written. Give it one in a torch.autograd.Function. If no gradient is "
                "meant to pass, launch it under torch.no_grad(), or make the pointers that it only "
                "reads const",
                written,
                args,
            )

    @message_alone
    def simulate(
        self,
        grid: Sequence[int],
        block: Sequence[int],
        args: Sequence[Any],
        shared_mem: int = 0,
        *,
        dependent: bool = False,
        check: bool | None = None,
        max_steps: int | None = None,
        max_seconds: float | None = None,
    ) -> Report:
        """Launch in the simulator, whatever the backend, and report what the kernel did.

        `check` and the two limits are those of `use_backend`.

        >>> import numpy as np, kernelsteps as ks
        >>> code = '__global__ void clear(float* x) { x[8 * threadIdx.x] = 0; }'
        >>> report = ks.RawKernel(code, "clear").simulate((1,), (32,), (np.ones(256, np.float32),))
        >>> report.counters.global_store_requests, report.counters.global_store_sectors
        (1, 32)
        """
        chosen = backends.use_backend(
            "sim", check=check, max_steps=max_steps, max_seconds=max_seconds
        )
        with chosen, simulator.recording() as reports, watching() as launches:
            self._latest = None
            self(grid, block, args, shared_mem, dependent=dependent)
        if not reports:
            return Report(self.name, Counters(), {}, {})
        self._latest = Simulation(launches[0], reports[0])
        return reports[0]

    def _arrays(self, args: Sequence[Any]) -> dict[int, Array]:
        """Those among the arguments, and those of the tensor maps, by their places."""
        return {
            index: self._array(index, value)
            for index, value in enumerate(args)
            if kind_of(value) or isinstance(value, TensorMap)
        }

    def _map(
        self, call: Call, index: int, value: TensorMap, array: Array, parameter: Parameter
    ) -> bytes | View:
        declared = self._declaration(index)
        to_numbers = declared and declared.points_to_numbers
        if to_numbers or not (parameter.takes_pointer or parameter.size == tensor_maps.BYTES):
            raise TypeError(
                f"{self.name}: {array.name} is a tensor map, but its parameter is neither a "
                "CUtensorMap nor a pointer to one"
            )
        return call.map_argument(parameter, call.view(array), value.box, value.swizzle or 0)

    def _refuse_for_map(self, index: int, array: Array, parameter: Parameter) -> None:
        pointee = declared.pointee if (declared := self._declaration(index)) else ""
        holds_maps = array.view.dtype.name in ("uint8", "int8", "uint64", "int64")
        if parameter.size == tensor_maps.BYTES or (pointee == "CUtensorMap" and not holds_maps):
            raise TypeError(
                f"{self.name}: {array.name} is an array, but its parameter is a tensor map, or a "
                "struct as large: pass ks.tensor_map(array, box), or a NumPy record"
            )

    def _array(self, index: int, value: Any) -> Array:
        (given,), declared = unmapped([value]), self._declaration(index)
        plain = given.detach() if kind_of(given) == "torch" else given
        known = f" (`{declared.name}`)" if declared else ""
        array = describe(self.name, f"argument {index}{known}", plain)
        if declared and given is value and (reason := declared.refuses(array.view.dtype)):
            raise TypeError(f"{self.name}: {array.name} {reason}")
        if array.owner is not plain:
            raise ValueError(
                f"{self.name}: argument {index} is not stored as whole, plain elements: pass a copy"
            )
        if not _last_axis_is_contiguous(array.view):
            raise ValueError(
                f"{self.name}: {array.name} is {array.view.shape} with strides "
                f"{array.view.strides}, so its last axis is not contiguous, and the kernel would "
                "meet its elements in another order: pass x.contiguous() or ascontiguousarray(x), "
                "or x.T if the kernel expects column-major storage"
            )
        return array

    def _sizes(self, name: str, given: Sequence[int]) -> tuple[int, ...]:
        try:
            sizes = tuple(map(operator.index, given))
        except TypeError:
            sizes = ()
        if not 1 <= len(sizes) <= 3:
            raise TypeError(
                f"{self.name}: {name} is {given!r}, but must be a tuple of one to three integers"
            )
        return sizes


def unmapped(args: Sequence[Any]) -> list[Any]:
    """A launch's arguments, with each tensor map's array in its place."""
    return [value.array if isinstance(value, TensorMap) else value for value in args]


def latest_simulation(kernel: RawKernel) -> Simulation | None:
    """None if the kernel's `simulate` has not been called, or if that call ran nothing."""
    return kernel._latest


def compiled(kernel: RawKernel) -> Kernel:
    """For the current backend. Raises CompileError."""
    return kernel._built(backends.compiler(), backends.card().architecture)


def _last_axis_is_contiguous(view: View) -> bool:
    """An axis of length 1 has no stride to speak of, so the axes before it must not be swapped."""
    steps = [step for length, step in zip(view.shape, view.strides, strict=True) if length > 1]
    if not view.size or not steps:
        return True
    return steps[-1] == 1 if view.shape[-1] > 1 else steps[-1] == min(map(abs, steps))


def _by_value(value: object, parameter: Parameter) -> bool:
    """As in CuPy, a NumPy array of one element is a value, wherever a pointer is not expected."""
    return isinstance(value, np.ndarray) and value.size == 1 and not parameter.takes_pointer
