"""LLM kernels, step by step: the course's CUDA kernels as a library."""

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
    "dequantize",
    "fill",
    "flash_attention",
    "gelu",
    "gemm",
    "linear",
    "matmul",
    "mul",
    "prepare_weights",
    "quantize",
    "quantized_gemm",
    "rmsnorm",
    "rope",
    "rungs",
    "silu",
    "softmax",
    "use_backend",
]
