"""Devices: thin over CuPy. The simulator is one device, which is always done."""

import numbers
from pathlib import Path

from kernelsteps.runtime import backends, gpu

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


class MemoryInfo(dict[str, int]):
    """Bytes of a device's memory, as attributes or as items."""

    @property
    def total(self) -> int:
        """The device's memory in bytes, free or not."""
        return self["total"]

    @property
    def free(self) -> int:
        """What no process holds. Memory in a pool counts as held."""
        return self["free"]


def is_simulated() -> bool:
    """Whether kernels run in the simulator."""
    return backends.backend() == "sim"


def get_device_count() -> int:
    """How many devices kernels can run on.

    >>> import kernelsteps as ks
    >>> 0 <= ks.get_device() < ks.get_device_count()
    True
    """
    return 1 if is_simulated() else int(gpu.cupy().cuda.runtime.getDeviceCount())


def checked(operator: str, name: str, device: object) -> int:
    """The number of a device that exists."""
    if not isinstance(device, numbers.Integral) or isinstance(device, bool):
        raise TypeError(f"{operator}: {name} is {device!r}, but must be a device's number")
    if int(device) not in range(count := get_device_count()):
        known = f"the devices are 0 to {count - 1}" if count > 1 else "the only device is 0"
        raise ValueError(f"{operator}: {name} is {device}, but {known}")
    return int(device)


def get_device() -> int:
    """This thread's current device, to which host arrays go."""
    return 0 if is_simulated() else gpu.current_device()


def set_device(device_id: int) -> None:
    """Make a device this thread's current one, for CuPy and torch too."""
    device = checked("set_device", "device_id", device_id)
    if not is_simulated():
        gpu.cupy().cuda.runtime.setDevice(device)


def chosen(operator: str, device_id: object) -> int:
    """The one that `device_id` names, or the current one."""
    return get_device() if device_id is None else checked(operator, "device_id", device_id)


def device_synchronize(device_id: int | None = None) -> None:
    """Wait for all the work on a device, on every stream."""
    device = chosen("device_synchronize", device_id)
    if not is_simulated():
        with gpu.on_device(device), gpu.failing_clearly():
            gpu.cupy().cuda.runtime.deviceSynchronize()


def get_device_memory_info(device_id: int | None = None) -> MemoryInfo:
    """A device's `total` and `free` bytes. The simulator's are those of the host."""
    device = chosen("get_device_memory_info", device_id)
    if is_simulated():
        return _host_memory()
    with gpu.on_device(device):
        free, total = gpu.cupy().cuda.runtime.memGetInfo()
    return MemoryInfo(total=total, free=free)


def _host_memory() -> MemoryInfo:
    """The file cache counts as free. A container may be allowed less than the machine has."""
    import psutil

    memory = psutil.virtual_memory()
    try:
        total = min(memory.total, int(_CONTAINER_LIMIT.read_text()))
    except (OSError, ValueError):  # no such file, or "max"
        total = memory.total
    return MemoryInfo(total=total, free=min(memory.available, total))
