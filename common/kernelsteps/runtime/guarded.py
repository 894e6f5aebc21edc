"""A reader's kernel that is tried in the simulator before a GPU gets it.

On a GPU, one stray write can spoil every later call of the process, and an endless loop hangs it.
"""

from collections.abc import Sequence
from typing import Any

from kernelsteps.runtime import backends
from kernelsteps.runtime.arrays import describe, kind_of
from kernelsteps.runtime.call import calling
from kernelsteps.runtime.errors import KernelError, TooSlowError, message_alone
from kernelsteps.runtime.raw import RawKernel
from kernelsteps.runtime.tensor_maps import TensorMap

CELL = "cell"  # what messages call its code
SECONDS = 10
_WAY_OUT = "To launch it all the same, begin its cell with `%%cuda --unguarded`."


def _essence(value: Any) -> object:
    """What a launch is remembered by. That leaves out what the arrays hold."""
    if isinstance(value, TensorMap):
        return _essence(value.array), value.box, value.swizzle
    if not kind_of(value):
        return repr(value)
    view = describe("", "an argument", value.detach() if kind_of(value) == "torch" else value).view
    return view.shape, view.strides, view.dtype, view.pointer % 16


class CellKernel(RawKernel):
    """From a notebook's cell."""

    _file = CELL


class GuardedKernel(CellKernel):
    """Makes a dry run of each launch whose sizes or numbers it has not seen."""

    def __init__(self, code: str, name: str, options: Sequence[str] = ()) -> None:
        super().__init__(code, name, options)
        self._tried: set[str] = set()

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
        """As a RawKernel is called. A launch in a CUDA graph can have no dry run."""
        if backends.backend() == "gpu" and isinstance(args, tuple | list):
            key = repr((grid, block, shared_mem, *map(_essence, args)))
            if key not in self._tried and not self._capturing(args, stream):
                self._dry_run(grid, block, args, shared_mem, stream=stream)
                self._tried.add(key)
        super().__call__(grid, block, args, shared_mem, stream=stream, dependent=dependent)

    def _capturing(self, args: Sequence[Any], stream: object) -> bool:
        on_device = [array for array in self._arrays(args).values() if array.device is not None]
        with calling(self.name, on_device, stream=stream) as call:
            return call.device.capturing

    def _dry_run(self, *launch: Any, stream: object) -> None:
        try:
            with backends.use_backend("sim", max_seconds=SECONDS), backends.dry_run():
                super().__call__(*launch, stream=stream)
        except KernelError as error:
            if error.diagnosis != "not simulated":
                error.args = (f"{error}\n\nThe GPU has not been given it. {_WAY_OUT}",)
                raise
        except TooSlowError:
            raise KernelError(
                f"{self.name} would keep the simulator busy for over {SECONDS} s with only a few "
                f"blocks, so a loop may be endless. {_WAY_OUT}"
            ) from None
