"""torch modules whose weights are quantized."""

from kernelsteps.nn.conversion import dequantize_model, quantize_model
from kernelsteps.nn.linear import QuantizedLinear

__all__ = ["QuantizedLinear", "dequantize_model", "quantize_model"]
