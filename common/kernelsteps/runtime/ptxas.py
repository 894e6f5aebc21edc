"""Assemble PTX with NVIDIA's ptxas, which NVRTC has no call for."""

import hashlib
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from kernelsteps.runtime import cache
from kernelsteps.runtime.cards import install_line
from kernelsteps.runtime.errors import CompileError, SetupError
from kernelsteps.runtime.nvrtc import Output

_FLAGS = "--verbose", "--generate-line-info"  # an estimate needs each instruction's line
_VERSION = re.compile(r"(\.version\s+)\d+\.\d+")
_TOO_NEW = re.compile(r"Unsupported \.version \S+ current version is '(\d+\.\d+)'")


def find() -> Path:
    """CUDA 12's, whose machine code every supported driver loads, or else the toolkit's."""
    wheels = [Path(entry, "nvidia/cuda_nvcc/bin") for entry in filter(None, sys.path)]
    for folder in (*wheels, None):
        if found := shutil.which("ptxas", path=folder):
            return Path(found)
    raise SetupError(f"PTX cannot be assembled, because ptxas is not installed: {install_line(12)}")


def _run(tool: Path, ptx: str, architecture: str, options: tuple[str, ...]) -> Output:
    with tempfile.TemporaryDirectory(prefix="kernelsteps-") as folder:
        source, cubin = Path(folder, "in.ptx"), Path(folder, "out.cubin")
        source.write_bytes(ptx.encode("ascii", "replace"))  # it refuses any other, even in comments
        flags = *_FLAGS, f"--gpu-name={architecture}", *options, "-o", cubin.name, source.name
        try:
            done = subprocess.run(
                (tool, *flags), cwd=folder, capture_output=True, text=True, errors="replace"
            )
        except OSError as error:
            raise SetupError(f"{tool} does not work ({error}): {install_line(12)}") from None
        made = not done.returncode and cubin.is_file()
        return Output(done.stdout + done.stderr, ptx, cubin.read_bytes() if made else b"")


def assemble(ptx: str, filename: str, architecture: str, options: tuple[str, ...]) -> Output:
    """For one architecture, through the cache. `options` are ptxas's own."""
    tool = find()
    ingredients = ptx, architecture, _FLAGS, options, str(tool), tool.stat().st_size
    key = hashlib.sha256(ascii(ingredients).encode()).hexdigest()
    if stored := cache.read(key):
        return stored
    output = _run(tool, ptx, architecture, options)
    # A compiler writes the newest version that it knows, whether or not the code needs it.
    if newest := _TOO_NEW.search(output.log):
        output = _run(tool, _VERSION.sub(rf"\g<1>{newest[1]}", ptx), architecture, options)
    if not output.cubin:
        log = re.sub(r"ptxas in\.ptx, line (\d+);", lambda at: f"{filename}:{at[1]}:", output.log)
        raise CompileError(f"{filename} does not assemble for {architecture}:\n\n{log.strip()}")
    cache.write(key, output)
    return output
