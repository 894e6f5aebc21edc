"""The GEMM ladder: every rung, declared once, and the choice among them."""

import enum
from dataclasses import dataclass

from kernelsteps.ops.gemm import tilings as gemm_tilings
from kernelsteps.ops.gemm.tilings import Tiling, TilingProblem
from kernelsteps.primitives.copy import type_options
from kernelsteps.primitives.rung import Rung, find
from kernelsteps.runtime.cards import Card
from kernelsteps.runtime.dtypes import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FP8,
    INT8,
    INT16,
    INT32,
    UINT8,
    DType,
)
from kernelsteps.runtime.errors import CardLimitError

RACED_TYPES = (FLOAT32, FLOAT16, BFLOAT16, INT8)  # those that have a ladder to climb
# Each input type, and the type of its sums.
SUM_TYPES = {
    **dict.fromkeys((FLOAT32, FLOAT16, BFLOAT16), FLOAT32),
    FLOAT64: FLOAT64,
    **dict.fromkeys(FP8, FLOAT32),
    **dict.fromkeys((INT8, UINT8, INT16, INT32), INT32),
}
DEPTHS = (2, 3, 4)


class Signature(enum.Enum):
    """A kernel's parameters, before the closing Epilogue, or alpha and beta."""

    POINTERS = "A, B, C, M, N, K: dense and row-major, one product a launch"
    MATRICES = "A, B, C as Matrix structs"
    TENSOR_MAPS = "tensor maps of A, B and perhaps C, then C as a Matrix, and K"


@dataclass(frozen=True)
class Geometry:
    """A launch's sizes, as C++ expressions that are evaluated in the rung's own file."""

    tile: tuple[str, str] = ("kTileM", "kTileN")  # the part of C that one block computes
    block: tuple[str, ...] = ("kThreads",)
    shared_bytes: str = "0"  # dynamic
    cluster: str = "1"
    box_rows: tuple[str, ...] = ()  # for each tensor map

    @property
    def expressions(self) -> tuple[str, ...]:
        """Every C++ expression that the compiler must evaluate for a launch."""
        return (*self.tile, *self.block, self.shared_bytes, self.cluster, *self.box_rows)


@dataclass(frozen=True, kw_only=True, eq=False)
class GemmRung(Rung):
    """A rung of C = alpha * A * B + beta * C."""

    signature: Signature
    geometry: Geometry = Geometry()
    alignment: int = 16  # bytes, of every row's start and length
    any_layout: bool = False  # whether it has A_ALONG_K and B_ALONG_K
    b_along_k: bool = True  # or else, without those, B is stored as K x N
    pipelined: bool = False  # whether it has STAGES
    persistent: bool = False  # whether it takes one block for each SM, not for each tile
    dependent: bool = False  # whether it waits for the previous kernel by itself
    epilogue: bool = False  # whether it takes an Epilogue, and not just alpha and beta
    fused: bool = False  # whether it takes a Fused, whatever is asked of it
    single_stores: bool = False  # whether C may lie on any boundary
    tilings: tuple[Tiling, ...] = ()
    macros: tuple[tuple[str, int], ...] = ()  # further ones, for a variant

    def layouts(self, dtype: DType) -> tuple[tuple[bool, ...], tuple[bool, ...]]:
        """For A and for B: the values of "K is contiguous" that it reads, the best first."""
        if self.signature is Signature.POINTERS:
            return (True,), (False,)
        if self.any_layout and not (
            self.hopper_only and dtype.size == 1
        ):  # wgmma cannot turn bytes
            return (True, False), (True, False)
        return (True,), (self.b_along_k,)

    def tilings_for(self, dtype: DType | None) -> tuple[Tiling, ...]:
        """fp8 has its own."""
        narrowed = dtype in FP8 and self.tilings is gemm_tilings.HOPPER
        return gemm_tilings.FP8 if narrowed else self.tilings

    def tiling(self, work: TilingProblem, card: Card, dtype: DType | None = None) -> Tiling | None:
        """The tile sizes expected to be fastest, for a rung that has a choice."""
        tilings = self.tilings_for(dtype)
        return gemm_tilings.best(tilings, work, card) if tilings else None

    def options(
        self,
        dtype: DType,
        output: DType,
        along_k: tuple[bool, bool] = (True, True),
        tiling: Tiling | None = None,
        stages: int | None = None,
    ) -> tuple[str, ...]:
        """The compiler options for one variant."""
        macros: dict[str, object] = {**(tiling.macros if tiling else {}), **dict(self.macros)}
        if self.any_layout:
            macros |= {"A_ALONG_K": int(along_k[0]), "B_ALONG_K": int(along_k[1])}
        if stages:
            macros["STAGES"] = stages
        return (
            *type_options(dtype, output),
            *(f"-D{key}={value}" for key, value in macros.items()),
        )


_FP32 = {FLOAT32: 70}
_HOPPER = {FLOAT16: 90, BFLOAT16: 90, INT8: 90}
_SQUARE = Geometry(tile=("kTile", "kTile"), block=("kTile", "kTile"))
_RING = Geometry(shared_bytes="sizeof(Shared)")
_BOX_A, _BOX_B = "decltype(Tiles::a)::kBoxRows", "decltype(Tiles::b)::kBoxRows"
_BOX_C = "Outbox::kRows"

# Among the rungs that take a type, each is faster than the one before it.
LADDER = (
    GemmRung(
        file="step1_fp32_gemm/4_gemm_naive.cu",
        idea="one thread per element of C",
        types=_FP32,
        signature=Signature.POINTERS,
        geometry=_SQUARE,
        alignment=4,
    ),
    GemmRung(
        file="step1_fp32_gemm/5_gemm_coalesced.cu",
        idea="neighbouring threads read neighbouring memory",
        types=_FP32,
        signature=Signature.POINTERS,
        geometry=_SQUARE,
        alignment=4,
    ),
    GemmRung(
        file="step2_tiled/1_gemm_shared_tiles.cu",
        idea="a block shares its tiles of A and B",
        types=_FP32,
        signature=Signature.POINTERS,
        geometry=_SQUARE,
        alignment=4,
    ),
    GemmRung(
        file="step2_tiled/2_gemm_register_tiles.cu",
        idea="a thread computes 8 x 8 elements",
        types=_FP32,
        signature=Signature.POINTERS,
        alignment=4,
    ),
    GemmRung(
        file="step2_tiled/3_gemm_vector_loads.cu",
        idea="16-byte accesses without bank conflicts",
        types=_FP32,
        signature=Signature.POINTERS,
    ),
    GemmRung(
        file="step2_tiled/4_gemm_warp_tiles.cu",
        idea="warp tiles and double buffering",
        types=_FP32,
        signature=Signature.POINTERS,
    ),
    GemmRung(
        file="step3_tensor_core/1_gemm_wmma.cu",
        idea="tensor cores, through WMMA",
        types={FLOAT16: 70, BFLOAT16: 80},
        signature=Signature.MATRICES,
    ),
    GemmRung(
        file="step3_tensor_core/2_gemm_mma.cu",
        idea="mma and ldmatrix, with known layouts",
        types={FLOAT16: 75, BFLOAT16: 80},
        signature=Signature.MATRICES,
        epilogue=True,
    ),
    GemmRung(
        file="step3_tensor_core/3_gemm_swizzled.cu",
        idea="swizzled shared memory",
        types={FLOAT16: 75, BFLOAT16: 80},
        signature=Signature.MATRICES,
        epilogue=True,
    ),
    GemmRung(
        file="step3_tensor_core/4_gemm_int8.cu",
        idea="int8 with int32 sums",
        types={INT8: 75},
        signature=Signature.MATRICES,
        epilogue=True,
    ),
    GemmRung(
        file="step7_pipeline/1_gemm_cp_async.cu",
        idea="a cp.async pipeline",
        types={FLOAT16: 80, BFLOAT16: 80, INT8: 80},
        signature=Signature.MATRICES,
        epilogue=True,
        geometry=_RING,
        pipelined=True,
    ),
    GemmRung(
        file="step7_pipeline/2_gemm_fp32_pipelined.cu",
        idea="the pipeline in fp32, down to the registers",
        types={FLOAT32: 80},
        signature=Signature.MATRICES,
        geometry=_RING,
        any_layout=True,
        pipelined=True,
        fused=True,
        tilings=gemm_tilings.FP32,
    ),
    GemmRung(
        file="step7_pipeline/2_hopper/1_gemm_wgmma.cu",
        idea="TMA feeds wgmma",
        types=_HOPPER,
        hopper_only=True,
        signature=Signature.TENSOR_MAPS,
        epilogue=True,
        geometry=Geometry(shared_bytes="sizeof(Shared)", box_rows=(_BOX_A, _BOX_B)),
        any_layout=True,
        pipelined=True,
    ),
    GemmRung(
        file="step7_pipeline/2_hopper/2_gemm_warp_specialized.cu",
        idea="a producer warp and consumer warps",
        types=_HOPPER,
        hopper_only=True,
        signature=Signature.TENSOR_MAPS,
        epilogue=True,
        geometry=Geometry(shared_bytes="sizeof(Shared)", box_rows=(_BOX_A, _BOX_B)),
        any_layout=True,
        pipelined=True,
    ),
    GemmRung(
        file="step7_pipeline/2_hopper/3_gemm_persistent.cu",
        idea="persistent blocks that never drain the pipeline",
        types=_HOPPER,
        hopper_only=True,
        signature=Signature.TENSOR_MAPS,
        epilogue=True,
        persistent=True,
        geometry=Geometry(shared_bytes="sizeof(Shared)", box_rows=(_BOX_A, _BOX_B)),
        any_layout=True,
        pipelined=True,
    ),
    GemmRung(
        file="step7_pipeline/2_hopper/4_gemm_cluster.cu",
        idea="TMA stores the results, and loads for two blocks at once",
        types=_HOPPER | dict.fromkeys(FP8, 90),
        hopper_only=True,
        signature=Signature.TENSOR_MAPS,
        epilogue=True,
        persistent=True,
        geometry=Geometry(
            shared_bytes="sizeof(Shared)",
            cluster="kCluster",
            box_rows=(_BOX_A, f"{_BOX_B} / kCluster", _BOX_C),
        ),
        any_layout=True,
        pipelined=True,
        dependent=True,
        tilings=gemm_tilings.HOPPER,
    ),
)
_BY_NAME = {rung.name: rung for rung in LADDER}


def usual_result(dtype: DType) -> DType:
    """The type of a product that is not told otherwise. Products of fp8 overflow float16."""
    return BFLOAT16 if dtype in FP8 else INT32 if SUM_TYPES[dtype] == INT32 else dtype


def named(operator: str, name: object) -> GemmRung:
    """The rung with this name."""
    return find(operator, name, _BY_NAME.values())


def highest(dtype: DType, card: Card, pipelined: bool | None = None) -> GemmRung | None:
    """The last rung that the card runs on this type. If told, one with or without a pipeline."""
    able = (rung for rung in reversed(LADDER) if not rung.refuses(dtype, card))
    return next((rung for rung in able if pipelined in (None, rung.pipelined)), None)


def choose(operator: str, dtype: DType, card: Card) -> GemmRung:
    """The same, for a caller that nothing but a rung will do for."""
    if rung := highest(dtype, card):
        return rung
    raise CardLimitError(f"{operator}: no rung runs {dtype} on {card.name} (SM{card.sm})")
