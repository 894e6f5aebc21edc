"""`kernelsteps doctor`: what was found, what is missing, and the line that fixes it."""

import platform
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from kernelsteps.ops.gemm.api import matmul
from kernelsteps.ops.ladders import RACED
from kernelsteps.runtime import backends, cache, cards, gpu, simulator, sources, user_folders
from kernelsteps.runtime.errors import CompileError, KernelError, SetupError


@dataclass(frozen=True)
class Finding:
    """One thing that the course needs."""

    subject: str
    state: Literal["ok", "none", "MISSING"]  # "none" is for what the course can do without
    text: str


def _examine(subject: str, probe: Callable[[], str]) -> Finding:
    try:
        return Finding(subject, "ok", probe())
    except (SetupError, CompileError, KernelError) as error:
        return Finding(subject, "MISSING", str(error))


def _cache() -> Finding:
    if folder := cache.folder():
        return Finding("Cache", "ok", str(folder))
    cure = "so each process compiles its kernels again. Set KERNELSTEPS_CACHE_DIR to keep them"
    return Finding("Cache", "none", f"{user_folders.NO_HOME}, {cure}")


def _card() -> str:
    major, minor = cards.driver_cuda_version()
    card = cards.card(0)
    cards.cuda_majors(card.sm, major)
    runs = [rung for rung in RACED if any(not rung.refuses(t, card) for t in rung.types)]
    return (
        f"{card.name} (SM{card.sm}), with a driver for CUDA {major}.{minor}; it runs "
        f"{len(runs)} of the {len(RACED)} rungs"
    )


def _cupy() -> str:
    """CuPy 14 takes the newest NVRTC that is installed, whichever CUDA it was built for."""
    cupy = gpu.cupy()
    built_for = cupy.cuda.runtime.runtimeGetVersion() // 1000
    try:
        compiles_with = cupy.cuda.nvrtc.getVersion()[0]
    except RuntimeError:  # it finds none, and needs none to launch our kernels
        return str(cupy.__version__)
    if compiles_with == built_for:
        return str(cupy.__version__)
    cure = (
        "run `pip uninstall nvidia-cuda-nvrtc nvidia-cuda-runtime`, unless your torch is built "
        "for CUDA 13, in which case replace cupy-cuda12x with cupy-cuda13x"
        if built_for == 12
        else cards.install_line(built_for)
    )
    raise SetupError(
        f"CuPy {cupy.__version__} is built for CUDA {built_for}, but would compile its own "
        f"kernels with NVRTC {compiles_with}: {cure}"
    )


def _torch() -> str:
    try:
        import torch

        from kernelsteps.measure.machine import measuring_card
    except (ImportError, OSError) as error:
        raise SetupError(f"torch cannot be imported ({error}): run `pip install torch`") from None
    if backends.backend() == "sim":
        return str(torch.__version__)
    measuring_card()
    return f"{torch.__version__}, which sees the GPU"


def _product() -> str:
    ones = np.ones((8, 8), np.float32)
    if not (matmul(ones, ones) == 8).all():
        raise KernelError("a product of ones came out wrong: undo your edits to the kernels")
    return "compiled, ran and gave the right answer"


def _backend() -> str:
    return {"gpu": "the GPU", "sim": "the simulator"}[backends.backend()]


def findings() -> Iterator[Finding]:
    """Each need in turn. One that depends on a missing one is left out."""
    yield Finding("Python", "ok", f"{platform.python_version()} on {platform.system()}")
    yield _examine("Course", lambda: str(sources.use_nearest(Path.cwd())))
    yield _cache()
    card = _examine("GPU", _card)
    yield card if cards.has_gpu() else Finding("GPU", "none", card.text)
    usable = card.state == "ok"
    nvrtc = _examine("NVRTC", lambda: (gpu.compiler(0) if usable else simulator.compiler()).version)
    yield nvrtc
    if usable:
        yield _examine("CuPy", _cupy)
    yield (backend := _examine("Backend", _backend))
    if backend.state == nvrtc.state == "ok":
        yield _examine("torch", _torch)
        yield _examine("A kernel", _product)
