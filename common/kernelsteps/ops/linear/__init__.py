"""Products with quantized weights. `api` has ks.linear, and chooses the kernel."""
