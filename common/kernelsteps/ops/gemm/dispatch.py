"""The one dispatcher: for a product, choose the rung, its stages and its parts of K, and run it."""

import contextlib
from dataclasses import dataclass, replace
from typing import NamedTuple

from kernelsteps.ops.enums import Architecture, capped
from kernelsteps.ops.gemm import config as gemm_config
from kernelsteps.ops.gemm import ladder as gemm_ladder
from kernelsteps.ops.gemm import launch as gemm_launch
from kernelsteps.ops.gemm import other_kernels, split_k, tuned
from kernelsteps.ops.gemm import tilings as gemm_tilings
from kernelsteps.ops.gemm.config import GemmConfig
from kernelsteps.ops.gemm.ladder import GemmRung, Signature
from kernelsteps.ops.gemm.other_kernels import ANY_SHAPE, GEMV_COLUMNS, GEMV_ROWS, TUNABLE
from kernelsteps.ops.gemm.plans import MOST_BLOCKS
from kernelsteps.ops.gemm.product import Product
from kernelsteps.ops.gemm.stream_k import MOST_STEPS
from kernelsteps.ops.gemm.tilings import TilingProblem
from kernelsteps.primitives.copy import copy_matrices
from kernelsteps.runtime.call import Call
from kernelsteps.runtime.cards import Card
from kernelsteps.runtime.dtypes import FLOAT16, FP8, DType
from kernelsteps.runtime.views import View

USUAL = GemmConfig()
_LEAST_PART = 1024  # bytes of K; a shorter part spends its time starting and ending
_LEAST_VECTOR = 512  # bytes, which is one load for each lane of a warp
_FULL_WAVES = 0.95  # the share of the time for which the SMs have work


@dataclass(frozen=True)
class DispatchOptions:
    """What the caller has said about how a product is to be computed."""

    rung: GemmRung | None = None
    config: GemmConfig | None = None  # without one, a tuned choice may apply
    arch: Architecture | None = None


NO_OPTIONS = DispatchOptions()


class KernelChoice(NamedTuple):
    """The rung that will compute a product, and how it is to be run."""

    product: Product  # as the rung is to see it
    rung: GemmRung
    stages: int | None
    parts: int


def choose(
    operator: str, product: Product, card: Card, options: DispatchOptions = NO_OPTIONS
) -> KernelChoice:
    """Raises ValueError if the options cannot be met."""
    card, dtype, config = capped(card, options.arch), product.a.dtype, options.config
    product = product.folded() if product.alpha else product.along_k(0, 0)
    if rung := options.rung:
        rung.require(operator, dtype, card)
        if rung is TUNABLE:
            rung = other_kernels.tunable(dtype, card)
        if rung in other_kernels.GEMV_LADDER and product.c.shape[-1] == 1:
            product = product.transposed()
        config = config or USUAL
        return KernelChoice(product, rung, config.stages, config.split_k or 1)
    if config is None and (remembered := tuned.recall(card, product)):
        with contextlib.suppress(ValueError):  # as after an edit of the file
            return _following(operator, product, card, remembered)
    return _following(operator, product, card, config or USUAL)


def _following(operator: str, product: Product, card: Card, config: GemmConfig) -> KernelChoice:
    dtype = product.a.dtype
    free = replace(config, split_k=None, enable_padding=True) == USUAL
    if free and (vector := _as_vector(product)):
        rung = GEMV_COLUMNS if gemm_launch.reads_in_place(GEMV_COLUMNS, vector) else GEMV_ROWS
        if config.enable_padding or gemm_launch.reads_in_place(rung, vector):
            parts = config.split_k or _vector_parts(rung, vector, card)
            return KernelChoice(vector, rung, None, parts)

    aligned = config.enable_padding or all(map(_is_aligned, (product.a, product.b, product.c)))
    rung, stages = gemm_config.rung_for(operator, config, dtype, card, aligned)
    if dtype in FP8 and aligned and not rung.wgmma:  # float16 holds every value exactly
        rung, stages = gemm_config.rung_for(operator, config, FLOAT16, card, aligned)
        rung = replace(rung, types={FLOAT16: rung.types[FLOAT16]})
    parts = config.split_k or _parts(rung, product, card)
    if config == USUAL and _needs_a_plan(product.workload, dtype, card, parts):
        return KernelChoice(product, ANY_SHAPE, None, 1)
    return KernelChoice(product, rung, stages, parts)


def scaling_rung(operator: str, work: TilingProblem, dtype: DType, card: Card) -> GemmRung:
    """The fastest for a product whose epilogue has scales."""
    if _needs_a_plan(work, dtype, card, 1):
        return ANY_SHAPE
    return gemm_ladder.choose(operator, dtype, card)


def _needs_a_plan(work: TilingProblem, dtype: DType, card: Card, parts: int) -> bool:
    """Whether gemm_any_shape will do better than the ladder's last rung with K in so many parts."""
    pairs = card.multiprocessors // 2
    if ANY_SHAPE.refuses(dtype, card):
        return False
    if parts > 2 * MOST_BLOCKS and work.waves(64, 64, 1) * MOST_BLOCKS < pairs:
        return False  # no cluster can divide K among enough SMs
    if parts > 1 and work.steps > MOST_STEPS:
        return False  # and no plan divides so long a K
    tiles = work.waves(256, 256, 1)  # of gemm_cluster's pairs of blocks, at their fastest
    full_waves = tiles >= _FULL_WAVES * work.waves(256, 256, pairs) * pairs
    return not (work.m % 256 == work.n % 256 == 0 and full_waves)


def _is_aligned(view: View) -> bool:
    return any(gemm_launch.usable(TUNABLE, one) for one in (view, view.transposed()))


def _as_vector(product: Product) -> Product | None:
    """With M = 1, if M or N is, and there is enough to keep a GEMV's threads busy."""
    if 1 not in product.c.shape[-2:] or product.workload.k_bytes < _LEAST_VECTOR:
        return None
    return product if product.c.shape[-2] == 1 else product.transposed()


def _split(product: Product, blocks: int, room: int, least_bytes: int) -> int:
    """As many parts as there is room for, if at least half of it would stay empty without."""
    most = min(room // max(blocks, 1), product.workload.k_bytes // least_bytes)
    return split_k.evenest(product.a.shape[-1], product.a.dtype, most) if most > 1 else 1


def _vector_parts(rung: GemmRung, product: Product, card: Card) -> int:
    work, size = product.workload, product.a.dtype.size
    if rung.b_along_k:  # a warp for each row
        return _split(product, work.batches * -(-work.n // 4), 4 * card.multiprocessors, 16384)
    blocks = work.batches * -(-work.n * size // 128)
    return _split(product, blocks, card.multiprocessors // 2, 2048 * size)


def _parts(rung: GemmRung, product: Product, card: Card) -> int:
    """Even the rung's smallest tile may leave SMs idle."""
    work = product.workload
    if rung.signature is Signature.POINTERS or work.k_bytes < 4 * _LEAST_PART:
        return 1
    if rung.wgmma:
        return _hopper_parts(rung, product, card)
    m, n = min(((t.m, t.n) for t in rung.tilings), key=lambda s: s[0] * s[1], default=(128, 128))
    return _split(product, work.waves(m, n, 1), card.multiprocessors, _LEAST_PART)


def _hopper_parts(rung: GemmRung, product: Product, card: Card) -> int:
    """Of the splits that fill the SMs, or half of them, with some tile: the cheapest, or none."""
    work, tilings = product.workload, rung.tilings_for(product.a.dtype)
    tiles = {work.waves(t.m, t.n, 1) * share for t in tilings if t.n <= 128 for share in (1, 2)}
    splits = {_split(product, count, card.multiprocessors, _LEAST_PART) for count in tiles}
    return min(sorted({1, *splits}), key=lambda n: gemm_tilings.split_cost(tilings, work, card, n))


def run(
    operator: str, call: Call, product: Product, options: DispatchOptions = NO_OPTIONS
) -> KernelChoice:
    """Compute the product, and say how."""
    choice = choose(operator, product, call.card, options)
    product, rung, stages, parts = choice
    if not product.c.size:
        return choice
    if product.a.dtype not in rung.types:
        product = replace(product, a=_halves(call, product.a), b=_halves(call, product.b))
    if parts > 1 or (product.is_fused and not (rung.epilogue or rung.fused)):
        split_k.run(call, rung, product, stages, parts)
    else:
        gemm_launch.run(call, rung, product, stages)
    return choice


def _halves(call: Call, view: View) -> View:
    distinct = view.without_repeats(len(view.shape) - 2)
    copy_matrices(call, distinct, wide := call.scratch(distinct.shape, FLOAT16))
    return wide.broadcast(view.shape)
