"""Run a list of products as one launch, from a table that describes them."""

import math
from collections.abc import Sequence

from kernelsteps.ops.gemm import ladder as gemm_ladder
from kernelsteps.ops.gemm import launch as gemm_launch
from kernelsteps.ops.gemm import other_kernels
from kernelsteps.ops.gemm.ladder import BOX_A, BOX_B, BOX_C
from kernelsteps.ops.gemm.other_kernels import EVERY_TYPE, TUNABLE
from kernelsteps.ops.gemm.product import Product
from kernelsteps.ops.gemm.tilings import TilingProblem
from kernelsteps.primitives.copy import copy_matrices
from kernelsteps.primitives.rung import Rung
from kernelsteps.runtime.call import BoundKernel, Call
from kernelsteps.runtime.structs import Struct
from kernelsteps.runtime.views import View

_CLUSTER = gemm_ladder.named("", "gemm_cluster")  # which takes the same types and layouts
_OPERAND = Struct("Operand", {"data": "pointer", "row_stride k_stride": "int64", "rows K": "int32"})
_ENTRY = Struct(
    "Problem",
    {
        "a b": _OPERAND,
        "c": "pointer",
        "row_stride col_stride": "int64",
        "first_tile": "int32",
        "a_in_chunks b_in_chunks": "bool",
    },
)
_WGMMA_ENTRY = Struct(
    "Problem", {"a b c": "TensorMap", "first_tile end_tile down K": "int32"}, alignment=128
)
_BOXES = BOX_A, BOX_B, BOX_C
GROUPED = Rung(
    "step3_tensor_core/extras/1_grouped_gemm.cu",
    "one grid for the tiles of many products",
    types=EVERY_TYPE,
    shared_bytes="sizeof(Shared)",
    constants=("kTileM", "kTileN"),
    structs=(_ENTRY,),
)
WGMMA = Rung(
    "step7_pipeline/extras/2_grouped_wgmma.cu",
    "persistent blocks, and a table of tensor maps",
    types=_CLUSTER.types,
    hopper_only=True,
    shared_bytes="sizeof(Shared)",
    constants=("kTileM", "kTileN", *_BOXES),
    structs=(_WGMMA_ENTRY,),
)
LADDER = (GROUPED, WGMMA)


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


def _common_layout(products: Sequence[Product]) -> tuple[bool, bool] | None:
    """Whether K is contiguous in all the As, and in all the Bs, if TMA can reach every array."""
    if not all(p.a.shape[1] and gemm_launch.usable(_CLUSTER, p.c) for p in products):
        return None
    a_layouts, b_layouts = _CLUSTER.layouts(products[0].a.dtype)
    a = gemm_launch.layout_of(_CLUSTER, [p.a for p in products], a_layouts)
    b = gemm_launch.layout_of(_CLUSTER, [p.b for p in products], b_layouts)
    return None if a is None or b is None else (a, b)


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


def _run_wgmma(call: Call, products: Sequence[Product], along_k: tuple[bool, bool]) -> None:
    dtype, output = products[0].a.dtype, products[0].c.dtype
    kernel = call.kernel(WGMMA, *_CLUSTER.options(dtype, output, along_k))
    table, tiles = bytearray(), 0
    for p in products:
        maps = []
        for view, as_is, rows in zip((p.a, p.b, p.c), (*along_k, True), _BOXES, strict=True):
            stack = view._replace(shape=(1, *view.shape), strides=(0, *view.strides))
            maps.append(call.tensor_map(gemm_launch.stored(_CLUSTER, stack, as_is), kernel[rows]))
        down, across = _tiles(kernel, p.c)
        table += _WGMMA_ENTRY.pack(*maps, tiles, tiles + down * across, down, p.a.shape[1])
        tiles += down * across
    blocks = min(tiles, call.card.multiprocessors)
    kernel.launch(blocks, call.table(bytes(table), "the table of products"), tiles)


def _run_any(call: Call, products: Sequence[Product]) -> None:
    dtype, count = products[0].a.dtype, len(products)
    m, n = (-(-sum(p.c.shape[axis] for p in products) // count) for axis in range(2))
    rung = other_kernels.tunable(dtype, call.card)
    tiling = rung.tiling(TilingProblem(count, m, n, 0, True), call.card)
    kernel = call.kernel(GROUPED, *rung.options(dtype, products[0].c.dtype, tiling=tiling))
    table, tiles = bytearray(), 0
    for p in products:
        a, b = (_OPERAND.pack(view.pointer, *view.strides, *view.shape) for view in (p.a, p.b))
        in_chunks = (gemm_launch.usable(TUNABLE, view) for view in (p.a, p.b))
        table += _ENTRY.pack(a, b, p.c.pointer, *p.c.strides, tiles, *in_chunks)
        tiles += math.prod(_tiles(kernel, p.c))
    kernel.launch(tiles, call.table(bytes(table), "the table of products"), count)


def _tiles(kernel: BoundKernel, c: View) -> tuple[int, int]:
    """Down and across."""
    return -(-c.shape[0] // kernel["kTileM"]), -(-c.shape[1] // kernel["kTileN"])
