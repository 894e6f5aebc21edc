"""Decide what each `#include` of a reader's file means when there is no host compiler."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from kernelsteps.runtime import sources
from kernelsteps.runtime.compiler import INCLUDE
from kernelsteps.runtime.loading.tokens import Token

# Libraries that are written for NVRTC too.
_DEVICE_LIBRARY = re.compile(
    r"(cuda|nv|cub|thrust|cute|cutlass|cooperative_groups)/.*"
    r"|(cuda_(fp\d+|bf16|pipeline\w*|awbarrier\w*)|cooperative_groups|mma|cuComplex|math_constants)\.h"
)
# C's, C++'s and the system's headers, and CUDA's for the host. standard.cuh has their device side.
_STANDARD = re.compile(
    r"\w+|sys/.*"
    r"|(std\w+|assert|ctype|errno|float|inttypes|limits|malloc|math|memory|signal|strings?|time"
    r"|dirent|fcntl|getopt|omp|pthread|unistd|[wW]indows|cuda|cudaTypedefs|cuda_runtime(_api)?"
    r"|cuda_profiler_api|device_launch_parameters"
    r"|(device(_atomic|_double)?|driver|vector|builtin)_(types|functions))\.h"
)
_HOST_LIBRARY = re.compile(
    r"(torch|ATen|c10|pybind11)/.*"
    r"|(cu(blas|dnn|fft|rand|solver|sparse)\w*|cuda(E?GL|D3D|VDPAU|Profiler)\w*|cuda_\w+_interop"
    r"|nccl|Python)\.h"
)
# A folder with one of these is the system's or a host library's, and not the reader's.
_INSTALLED = (
    *("stdio.h", "cstdio", "Python.h", "ATen/ATen.h", "torch/torch.h", "pybind11/pybind11.h"),
    *("cuda_runtime.h", "cuda_profiler_api.h", "cublas_v2.h", "cudnn.h", "cufft.h", "curand.h"),
    *("cusolverDn.h", "cusparse.h", "nccl.h", "sys/types.h"),
)

Kind = Literal["own", "library", "standard", "lacking", "unknown"]


class Include(NamedTuple):
    """A header, as a file names it.

    An "own" header is the reader's, and may have host code. A "library" is the course's or
    NVIDIA's, and the compiler reads it as it is. "standard" and "lacking" ones are left out. An
    "unknown" one looks like the reader's but is not there, and may hold macros that matter, so the
    compiler is left to report it.
    """

    name: str
    kind: Kind
    path: Path | None = None


def _first(name: str, folders: Sequence[Path]) -> Path | None:
    paths = (folder / name for folder in folders)
    return next((path.resolve() for path in paths if os.path.isfile(path)), None)  # noqa: PTH113


def _found(name: str, path: Path) -> Include:
    in_course = any(path.parent == folder.resolve() for folder in sources.include_folders())
    return Include(name, "library" if in_course else "own", path)


def resolve(name: str, beside: Path | None, folders: Sequence[Path]) -> Include:
    """`beside` is the including file's folder if the name is in quotes. `folders` are -I's."""
    if beside and (path := _first(name, [beside])):
        return _found(name, path)
    if _DEVICE_LIBRARY.fullmatch(name):
        return Include(name, "library", _first(name, folders))
    own = [folder for folder in folders if not any(_first(one, [folder]) for one in _INSTALLED)]
    if not _first(name, own):  # the reader's may look like a library's, as cublas_utils.h does
        if _STANDARD.fullmatch(name):
            return Include(name, "standard")
        if _HOST_LIBRARY.fullmatch(name):
            return Include(name, "lacking")
    if path := _first(name, folders):
        return _found(name, path)
    if path := _first(name, sources.include_folders()):
        return Include(name, "library", path)
    return Include(name, "unknown" if beside else "lacking")


def named_by(token: Token, folder: Path, folders: Sequence[Path]) -> Include | None:
    """The header that a token of a file in this folder includes, if it names one."""
    match = INCLUDE.match(token.text) if token.command == "include" else None
    if not match:
        return None
    name = os.fsdecode(match["name"].encode())  # the compiler looks for its UTF-8 bytes
    return resolve(name, folder if match["quote"] == '"' else None, folders)
