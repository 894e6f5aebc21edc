"""GemmConfig: the choices that make a GEMM kernel, and the rung that can follow them."""

from dataclasses import dataclass, replace

from kernelsteps.ops.gemm import ladder as gemm_ladder
from kernelsteps.ops.gemm import other_kernels
from kernelsteps.ops.gemm import tilings as gemm_tilings
from kernelsteps.ops.gemm.ladder import SUM_TYPES, GemmRung
from kernelsteps.ops.gemm.split_k import STEP_BYTES
from kernelsteps.ops.gemm.tilings import Fp32Tiling, HopperTiling, Tiling, WarpTiling
from kernelsteps.primitives.scalars import flag, is_whole, whole
from kernelsteps.runtime.cards import Card
from kernelsteps.runtime.dtypes import FP8, DType
from kernelsteps.runtime.errors import CardLimitError

MOST_STAGES = 16
_CLUSTER, _FP32 = (gemm_ladder.named("", name) for name in ("gemm_cluster", "gemm_fp32_pipelined"))


@dataclass(frozen=True)
class GemmConfig:
    """How to compute a product. Whatever is None is the library's to choose.

    `l1_tile_shape` is a block's tile and `l0_tile_shape` a warp's or a warpgroup's, as (M, N) or
    (M, N, K). `stages` is the pipeline's depth, and without `enable_preload` there is no pipeline.
    Without `enable_padding`, unaligned arrays are read where they lie. With `enable_shuffle_k`,
    blocks start at different places in K. Tiles are taken in bands that are `swizzle_offset` tiles
    thick: bands of rows, or with `swizzle_direction=1` of columns. `split_k` divides K among
    blocks, and `cluster_size=2` lets two blocks share their tile of B, on Hopper.

    >>> import kernelsteps as ks
    >>> config = ks.GemmConfig(l1_tile_shape=(128, 64, 64), l0_tile_shape=(32, 32, 64), stages=2)
    >>> ks.GemmOperation(256, 256, 256, config=config).kernel
    'gemm_tunable'
    """

    l1_tile_shape: tuple[int, ...] | None = None
    l0_tile_shape: tuple[int, ...] | None = None
    stages: int | None = None
    enable_preload: bool = True
    enable_padding: bool = True
    enable_shuffle_k: bool = False
    swizzle_offset: int | None = None
    swizzle_direction: int = 0
    split_k: int | None = None
    cluster_size: int | None = None

    def __post_init__(self) -> None:
        me, own = "GemmConfig", vars(self)
        for name in ("l1_tile_shape", "l0_tile_shape"):
            own[name] = None if own[name] is None else _tile(name, own[name])
        for name in ("enable_preload", "enable_padding", "enable_shuffle_k"):
            own[name] = flag(me, name, own[name])
        limits = {
            "stages": MOST_STAGES,
            "swizzle_offset": 1024,
            "split_k": 65535,
            "cluster_size": 2,
        }
        for name, most in limits.items():
            own[name] = None if own[name] is None else whole(me, name, own[name], 1, most)
        own["swizzle_direction"] = whole(me, "swizzle_direction", self.swizzle_direction, 0, 1)


def _tile(name: str, given: object) -> tuple[int, ...]:
    sizes = tuple(given) if isinstance(given, tuple | list) else ()
    if len(sizes) in (2, 3) and all(is_whole(n) and n > 0 for n in sizes):
        return tuple(map(int, sizes))
    raise ValueError(f"GemmConfig: {name} is {given!r}, but must be (M, N) or (M, N, K), above 0")


def describing(tiling: Tiling, dtype: DType) -> GemmConfig:
    """The config that stands for one of the library's own tilings."""
    if isinstance(tiling, Fp32Tiling):  # its K follows from its thread tile
        return GemmConfig((tiling.m, tiling.n), (4 * tiling.thread_m, 8 * tiling.thread_n))
    k = STEP_BYTES // dtype.size
    if isinstance(tiling, HopperTiling):
        return GemmConfig((tiling.m, tiling.n, k), (64, tiling.n, k), cluster_size=tiling.cluster)
    return GemmConfig((tiling.m, tiling.n, k * tiling.depth), (tiling.warp_m, tiling.warp_n, k))


def rung_for(
    operator: str, config: GemmConfig, dtype: DType, card: Card, aligned: bool
) -> tuple[GemmRung, int | None]:
    """The highest rung that can do as the config says, and its stages.

    `aligned` says whether the arrays are, or may be copied so that they are.
    """
    if not config.enable_preload and (config.stages or 1) > 1:
        raise ValueError(
            f"{operator}: stages is {config.stages}, but without enable_preload there is only one"
        )
    stages = config.stages if config.enable_preload else 1
    order = _order(config)
    if aligned and stages != 1 and (tilings := _hopper_tilings(config, dtype, card)):
        tilings = _with_room(operator, config, tilings, card)
        return replace(_CLUSTER, tilings=tilings, macros=order), stages
    if config.cluster_size == 2:
        reason = _CLUSTER.refuses(dtype, card) or "it takes a pipeline, padding and wgmma's tiles"
        raise CardLimitError(
            f"{operator}: cluster_size is 2, but that needs {_CLUSTER.name}, and {reason}"
        )
    if aligned and not order:
        if not (config.l1_tile_shape or config.l0_tile_shape):
            pipelined = None if stages is None else stages > 1
            if rung := gemm_ladder.highest(dtype, card, pipelined):
                return rung, None if stages == 1 else stages
        elif stages != 1 and not _FP32.refuses(dtype, card):
            for tiling in gemm_tilings.FP32:
                own = describing(tiling, dtype)
                same_warps = config.l0_tile_shape in (None, own.l0_tile_shape)
                if config.l1_tile_shape == own.l1_tile_shape and same_warps:
                    return replace(_FP32, tilings=(tiling,)), stages

    rung = other_kernels.tunable(dtype, card, aligned)
    rung = replace(rung, macros=(*rung.macros, *order))
    if not (config.l1_tile_shape or config.l0_tile_shape):
        return replace(rung, tilings=_with_room(operator, config, rung.tilings, card)), stages
    tilings = _with_room(operator, config, (_warp_tiling(operator, config, dtype, card),), card)
    usual = min(_most_stages(tilings[0], card), 3 if card.sm >= 80 else 2)
    return replace(rung, tilings=tilings), stages or usual


def _most_stages(tiling: Tiling, card: Card) -> int:
    """That a block's shared memory holds, however the arrays lie."""
    if isinstance(tiling, WarpTiling):
        return card.shared_bytes // ((tiling.m + tiling.n) * tiling.depth * STEP_BYTES)
    # As in gemm_cluster: the barriers and the outputs take their share, and B may come in boxes.
    room, rows = card.shared_bytes - 1024 - 256 * tiling.m, tiling.m + -(-tiling.n // 64) * 64
    return room // (rows * STEP_BYTES)


def _with_room(
    operator: str, config: GemmConfig, tilings: tuple[Tiling, ...], card: Card
) -> tuple[Tiling, ...]:
    """Those that have room for the config's stages. There must be one."""
    stages = config.stages or 1
    if fitting := tuple(tiling for tiling in tilings if _most_stages(tiling, card) >= stages):
        return fitting
    raise CardLimitError(
        f"{operator}: l1_tile_shape is {config.l1_tile_shape} and stages is {config.stages}, but "
        f"the shared memory of {card.name} holds {max(_most_stages(t, card) for t in tilings)} "
        "such stages: use smaller tiles or fewer stages"
    )


def _order(config: GemmConfig) -> tuple[tuple[str, int], ...]:
    """The macros of tuned_order.cuh that are not at their defaults."""
    values = config.swizzle_offset or 0, config.swizzle_direction, int(config.enable_shuffle_k)
    macros = zip(("BAND", "BANDS_OF_COLUMNS", "SHUFFLE_K"), values, strict=True)
    return tuple((name, value) for name, value in macros if value)


def _hopper_tilings(config: GemmConfig, dtype: DType, card: Card) -> tuple[Tiling, ...]:
    """None, unless the tiles are wgmma's: 64 rows for each warpgroup, by all the columns."""
    if _CLUSTER.refuses(dtype, card):
        return ()
    block, group = config.l1_tile_shape, config.l0_tile_shape
    every = gemm_tilings.FP8 if dtype in FP8 else gemm_tilings.HOPPER
    if not (block or group):
        return tuple(tiling for tiling in every if config.cluster_size in (None, tiling.cluster))
    m, n, *depth = block or (128, 128)
    widths = {tiling.n for tiling in every}
    fits = m in (64, 128) and n in widths and depth in ([], [STEP_BYTES // dtype.size])
    if fits and (group is None or (group[:2] == (64, n) and _divides_k(group, dtype, 1))):
        return (HopperTiling(m, n, config.cluster_size or 1),)
    return ()


def _divides_k(tile: tuple[int, ...], dtype: DType, depth: int) -> bool:
    return len(tile) == 2 or depth * STEP_BYTES // dtype.size % tile[2] == 0


def _warp_tiling(operator: str, config: GemmConfig, dtype: DType, card: Card) -> WarpTiling:
    step, block = STEP_BYTES // dtype.size, config.l1_tile_shape or (128, 128)
    m, n, k = (*block, step)[:3]
    side = 64 if other_kernels.has_mma(dtype, card) and m * n >= 128 * 128 else 32
    own = config.l0_tile_shape or tuple(side if size % side == 0 else 16 for size in (m, n))
    warp_m, warp_n = own[:2]
    warps = m // warp_m * (n // warp_n)
    sum_bytes = SUM_TYPES[dtype].size
    if k % step:
        reason = f"a block's K must be a multiple of {step} for {dtype}, which is 128 bytes"
    elif warp_m % 16 or warp_n % 16:
        reason = "a warp's M and N must be multiples of 16"
    elif m % warp_m or n % warp_n or not _divides_k(own, dtype, k // step):
        reason = "a warp's tile must divide the block's"
    elif warps > 32:
        reason = f"that makes {warps} warps, and a block has at most 32"
    elif m * n * sum_bytes > 128 << 10 or warp_m * warp_n * sum_bytes > 16 << 10:
        reason = "the sums must fit the registers: 128 KB for a block, and 16 KB for a warp"
    elif m % (4 * warps) or n % (4 * warps):
        reason = f"its {warps} warps copy {4 * warps} rows at a time, which must divide M and N"
    else:
        return WarpTiling(m, n, warp_m, warp_n, k // step)
    raise ValueError(f"{operator}: l1_tile_shape is {block} and l0_tile_shape {own}, but {reason}")
