"""The operators that multiply no matrices: softmax, norms, activations and RoPE."""
