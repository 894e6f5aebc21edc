"""Find NVIDIA's run-time compiler and its headers, and call it.

The library is loaded through ctypes because cuda-bindings loads one NVRTC for the whole process, of
its own choosing. Here the card and the driver choose, and each compiler gets its own headers.
"""

import contextlib
import ctypes
import functools
import os
import pickle
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelsteps.runtime.cards import install_line
from kernelsteps.runtime.errors import CompileError, SetupError
from kernelsteps.runtime.nvrtc_paths import Paths, in_quotes

# Where NVIDIA's wheels put the library, and a header that marks each folder of headers.
_LIBRARY_DIRS = {13: "cu13/lib", 12: "cuda_nvrtc/lib"}
_HEADERS = {
    13: {
        "cuda_fp16.h": "cu13/include",
        "crt/mma.h": "cu13/include",
        "cuda/std/cstdint": "cu13/include/cccl",
    },
    12: {
        "cuda_fp16.h": "cuda_runtime/include",
        "crt/mma.h": "cuda_nvcc/include",
        "cuda/std/cstdint": "cuda_cccl/include",
    },
}

# After one compilation with any of these, NVRTC 13.0 leaves an optimization off for the rest of the
# process. Hopper's attention would then spill registers, and the cache would keep it that way.
_LASTING = re.compile(r"\s*(-G|--device-debug|-Ofc|--Ofast-compile)\b")
_APART = """
import pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
compiler, arguments = pickle.load(sys.stdin.buffer)
pickle.dump(compiler._compile_here(*arguments), sys.stdout.buffer)
"""

Headers = Mapping[str, tuple[Path, str]]  # by the name that includes it, a file and its text


@dataclass(frozen=True)
class Output:
    """What one compilation gave. Without a cubin it failed, and the log says why."""

    log: str
    ptx: str = ""
    cubin: bytes = b""
    symbol: str = ""  # of the kernel that was asked for by its C++ name, if one was


@dataclass(frozen=True)
class Nvrtc:
    """One installed compiler."""

    path: Path
    include_dirs: tuple[Path, ...]

    @functools.cached_property
    def _library(self) -> ctypes.CDLL:
        # NVRTC opens its companion by name alone, which works only if that is loaded already.
        for companion in self.path.parent.glob("libnvrtc-builtins.so.*"):
            ctypes.CDLL(str(companion))
        return ctypes.CDLL(str(self.path))

    @functools.cached_property
    def version(self) -> str:
        """Such as "13.0"."""
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
        return f"{major.value}.{minor.value}"

    @functools.cached_property
    def identity(self) -> str:
        """Changes with the compiler or its headers, even by a patch release."""
        wheels = {
            record.name
            for path in (self.path, *self.include_dirs)
            for parent in path.parents
            if parent.name == "nvidia"
            for record in parent.parent.glob("nvidia_cuda_*.dist-info")
        }
        return " ".join([self.version, str(self.path.stat().st_size), *sorted(wheels)])

    def compile(
        self,
        code: str,
        filename: str,
        options: Sequence[str],
        headers: Headers | None = None,
        expression: str = "",
    ) -> Output:
        """Compile to machine code. Other Python threads run meanwhile.

        `headers` are the files that NVRTC is not to read itself. `expression` is the C++ name of a
        kernel whose symbol is wanted, such as "gemm<128, 8>". A template is instantiated for it.
        """
        arguments = code, filename, list(options), dict(headers or {}), expression
        if not any(map(_LASTING.match, options)):
            return self._compile_here(*arguments)
        job = Nvrtc(self.path, self.include_dirs), arguments
        given = pickle.dumps(sys.path) + pickle.dumps(job)
        done = subprocess.run(
            [sys.executable, "-I", "-c", _APART], input=given, capture_output=True
        )
        if done.returncode:
            reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise CompileError(f"{filename}: the compiler's own process failed: {reason}")
        output: Output = pickle.loads(done.stdout)
        return output

    def _compile_here(
        self, code: str, filename: str, options: Sequence[str], headers: Headers, expression: str
    ) -> Output:
        library, program = self._library, ctypes.c_void_p()
        flags = [*options, *(f"-I{folder}" for folder in self.include_dirs)]
        if tuple(map(int, self.version.split("."))) >= (12, 9):
            flags.append("--no-cache")  # a hit in NVRTC's own cache leaves out the resource report

        def fetch(what: str) -> bytes:
            size = ctypes.c_size_t()
            getattr(library, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
            buffer = ctypes.create_string_buffer(size.value)
            getattr(library, f"nvrtcGet{what}")(program, buffer)
            return buffer.raw

        with contextlib.closing(Paths()) as paths:
            own, names = paths.encoded(filename), [os.fsencode(name) for name in headers]
            texts = [
                b'#line 1 "%s"\n%s' % (in_quotes(paths.encoded(str(path))), text.encode())
                for path, text in headers.values()
            ]
            library.nvrtcCreateProgram(
                ctypes.byref(program), code.encode(), own, len(names), _array(texts), _array(names)
            )
            try:
                if expression:
                    library.nvrtcAddNameExpression(program, expression.encode())
                encoded = _array(list(paths.options(flags)))
                status = library.nvrtcCompileProgram(program, len(flags), encoded)
                log = paths.restored(fetch("ProgramLog").replace(own, os.fsencode(filename)))
                if status != 0:
                    return Output(_text(log))
                ptx = paths.restored(fetch("PTX"), quoted=True)
                symbol = ctypes.c_char_p()
                if expression:
                    library.nvrtcGetLoweredName(program, expression.encode(), ctypes.byref(symbol))
                return Output(_text(log), _text(ptx), fetch("CUBIN"), _text(symbol.value or b""))
            finally:
                library.nvrtcDestroyProgram(ctypes.byref(program))


def _array(strings: Sequence[bytes]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * len(strings))(*strings)


def _text(output: bytes) -> str:
    return output.replace(b"\0", b"").decode(errors="backslashreplace")


def _locate(major: int) -> Nvrtc:
    def folder_with(folder: str, file: str) -> Path:
        for entry in filter(None, sys.path):
            if Path(entry, "nvidia", folder, file).exists():
                return Path(entry, "nvidia", folder)
        raise SetupError(
            f"kernels cannot be compiled, because CUDA {major}'s {file} is not installed: "
            f"{install_line(major)}"
        )

    library = f"libnvrtc.so.{major}"
    path = folder_with(_LIBRARY_DIRS[major], library) / library
    folders = (folder_with(folder, header) for header, folder in _HEADERS[major].items())
    return Nvrtc(path, tuple(dict.fromkeys(folders)))


@functools.cache
def find(majors: tuple[int, ...]) -> Nvrtc:
    """The first of these CUDA releases whose compiler and headers are all installed."""
    errors = []
    for major in majors:
        try:
            return _locate(major)
        except SetupError as error:
            errors.append(error)
    raise errors[0]
