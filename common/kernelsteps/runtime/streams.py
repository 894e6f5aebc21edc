"""ks.Stream: one queue of work that CuPy, torch and the operators all follow."""

import contextlib
import sys
import threading

from kernelsteps.runtime import devices, gpu


class _Entered(threading.local):
    def __init__(self) -> None:
        self.stacks: list[contextlib.ExitStack] = []


_entered = _Entered()


class Stream:
    """Work on a stream runs in order, and may overlap with that of other streams.

    Pass one as `stream=`, or make it the current one in a `with` block, for CuPy and torch too.
    It waits for earlier work on the default stream, as that does for it. In the simulator, every
    call has finished when it returns.

    >>> import numpy as np, kernelsteps as ks
    >>> with ks.Stream() as stream:
    ...     C = ks.matmul(np.float32([[2]]), np.float32([[3]]))
    >>> stream.synchronize()
    >>> C.tolist()
    [[6.0]]
    """

    def __init__(self, device_id: int | None = None, *, _default: bool = False) -> None:
        self.device_id, self._stream = devices.chosen("Stream", device_id), None
        if not devices.is_simulated():
            with gpu.cupy().cuda.Device(self.device_id):
                self._stream = gpu.cupy().cuda.Stream(null=_default)
        self.ptr = int(self._stream.ptr) if self._stream else 0

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.ptr

    def synchronize(self) -> None:
        """Wait until its work is done."""
        if self._stream:
            with gpu.cupy().cuda.Device(self.device_id), gpu.failing_clearly():
                self._stream.synchronize()

    def __enter__(self) -> "Stream":
        with contextlib.ExitStack() as stack:
            if self._stream:
                stack.enter_context(gpu.cupy().cuda.Device(self.device_id))
                stack.enter_context(self._stream)
                if (torch := sys.modules.get("torch")) and torch.cuda.is_available():
                    stack.enter_context(gpu.torch_stream(self.ptr))
            _entered.stacks.append(stack.pop_all())
        return self

    def __exit__(self, *_: object) -> None:
        _entered.stacks.pop().close()


def get_default_stream(device_id: int | None = None) -> Stream:
    """The stream that work goes on unless another is current."""
    return Stream(devices.chosen("get_default_stream", device_id), _default=True)
