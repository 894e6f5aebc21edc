"""Compile kernels, adapt arrays and launch. The only package that touches CuPy or the driver."""
