"""Ask the driver what is installed. This needs neither CuPy nor torch."""

import ctypes
import functools
import sys
from dataclasses import dataclass
from typing import Any

from kernelsteps.runtime.errors import SetupError

OLDEST_SM = 70


@dataclass(frozen=True)
class Card:
    """What dispatch and the launch path need to know about a GPU."""

    name: str
    sm: int  # the compute capability, times ten
    multiprocessors: int
    shared_bytes: int  # the most that one block can have
    l2_bytes: int
    # Whether managed pages move on demand. If not, as under WSL, they cannot be prefetched, and the
    # host may touch none of them while any kernel runs.
    concurrent_managed_access: bool = True
    bandwidth: float = 3.35e12  # bytes a second at the memory's peak. The default is an H100's

    @property
    def architecture(self) -> str:
        """NVRTC's name for it. Hopper's own instructions need the "a"."""
        return "sm_90a" if self.sm == 90 else f"sm_{self.sm}"


@dataclass(frozen=True)
class Multiprocessor:
    """What one SM has to divide among the blocks that it holds, and how fast it runs."""

    threads: int
    blocks: int
    registers: int
    shared_bytes: int
    reserved_bytes: int  # of shared memory, that the system takes for each block
    clock: float  # cycles a second, at most


@functools.cache
def driver() -> Any:
    """The driver's API, initialized."""
    if sys.platform != "linux":
        raise SetupError(
            "kernelsteps runs on Linux: use WSL on Windows, or the dev container on macOS "
            "(see docs/installation.md)"
        )
    from cuda.bindings import driver as api

    try:
        (status,) = api.cuInit(0)
    except (RuntimeError, OSError):
        raise SetupError(
            "no NVIDIA driver was found. If this machine has a GPU, install its driver until "
            "`nvidia-smi` lists it; on Colab, choose a GPU runtime"
        ) from None
    if status != api.CUresult.CUDA_SUCCESS:
        raise SetupError(
            f"the NVIDIA driver offers no usable GPU ({status.name}). Check that `nvidia-smi` "
            "lists one, and that CUDA_VISIBLE_DEVICES does not hide it"
        )
    return api


@functools.cache
def driver_library() -> ctypes.CDLL:
    """The driver through ctypes, which reaches these functions a few microseconds sooner."""
    driver()
    library = ctypes.CDLL("libcuda.so.1")
    library.cuLaunchKernelEx.argtypes = [ctypes.c_void_p] * 4
    library.cuTensorMapReplaceAddress.argtypes = [ctypes.c_void_p] * 2
    library.cuStreamIsCapturing.argtypes = [ctypes.c_void_p] * 2
    return library


def has_gpu() -> bool:
    """Whether the driver offers one."""
    try:
        driver()
    except SetupError:
        return False
    return True


def unwrap(reply: tuple[Any, ...]) -> Any:
    """The value in a driver call's reply, if it has one."""
    status, *values = reply
    if status != 0:
        raise SetupError(f"the NVIDIA driver reported {status.name}")
    return values[0] if values else None


@functools.cache
def driver_cuda_version() -> tuple[int, int]:
    """The newest CUDA that the driver runs, as (major, minor)."""
    version = unwrap(driver().cuDriverGetVersion())
    return version // 1000, version % 1000 // 10


def _attribute(index: int, name: str) -> int:
    api = driver()
    attribute = getattr(api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(unwrap(api.cuDeviceGetAttribute(attribute, unwrap(api.cuDeviceGet(index)))))


@functools.cache
def card(index: int) -> Card:
    """The card with this device number."""
    api, ask = driver(), functools.partial(_attribute, index)
    device = unwrap(api.cuDeviceGet(index))
    return Card(
        name=unwrap(api.cuDeviceGetName(256, device)).split(b"\0")[0].decode().strip(),
        sm=10 * ask("COMPUTE_CAPABILITY_MAJOR") + ask("COMPUTE_CAPABILITY_MINOR"),
        multiprocessors=ask("MULTIPROCESSOR_COUNT"),
        shared_bytes=ask("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        l2_bytes=ask("L2_CACHE_SIZE"),
        concurrent_managed_access=bool(ask("CONCURRENT_MANAGED_ACCESS")),
        bandwidth=2e3 * ask("MEMORY_CLOCK_RATE") * ask("GLOBAL_MEMORY_BUS_WIDTH") / 8,
    )


@functools.cache
def multiprocessor(index: int) -> Multiprocessor:
    """One SM of the card with this device number."""
    ask = functools.partial(_attribute, index)
    return Multiprocessor(
        threads=ask("MAX_THREADS_PER_MULTIPROCESSOR"),
        blocks=ask("MAX_BLOCKS_PER_MULTIPROCESSOR"),
        registers=ask("MAX_REGISTERS_PER_MULTIPROCESSOR"),
        shared_bytes=ask("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
        reserved_bytes=ask("RESERVED_SHARED_MEMORY_PER_BLOCK"),
        clock=1e3 * ask("CLOCK_RATE"),
    )


def cuda_majors(sm: int, driver_major: int) -> tuple[int, ...]:
    """The CUDA releases whose code this card and driver can run, the best first."""
    if sm < OLDEST_SM:
        raise SetupError(f"this card is SM{sm}, and the kernels need SM{OLDEST_SM} or later")
    if driver_major < 12:
        raise SetupError(
            f"the NVIDIA driver runs CUDA {driver_major}, and the kernels need 12 or later: "
            "install driver 525 or newer"
        )
    return (13, 12) if driver_major >= 13 and sm >= 75 else (12,)  # CUDA 13 dropped Volta


def install_line(major: int) -> str:
    """The command that adds CuPy and NVRTC for this CUDA release."""
    return f'run `pip install ".[cu{major}]"` in your clone of kernelsteps'
