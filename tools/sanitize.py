"""Launch every rung, type and tiling once on ragged shapes, for compute-sanitizer to watch.

Usage: compute-sanitizer --tool memcheck --error-exitcode 1 python tools/sanitize.py [gemm] [w4a16]
"""

import dataclasses
import itertools
import sys

import numpy as np

import kernelsteps as ks
from kernelsteps.ops import gemm_launch, w4a16_ladder, w4a16_launch, w4a16_tilings
from kernelsteps.ops.formats import FORMATS, Q4_0
from kernelsteps.ops.gemm_ladder import LADDER, GemmRung
from kernelsteps.ops.w4a16_ladder import LinearRung
from kernelsteps.ops.w4a16_launch import Layer
from kernelsteps.runtime import backends, dtypes, gpu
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


def layer(rung: LinearRung, shape: tuple[int, int, int]) -> None:
    """Quantize, repack, unpack, dequantize and multiply. The result must come out exact."""
    (m, n, k), draw = shape, np.random.default_rng(0).integers
    x, w, bias = (draw(-1, 2, size).astype(np.float16) for size in ((m, k), (n, k), n))
    w[:, ::32] = -8
    q = ks.quantize(w, "q4_0").prepare()
    y = np.empty((m, n), x.dtype)
    arrays = [describe("sanitize", "an array", one) for one in (x, bias, y)]
    stored = describe("sanitize", "w", q._storage if rung.packed else q.data)
    with calling("sanitize", [*arrays, stored], arrays[2:]) as call:
        w4a16_launch.run(call, rung, Layer(*map(call.view, arrays)), Q4_0, call.view(stored))
    if not np.array_equal(y, x.astype(np.float32) @ ks.dequantize(q).T + bias):
        raise SystemExit(f"{rung.name} is wrong at {shape}")


def layers() -> None:
    """Every W4A16 rung, in every tiling, and the other formats' conversions."""
    for form in FORMATS:
        ks.dequantize(ks.quantize(np.ones((7, 608), np.float32), form))
    tilings: dict[str, tuple[w4a16_tilings.Tiling, ...]]
    tilings = {"w4a16_mma": w4a16_tilings.MMA, "w4a16_wgmma": w4a16_tilings.WGMMA}
    for rung in w4a16_ladder.LADDER:
        if not rung.refuses(dtypes.FLOAT16, backends.card()):
            layer(rung, (3, 77, 416))
            for tiling in tilings.get(rung.name, ()):
                forced = dataclasses.replace(rung, tiling=lambda *_, one=tiling: one)
                layer(forced, (tiling.tokens - 3, tiling.rows + 5, 2208))
            print(rung.name, flush=True)


def products() -> None:
    """The first kernels, and every GEMM rung."""
    card = backends.card()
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
    # With CuPy's pool off, each array is an allocation of its own, so an overrun is seen.
    if ks.backend() == "gpu":
        gpu.cupy().cuda.set_allocator(None)
    parts = {"gemm": products, "w4a16": layers}
    for name in sys.argv[1:] or parts:
        parts[name]()
