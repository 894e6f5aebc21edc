"""LLM kernels, step by step: the course's CUDA kernels as a library."""

import importlib
from typing import TYPE_CHECKING, Any

from kernelsteps import stored_names
from kernelsteps.ops.attention.api import flash_attention
from kernelsteps.ops.enums import Architecture, DataType, Layout
from kernelsteps.ops.extras.conv import conv2d
from kernelsteps.ops.extras.gemm_operation import GemmOperation
from kernelsteps.ops.extras.spmm import spmm_coo
from kernelsteps.ops.extras.to_layout import to_layout
from kernelsteps.ops.gemm.api import gemm, matmul
from kernelsteps.ops.gemm.blocked import BlockedMatrix
from kernelsteps.ops.gemm.config import GemmConfig
from kernelsteps.ops.gemm.grouped import grouped_gemm
from kernelsteps.ops.gemm.variants import (
    gemm_with_activation,
    gemm_with_bias,
    gemv,
    optimized_gemm,
    splitk_gemm,
)
from kernelsteps.ops.ladders import rungs
from kernelsteps.ops.linear.api import linear
from kernelsteps.ops.linear.int8_matmul import int8_matmul
from kernelsteps.ops.linear.prepared import PreparedWeights, prepare_weights
from kernelsteps.ops.linear.quantized_gemm import quantized_gemm
from kernelsteps.ops.small.activations import gelu, silu
from kernelsteps.ops.small.elementwise import arange, fill, mul
from kernelsteps.ops.small.rope import rope
from kernelsteps.ops.small.rope_table import rope_table
from kernelsteps.ops.small.rows import add_rmsnorm, rmsnorm, softmax
from kernelsteps.quant.tensor import QuantizedTensor, dequantize, quantize
from kernelsteps.runtime.backends import backend, use_backend
from kernelsteps.runtime.devices import (
    device_synchronize,
    get_device,
    get_device_count,
    get_device_memory_info,
    set_device,
)
from kernelsteps.runtime.errors import CompileError, KernelError, ModelError, SetupError
from kernelsteps.runtime.memory import MemoryPool, managed_empty, prefetch
from kernelsteps.runtime.raw import RawKernel
from kernelsteps.runtime.streams import Stream, get_default_stream
from kernelsteps.runtime.tensor_maps import tensor_map

if TYPE_CHECKING:
    from kernelsteps import nn, optim
    from kernelsteps.bench.benchmark import benchmark
    from kernelsteps.definitions.definition import Definition
    from kernelsteps.definitions.faults import DefinitionError
    from kernelsteps.definitions.verifying import verify
    from kernelsteps.model.llama import Llama
    from kernelsteps.profiling.api import profile
    from kernelsteps.profiling.comparison import compare
    from kernelsteps.profiling.estimating import estimate
    from kernelsteps.tune.gemm import auto_tune_gemm

__version__ = "0.1.0"

stored_names.register(globals())

__all__ = [
    "Architecture",
    "BlockedMatrix",
    "CompileError",
    "DataType",
    "Definition",
    "DefinitionError",
    "GemmConfig",
    "GemmOperation",
    "KernelError",
    "Layout",
    "Llama",
    "MemoryPool",
    "ModelError",
    "PreparedWeights",
    "QuantizedTensor",
    "RawKernel",
    "SetupError",
    "Stream",
    "add_rmsnorm",
    "arange",
    "auto_tune_gemm",
    "backend",
    "benchmark",
    "compare",
    "conv2d",
    "dequantize",
    "device_synchronize",
    "estimate",
    "fill",
    "flash_attention",
    "gelu",
    "gemm",
    "gemm_with_activation",
    "gemm_with_bias",
    "gemv",
    "get_default_stream",
    "get_device",
    "get_device_count",
    "get_device_memory_info",
    "grouped_gemm",
    "int8_matmul",
    "linear",
    "managed_empty",
    "matmul",
    "mul",
    "nn",
    "optim",
    "optimized_gemm",
    "prefetch",
    "prepare_weights",
    "profile",
    "quantize",
    "quantized_gemm",
    "rmsnorm",
    "rope",
    "rope_table",
    "rungs",
    "set_device",
    "silu",
    "softmax",
    "splitk_gemm",
    "spmm_coo",
    "tensor_map",
    "to_layout",
    "use_backend",
    "verify",
]

# These need pydantic, torch or matplotlib, which are slow to import.
_LAZY = {
    "Definition": "kernelsteps.definitions.definition",
    "DefinitionError": "kernelsteps.definitions.faults",
    "Llama": "kernelsteps.model.llama",
    "verify": "kernelsteps.definitions.verifying",
    "auto_tune_gemm": "kernelsteps.tune.gemm",
    "benchmark": "kernelsteps.bench.benchmark",
    "compare": "kernelsteps.profiling.comparison",
    "estimate": "kernelsteps.profiling.estimating",
    "profile": "kernelsteps.profiling.api",
}

if not TYPE_CHECKING:  # or a checker would accept any name

    def __getattr__(name: str) -> Any:
        if name in ("nn", "optim"):
            return importlib.import_module(f"kernelsteps.{name}")
        if name not in _LAZY:
            raise AttributeError(f"module 'kernelsteps' has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext kernelsteps` defines the `%%cuda` cell magic."""
    from kernelsteps.course import magic

    magic.register(shell)
