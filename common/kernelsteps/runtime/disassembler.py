"""Turn a compiled kernel's machine code into text, with one of NVIDIA's tools."""

import hashlib
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from kernelsteps.runtime import cache
from kernelsteps.runtime.errors import SetupError
from kernelsteps.runtime.kernel import Kernel
from kernelsteps.runtime.nvrtc import Output

CURE = "run `pip install nvidia-cuda-nvdisasm`, or put the CUDA toolkit's bin folder on the PATH"


def find() -> Path | None:
    """nvdisasm: on the PATH, from its wheel, or beside cuobjdump, which only calls it."""
    wheels = [Path(entry, "nvidia/cu13/bin") for entry in filter(None, sys.path)]
    beside = [Path(other).resolve().parent] if (other := shutil.which("cuobjdump")) else []
    for folder in (None, *wheels, *beside):
        if found := shutil.which("nvdisasm", path=folder):
            return Path(found)
    return None


def disassemble(kernel: Kernel) -> str:
    """The SASS of its whole file, with comments that name the source lines."""
    return _run(kernel, "--print-line-info-inline")


def with_encodings(kernel: Kernel) -> str:
    """The same with each instruction's bits and the lines of the PTX, through the cache."""
    key = hashlib.sha256(b"listing" + kernel.cubin).hexdigest()
    if stored := cache.read(key):
        return stored.log
    listing = _run(kernel, "--print-line-info-ptx", "--print-instruction-encoding")
    cache.write(key, Output(listing))
    return listing


def _run(kernel: Kernel, *options: str) -> str:
    if not (tool := find()):
        raise SetupError(f"SASS needs NVIDIA's disassembler, which is not installed: {CURE}")
    with tempfile.TemporaryDirectory(prefix="kernelsteps-") as folder:
        file = Path(folder, "kernel.cubin")
        file.write_bytes(kernel.cubin)
        command = str(tool), "--print-code", *options, str(file)
        try:
            done = subprocess.run(
                command, capture_output=True, text=True, errors="replace", timeout=60
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise SetupError(f"{tool} does not work ({error}): {CURE}") from None
    if done.returncode:
        raise SetupError(
            f"{tool} cannot read this kernel ({done.stderr.strip()}). It may be older than the "
            f"compiler: take it off the PATH, and {CURE}"
        )
    return done.stdout
