"""The quantized formats, and the QuantizedTensor that holds an array in one of them."""
