"""LLM kernels, step by step: the course's CUDA kernels as a library."""

import importlib
from typing import TYPE_CHECKING, Any

from kernelsteps.ops.activations import gelu, silu
from kernelsteps.ops.attention import flash_attention
from kernelsteps.ops.elementwise import arange, fill, mul
from kernelsteps.ops.gemm import gemm, matmul
from kernelsteps.ops.ladders import rungs
from kernelsteps.ops.linear import linear
from kernelsteps.ops.prepared import PreparedWeights, prepare_weights
from kernelsteps.ops.quantized import QuantizedTensor, dequantize, quantize
from kernelsteps.ops.quantized_gemm import quantized_gemm
from kernelsteps.ops.rope import rope
from kernelsteps.ops.rows import rmsnorm, softmax
from kernelsteps.runtime.backends import backend, use_backend
from kernelsteps.runtime.errors import CompileError, KernelError, SetupError
from kernelsteps.runtime.raw import RawKernel

if TYPE_CHECKING:
    from kernelsteps.course.benchmarking import benchmark
    from kernelsteps.course.profiling import profile

__version__ = "0.1.0"

__all__ = [
    "CompileError",
    "KernelError",
    "PreparedWeights",
    "QuantizedTensor",
    "RawKernel",
    "SetupError",
    "arange",
    "backend",
    "benchmark",
    "dequantize",
    "fill",
    "flash_attention",
    "gelu",
    "gemm",
    "linear",
    "matmul",
    "mul",
    "prepare_weights",
    "profile",
    "quantize",
    "quantized_gemm",
    "rmsnorm",
    "rope",
    "rungs",
    "silu",
    "softmax",
    "use_backend",
]

# These need torch and matplotlib, which take seconds to import.
_LAZY = {"benchmark": "kernelsteps.course.benchmarking", "profile": "kernelsteps.course.profiling"}

if not TYPE_CHECKING:  # or a checker would accept any name

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'kernelsteps' has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext kernelsteps` defines the `%%cuda` cell magic."""
    from kernelsteps.course import magic

    magic.register(shell)
