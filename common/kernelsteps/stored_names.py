"""Where the pickles of version 0.1.0 look for the functions and classes that have moved since.

A pickle names a module for each, and so does a saved torch module that holds `ks.silu`.
"""

import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from kernelsteps.ops.gemm import request
from kernelsteps.quant import code_books, tensor
from kernelsteps.runtime.loading import signature

# For each module of 0.1.0 in kernelsteps.ops, the public names that it defined.
_PUBLIC = {
    "activations": ["gelu", "silu"],
    "attention": ["flash_attention"],
    "blocked": ["BlockedMatrix", "to_layout"],
    "conv": ["conv2d"],
    "elementwise": ["arange", "fill", "mul"],
    "gemm": ["gemm", "matmul"],
    "gemm_config": ["GemmConfig"],
    "gemm_operation": ["GemmOperation"],
    "gemm_variants": [
        "gemm_with_activation",
        "gemm_with_bias",
        "gemv",
        "optimized_gemm",
        "splitk_gemm",
    ],
    "grouped": ["grouped_gemm"],
    "int8_matmul": ["int8_matmul"],
    "linear": ["linear"],
    "prepared": ["prepare_weights"],
    "quantized": ["dequantize", "quantize"],
    "quantized_gemm": ["quantized_gemm"],
    "rope": ["rope"],
    "rope_table": ["rope_table"],
    "rows": ["add_rmsnorm", "rmsnorm", "softmax"],
    "spmm": ["spmm_coo"],
}
_OTHERS = {
    ("ops.quantized", "_restore"): tensor._restore,
    ("ops.gemm_request", "Request"): request.GemmRequest,  # inside a GemmOperation
    ("ops.code_books", "UNSIGNED_DYNAMIC8"): code_books.UNSIGNED_DYNAMIC8,  # in a copy's notebook
    ("runtime.signature", "Declared"): signature.Declared,  # inside a RawKernel
}


def register(public: Mapping[str, Any]) -> None:
    """Let `import` find each of them in its old module. `public` is the package's namespace."""
    moved = {
        (f"ops.{module}", name): public[name] for module, names in _PUBLIC.items() for name in names
    }
    for (module, name), value in (moved | _OTHERS).items():
        path = f"kernelsteps.{module}"
        setattr(sys.modules.setdefault(path, ModuleType(path)), name, value)
