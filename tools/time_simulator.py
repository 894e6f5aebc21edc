"""Time the simulator itself on every rung, with its checks on. docs/simulator.md has the figures.

Usage: python tools/time_simulator.py
"""

import resource
import timeit
from functools import partial

import numpy as np

import kernelsteps as ks
from kernelsteps.ops.gemm.ladder import LADDER

SIZES = (256, 512)


def main() -> None:
    """The best of three runs, the first of which also compiles."""
    print(f"{'seconds':24}", *(f"{size:6}³" for size in SIZES))
    for rung in LADDER:
        dtype, seconds = next(iter(rung.types)).numpy, []
        for size in SIZES:
            a, b = (9 * np.random.default_rng(0).standard_normal((2, size, size))).astype(dtype)
            product = partial(ks.matmul, a, b if dtype == np.float32 else b.T, kernel=rung.name)
            seconds.append(min(timeit.repeat(product, number=1, repeat=3)))
        print(f"{rung.name:24}", *(f"{one:7.2f}" for one in seconds), flush=True)
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024} MB")


if __name__ == "__main__":
    with ks.use_backend("sim"):
        main()
