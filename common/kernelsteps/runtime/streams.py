"""ks.Stream: one queue of work that CuPy, torch and the operators all follow."""

import contextlib
import sys
import threading
import weakref
from collections import defaultdict
from typing import Any

from kernelsteps.runtime import devices, gpu


class _Entered(threading.local):
    def __init__(self) -> None:
        self.stacks: list[contextlib.ExitStack] = []


_entered = _Entered()
# Streams are used again, by device, and never destroyed. torch remembers the stream of a forward
# pass, and of an allocation, by its bare handle, and goes back to it at any later time.
_idle: defaultdict[int, list[Any]] = defaultdict(list)


def _unused_stream(device: int) -> Any:
    try:
        return _idle[device].pop()
    except IndexError:
        with gpu.on_device(device):
            return gpu.cupy().cuda.Stream()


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
        self.device_id = devices.chosen("Stream", device_id)
        self._stream: Any = None
        if _default and not devices.is_simulated():
            self._stream = gpu.cupy().cuda.Stream.null
        elif not devices.is_simulated():
            self._stream = _unused_stream(self.device_id)
            weakref.finalize(self, _idle[self.device_id].append, self._stream)
        self.ptr = int(self._stream.ptr) if self._stream else 0

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.ptr

    def synchronize(self) -> None:
        """Wait until its work is done."""
        if self._stream:
            with gpu.on_device(self.device_id), gpu.failing_clearly():
                self._stream.synchronize()

    def __enter__(self) -> "Stream":
        with contextlib.ExitStack() as stack:
            if self._stream:
                stack.enter_context(gpu.on_device(self.device_id))
                stack.enter_context(self._stream)
                if (torch := sys.modules.get("torch")) and torch.cuda.is_available():
                    stack.enter_context(gpu.torch_stream(self.ptr, self.device_id))
            _entered.stacks.append(stack.pop_all())
        return self

    def __exit__(self, *_: object) -> None:
        _entered.stacks.pop().close()


def get_default_stream(device_id: int | None = None) -> Stream:
    """The stream that work goes on unless another is current."""
    return Stream(devices.chosen("get_default_stream", device_id), _default=True)
