"""Launch every rung, type and tiling once on ragged shapes, for compute-sanitizer to watch.

Usage: compute-sanitizer --tool memcheck --error-exitcode 1 python tools/sanitize.py
"""

import dataclasses
import itertools

import numpy as np

import kernelsteps as ks
from kernelsteps.ops import gemm_launch
from kernelsteps.ops.gemm_ladder import LADDER, GemmRung
from kernelsteps.runtime import cards, dtypes, gpu
from kernelsteps.runtime.arrays import describe
from kernelsteps.runtime.call import calling
from kernelsteps.runtime.dtypes import DType

# Batches, M, N, K: unaligned; then aligned, and long enough in K to go round a ring of stages.
SHAPES = [(1, 35, 79, 19), (2, 144, 272, 656)]
# More tiles than SMs, so that a persistent block takes a second one.
MANY_TILES = (140, 16, 32, 144)


def multiply(rung: GemmRung, dtype: DType, shape: tuple[int, int, int, int], along_k: bool) -> None:
    """One product with alpha and beta, which must come out exact."""
    batches, m, n, k = shape
    draw = np.random.default_rng(0).integers
    a, b = (draw(-1, 2, (batches, rows, k)).astype(dtype.numpy) for rows in (m, n))
    if not along_k:
        a, b = a.mT.copy().mT, b.mT.copy().mT
    c = np.ones((batches, m, n), np.int32 if dtype == dtypes.INT8 else dtype.numpy)
    arrays = [describe("sanitize", name, x) for name, x in zip("ABC", (a, b, c), strict=True)]
    with calling("sanitize", arrays, arrays[2:]) as call:
        left, right, result = map(call.view, arrays)
        gemm_launch.run(call, rung, gemm_launch.Product(left, right, result, 2, 3))
    expected = 2 * a.astype(np.float32) @ b.astype(np.float32).mT + 3
    if not np.array_equal(c, expected.astype(c.dtype)):
        raise SystemExit(f"{rung.name} is wrong for {dtype} at {shape}")


def main() -> None:
    """With CuPy's pool off, each array is an allocation of its own, so an overrun is seen."""
    gpu.cupy().cuda.set_allocator(None)
    card = cards.card(gpu.current_device())
    ks.mul(ks.arange(1000), ks.fill(np.empty(1000, np.int32), 3))
    for rung in LADDER:
        types = [dtype for dtype in rung.types if not rung.refuses(dtype, card)]
        shapes = [*SHAPES, MANY_TILES] if rung.persistent else SHAPES
        for dtype, shape in itertools.product(types, shapes):
            multiply(rung, dtype, shape, along_k=True)
        for dtype, tiling in itertools.product(types[:1], rung.tilings):
            multiply(dataclasses.replace(rung, tilings=(tiling,)), dtype, SHAPES[1], along_k=False)
        print(f"{rung.name}: {', '.join(map(str, types)) or 'not on this card'}", flush=True)


if __name__ == "__main__":
    main()
