"""Execute PTX on NumPy arrays. This package knows no operator, no compiler and no GPU.

`ptx` parses, `program` decodes each instruction into a function (those are in `ops`), and `launch`
runs the grid in batches of blocks. docs/simulator.md describes the model.
"""
