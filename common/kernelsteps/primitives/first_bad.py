"""Let a kernel report the first value that it finds fault with."""

import numpy as np

from kernelsteps.runtime.call import Call
from kernelsteps.runtime.dtypes import INT64


class FirstBad:
    """An index on the device, for atomicMin to lower. Reading it waits, which a graph cannot."""

    def __init__(self, call: Call, wanted: bool) -> None:
        self._device, self._host = call.device, np.full(1, -1, np.int64)
        self.view = call.scratch((), INT64) if wanted and not call.device.capturing else None
        if self.view:
            self._device.send(self.view.pointer, self._host.ctypes.data, self._host.nbytes)

    def index(self) -> int | None:
        """None if all was well, or if nothing was checked."""
        if self.view:
            self._device.fetch(self._host.ctypes.data, self.view.pointer, self._host.nbytes)
        return int(self._host[0]) if self._host[0] >= 0 else None
