"""torch modules whose weights are quantized."""

from kernelsteps.nn.conversion import quantize_model
from kernelsteps.nn.linear import QuantizedLinear

__all__ = ["QuantizedLinear", "quantize_model"]
