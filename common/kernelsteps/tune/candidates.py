"""The configs that are worth timing for a product."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from kernelsteps.ops.gemm import config as gemm_config
from kernelsteps.ops.gemm import dispatch as gemm_dispatch
from kernelsteps.ops.gemm import other_kernels, split_k
from kernelsteps.ops.gemm.config import GemmConfig
from kernelsteps.ops.gemm.dispatch import USUAL, DispatchOptions
from kernelsteps.ops.gemm.product import Product
from kernelsteps.ops.gemm.tilings import WarpTiling
from kernelsteps.runtime.cards import Card
from kernelsteps.runtime.dtypes import FP8

_MORE_MMA = (
    WarpTiling(128, 128, 64, 64),
    WarpTiling(128, 256, 64, 64),
    WarpTiling(256, 128, 64, 64),
    WarpTiling(128, 64, 64, 32),
)


def heuristic(product: Product, card: Card) -> GemmConfig:
    """What the library does when nothing has been tuned, spelled out as far as a config can."""
    choice = gemm_dispatch.choose("auto_tune_gemm", product, card, DispatchOptions(config=USUAL))
    if choice.rung is other_kernels.ANY_SHAPE:  # a config has no words for its plans
        return USUAL
    rung, dtype, work = choice.rung, product.a.dtype, choice.product.workload
    work = work._replace(batches=choice.parts, k_bytes=work.k_bytes // choice.parts)
    tiling = rung.tiling(work, card, dtype) if dtype in rung.types else None
    config = gemm_config.describing(tiling, dtype) if tiling else USUAL
    return replace(config, split_k=choice.parts)


def tiles_and_splits(product: Product, card: Card) -> Iterator[GemmConfig]:
    """The first round: every tile, and where a tile leaves SMs idle, K split to fill them."""
    dtype, work = product.a.dtype, product.workload
    rung, _ = gemm_config.rung_for("auto_tune_gemm", USUAL, dtype, card, aligned=True)
    tilings = rung.tilings_for(dtype) or other_kernels.block_tilings(dtype, card)
    if not rung.tilings and other_kernels.has_mma(dtype, card):
        tilings = (*tilings, *_MORE_MMA)
    if dtype in FP8 and not rung.wgmma:  # it runs as float16, whose tiles are not its own
        return
    for tiling in tilings:
        room = card.multiprocessors // work.waves(tiling.m, tiling.n, 1)
        most = (min(room * factor, work.k_bytes // 512) for factor in (1, 2))
        for parts in sorted({1, *(split_k.evenest(product.a.shape[-1], dtype, n) for n in most)}):
            yield replace(gemm_config.describing(tiling, dtype), split_k=parts)


def refinements(best: GemmConfig) -> Iterator[GemmConfig]:
    """The second round: the first one's winner, with other stages and other orders."""
    yield from (replace(best, stages=stages) for stages in (2, 3, 4))
    for offset, direction in itertools.product((4, 8), (0, 1)):
        yield replace(best, swizzle_offset=offset, swizzle_direction=direction)
    yield replace(best, enable_shuffle_k=True)
