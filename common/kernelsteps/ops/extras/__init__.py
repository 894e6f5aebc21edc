"""Operators that are built on the products: convolution, sparse products and planned ones."""
