"""Run a list of products as one launch, from a table that describes them."""

import struct
from collections.abc import Sequence
from dataclasses import replace

from kernelsteps.ops.gemm import ladder as gemm_ladder
from kernelsteps.ops.gemm import launch as gemm_launch
from kernelsteps.ops.gemm import other_kernels
from kernelsteps.ops.gemm import tilings as gemm_tilings
from kernelsteps.ops.gemm.other_kernels import EVERY_TYPE, TUNABLE
from kernelsteps.ops.gemm.product import Product
from kernelsteps.ops.gemm.tilings import TilingProblem
from kernelsteps.primitives.copy import copy_matrices, type_options
from kernelsteps.primitives.rung import Rung
from kernelsteps.runtime.call import Call
from kernelsteps.runtime.views import View

_CLUSTER = gemm_ladder.named("", "gemm_cluster")  # which takes the same types and layouts
GROUPED = Rung(
    file="step3_tensor_core/extras/1_grouped_gemm.cu",
    idea="one grid for the tiles of many products",
    types=EVERY_TYPE,
)
WGMMA = Rung(
    file="step7_pipeline/extras/2_grouped_wgmma.cu",
    idea="persistent blocks, and a table of tensor maps",
    types=_CLUSTER.types,
    hopper_only=True,
)
LADDER = (GROUPED, WGMMA)
_SIZES = ("kTileM", "kTileN", "kThreads", "sizeof(Shared)")
_BOXES = ("decltype(Tiles::a)::kBoxRows", "decltype(Tiles::b)::kBoxRows", "Outbox::kRows")


def run(call: Call, products: Sequence[Product], forced: Rung | None) -> None:
    """They have two axes each, one type, and no epilogue."""
    dtype = products[0].a.dtype
    if forced:
        forced.require("grouped_gemm", dtype, call.card)
    if not (products := [product for product in products if product.c.size]):
        return
    along_k = None if WGMMA.refuses(dtype, call.card) else _common_layout(products)
    if forced is GROUPED or not (forced or along_k):
        _run_any(call, products)
    elif along_k:
        _run_wgmma(call, products, along_k)
    else:
        _run_padded(call, products)


def _common_layout(products: Sequence[Product]) -> tuple[bool, ...] | None:
    """Whether K is contiguous in all the As, and in all the Bs, if TMA can reach every array."""
    if not all(p.a.shape[1] and gemm_launch.usable(_CLUSTER, p.c) for p in products):
        return None
    chosen = []
    sides = [p.a for p in products], [p.b for p in products]
    for views, layouts in zip(sides, _CLUSTER.layouts(products[0].a.dtype), strict=True):
        for along_k in layouts:
            if all(gemm_launch.usable(_CLUSTER, v if along_k else v.transposed()) for v in views):
                chosen.append(along_k)
                break
    return tuple(chosen) if len(chosen) == 2 else None


def _run_padded(call: Call, products: Sequence[Product]) -> None:
    """For a caller who wants wgmma on arrays that it cannot reach."""

    def padded(view: View, read: bool) -> View:
        unit = 16 // view.dtype.size
        copy = call.scratch((view.shape[0], max(-(-view.shape[1] // unit), 1) * unit), view.dtype)
        if read:
            copy_matrices(call, view, copy)
        return copy

    copies = [Product(padded(p.a, True), padded(p.b, True), padded(p.c, False)) for p in products]
    _run_wgmma(call, copies, (True, True))
    for copy, product in zip(copies, products, strict=True):
        copy_matrices(call, copy.c, product.c)


def _run_wgmma(call: Call, products: Sequence[Product], along_k: Sequence[bool]) -> None:
    layouts = f"-DA_ALONG_K={int(along_k[0])}", f"-DB_ALONG_K={int(along_k[1])}"
    options = (*type_options(products[0].a.dtype, products[0].c.dtype), *layouts)
    kernel = call.kernel(WGMMA.file, WGMMA.name, options, (*_SIZES, *_BOXES))
    tile_m, tile_n, threads, shared_bytes, *boxes = kernel.constants.values()

    table, tiles = bytearray(), 0
    for p in products:
        for view, as_is, rows in zip((p.a, p.b, p.c), (*along_k, True), boxes, strict=True):
            stack = view._replace(shape=(1, *view.shape), strides=(0, *view.strides))
            table += call.tensor_map(gemm_launch.stored(_CLUSTER, stack, as_is), rows)
        down, across = -(-p.c.shape[0] // tile_m), -(-p.c.shape[1] // tile_n)
        table += struct.pack("<4i112x", tiles, tiles + down * across, down, p.a.shape[1])
        tiles += down * across
    arguments = call.table(bytes(table), "the table of products"), tiles
    grid = (min(tiles, call.card.multiprocessors),)
    call.launch(kernel, grid, (threads,), arguments, shared_bytes)


def _run_any(call: Call, products: Sequence[Product]) -> None:
    dtype, count = products[0].a.dtype, len(products)
    m, n = (-(-sum(p.c.shape[axis] for p in products) // count) for axis in range(2))
    typical = TilingProblem(count, m, n, 0, True)
    tiling = gemm_tilings.best(other_kernels.block_tilings(dtype, call.card), typical, call.card)
    rung = replace(TUNABLE, macros=other_kernels.block_macros(dtype, call.card))
    options = rung.options(dtype, products[0].c.dtype, tiling=tiling)
    kernel = call.kernel(GROUPED.file, GROUPED.name, options, _SIZES)
    tile_m, tile_n, threads, shared_bytes = kernel.constants.values()

    table, tiles = bytearray(), 0
    for p in products:
        for view in (p.a, p.b):
            table += struct.pack("<Qqqii", view.pointer, *view.strides, *view.shape)
        in_chunks = (gemm_launch.usable(TUNABLE, view) for view in (p.a, p.b))
        table += struct.pack("<Qqqi??2x", p.c.pointer, *p.c.strides, tiles, *in_chunks)
        tiles += -(-p.c.shape[0] // tile_m) * -(-p.c.shape[1] // tile_n)
    arguments = call.table(bytes(table), "the table of products"), count
    call.launch(kernel, (tiles,), (threads,), arguments, shared_bytes)
