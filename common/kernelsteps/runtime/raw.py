"""A reader's own kernel, called as cupy.RawKernel is."""

import operator
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelsteps.runtime import autograd, backends, signature, simulator
from kernelsteps.runtime.arrays import Array, describe, kind_of, require_together
from kernelsteps.runtime.call import calling
from kernelsteps.runtime.kernel import Kernel, Parameter, build
from kernelsteps.runtime.nvrtc import Nvrtc
from kernelsteps.runtime.views import View
from kernelsteps.sim.report import Counters, Report


class RawKernel:
    """A kernel in a string, compiled when it is first called.

    `name` is that of an `extern "C" __global__` function in `code`, and `options` go to NVRTC. The
    course's headers can be included by name.

    >>> import numpy as np, kernelsteps as ks
    >>> code = 'extern "C" __global__ void scale(float* x, float by) { x[threadIdx.x] *= by; }'
    >>> x = np.ones(3, np.float32)
    >>> ks.RawKernel(code, "scale")((1,), (3,), (x, 2.0))
    >>> x.tolist()
    [2.0, 2.0, 2.0]
    """

    _file = "kernel.cu"  # what messages call the code

    def __init__(self, code: str, name: str, options: Sequence[str] = ()) -> None:
        for label, value in (("code", code), ("name", name)):
            if not isinstance(value, str):
                raise TypeError(f"RawKernel: {label} is of type {type(value).__name__}, not str")
        if isinstance(options, str) or not all(isinstance(option, str) for option in options):
            raise TypeError(f"RawKernel: options is {options!r}, but must be a tuple of strings")
        self.code, self.name, self.options = code, name, tuple(options)
        self._kernels: dict[object, Kernel] = {}
        self._declared = signature.declared(code, name)

    def _built(self, compiler: Nvrtc, architecture: str) -> Kernel:
        if (target := (compiler, architecture)) not in self._kernels:
            code = self.code.removeprefix("\ufeff")
            self._kernels[target] = build(
                code, self._file, self.name, compiler, architecture, self.options
            )
        return self._kernels[target]

    def __call__(
        self,
        grid: Sequence[int],
        block: Sequence[int],
        args: Sequence[Any],
        shared_mem: int = 0,
        *,
        stream: object = None,
    ) -> None:
        """Launch `grid` blocks of `block` threads, with `shared_mem` bytes of dynamic memory each.

        An array arrives as a pointer to its first element. Its last axis must be contiguous, and
        its other strides are the kernel's business. Host arrays are copied to the device, and back
        if they are writable. Python numbers take the width of their parameter; a NumPy scalar or
        record must have it already.
        """
        grid, block = self._sizes("grid", grid), self._sizes("block", block)
        if not isinstance(args, tuple | list):
            raise TypeError(f"{self.name}: args must be a tuple, such as (x,)")
        if not isinstance(shared_mem, int | np.integer) or shared_mem < 0:
            raise ValueError(f"{self.name}: shared_mem is {shared_mem!r}, but must count bytes")
        arrays = {
            index: self._array(index, value) for index, value in enumerate(args) if kind_of(value)
        }
        if on_device := [array for array in arrays.values() if array.device is not None]:
            require_together(self.name, *on_device)
        written = [array for array in arrays.values() if array.writable]
        if "torch" in sys.modules:
            autograd.refuse_tangents(self.name, args)

        with calling(self.name, list(arrays.values()), written, stream, raw=True) as call:
            kernel = self._built(call.device.compiler, call.card.architecture)
            values = list(args)
            for index, parameter in enumerate(kernel.parameters):
                if index in arrays and not _by_value(args[index], parameter):
                    values[index] = call.view(arrays[index])
            call.launch(kernel, grid, block, values, int(shared_mem))
        if "torch" in sys.modules and sys.modules["torch"].is_grad_enabled():
            self._tell_autograd(args)

    def _tell_autograd(self, args: Sequence[Any]) -> None:
        """The kernel may have written through any pointer that is not const."""
        read_only = {index for index, one in enumerate(self._declared) if one.read_only}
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

    def simulate(
        self,
        grid: Sequence[int],
        block: Sequence[int],
        args: Sequence[Any],
        shared_mem: int = 0,
        *,
        check: bool | None = None,
        max_steps: int | None = None,
        max_seconds: float | None = None,
    ) -> Report:
        """Launch in the simulator, whatever the backend, and report what the kernel did.

        The other arguments are those of `use_backend`.

        >>> import numpy as np, kernelsteps as ks
        >>> code = 'extern "C" __global__ void clear(float* x) { x[8 * threadIdx.x] = 0; }'
        >>> report = ks.RawKernel(code, "clear").simulate((1,), (32,), (np.ones(256, np.float32),))
        >>> report.counters.global_store_requests, report.counters.global_store_sectors
        (1, 32)
        """
        chosen = backends.use_backend(
            "sim", check=check, max_steps=max_steps, max_seconds=max_seconds
        )
        with chosen, simulator.recording() as reports:
            self(grid, block, args, shared_mem)
        return reports[0] if reports else Report(self.name, Counters(), {}, {})

    def _array(self, index: int, value: Any) -> Array:
        plain = value.detach() if kind_of(value) == "torch" else value
        declared = self._declared[index] if index < len(self._declared) else None
        known = f" (`{declared.name}`)" if declared else ""
        array = describe(self.name, f"argument {index}{known}", plain)
        if declared and (reason := declared.refuses(array.view.dtype)):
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
