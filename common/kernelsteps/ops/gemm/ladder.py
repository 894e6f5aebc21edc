"""The GEMM ladder: every rung, declared once, and the choice among them."""

import enum
import functools
from dataclasses import dataclass

from kernelsteps.ops.gemm import tilings as gemm_tilings
from kernelsteps.ops.gemm.plans import Schedule
from kernelsteps.ops.gemm.tilings import Tiling, TilingProblem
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
from kernelsteps.runtime.spec import macro_options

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
    STREAM_K = "the same, with a StreamK in place of K"
    PLAN = "a GemmPlan, and C as a Matrix. Its tensor maps come last of all"


@dataclass(frozen=True, kw_only=True, eq=False)
class GemmRung(Rung):
    """A rung of C = alpha * A * B + beta * C."""

    signature: Signature = Signature.MATRICES
    tile: tuple[str, str] = ("kTileM", "kTileN")  # the part of C that one block computes
    cluster: str = "1"
    box_rows: tuple[str, ...] = ()  # for each tensor map
    wgmma: bool = False  # whether it multiplies with those instructions
    alignment: int = 16  # bytes, of every row's start and length
    any_layout: bool = False  # whether it has A_ALONG_K and B_ALONG_K
    b_along_k: bool = True  # or else, without those, B is stored as K x N
    pipelined: bool = False  # whether it has STAGES
    persistent: bool = False  # whether it takes one block for each SM, not for each tile
    epilogue: bool = False  # whether it takes an Epilogue, and not just alpha and beta
    fused: bool = False  # whether it takes a Fused, whatever is asked of it
    single_stores: bool = False  # whether C may lie on any boundary
    tilings: tuple[Tiling, ...] = ()
    schedule: Schedule | None = None  # for one that takes a plan, unless the formula is to pick it
    macros: tuple[tuple[str, int], ...] = ()  # further ones, for a variant

    @property
    def expressions(self) -> tuple[str, ...]:
        return *super().expressions, *self.tile, self.cluster, *self.box_rows

    def layouts(self, dtype: DType) -> tuple[tuple[bool, ...], tuple[bool, ...]]:
        """For A and for B: the values of "K is contiguous" that it reads, the best first."""
        if self.signature is Signature.POINTERS:
            return (True,), (False,)
        if self.any_layout and not (self.wgmma and dtype.size == 1):  # wgmma cannot turn bytes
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
        tiling: Tiling | Schedule | None = None,
        stages: int | None = None,
    ) -> tuple[str, ...]:
        macros: dict[str, object] = {"ELEMENT": dtype, "OUTPUT": output}
        macros |= (tiling.macros if tiling else {}) | dict(self.macros)
        if self.any_layout:
            macros["A_ALONG_K"], macros["B_ALONG_K"] = along_k
        if stages:
            macros["STAGES"] = stages
        return macro_options(**macros)


_HOPPER = {FLOAT16: 90, BFLOAT16: 90, INT8: 90}
BOX_A, BOX_B = "decltype(Tiles::a)::kBoxRows", "decltype(Tiles::b)::kBoxRows"
BOX_C = "Outbox::kRows"

_dense_rung = functools.partial(GemmRung, types={FLOAT32: 70}, signature=Signature.POINTERS)
_square_rung = functools.partial(
    _dense_rung, tile=("kTile", "kTile"), block=("kTile", "kTile"), alignment=4
)
_mma_rung = functools.partial(GemmRung, types={FLOAT16: 75, BFLOAT16: 80}, epilogue=True)
_hopper_rung = functools.partial(
    GemmRung,
    types=_HOPPER,
    hopper_only=True,
    wgmma=True,
    signature=Signature.TENSOR_MAPS,
    shared_bytes="sizeof(Shared)",
    box_rows=(BOX_A, BOX_B),
    epilogue=True,
    any_layout=True,
    pipelined=True,
)

# Among the rungs that take a type, each is faster than the one before it.
LADDER = (
    _square_rung("step1_fp32_gemm/4_gemm_naive.cu", "one thread per element of C"),
    _square_rung(
        "step1_fp32_gemm/5_gemm_coalesced.cu", "neighbouring threads read neighbouring memory"
    ),
    _square_rung("step2_tiled/1_gemm_shared_tiles.cu", "a block shares its tiles of A and B"),
    _dense_rung(
        "step2_tiled/2_gemm_register_tiles.cu", "a thread computes 8 x 8 elements", alignment=4
    ),
    _dense_rung("step2_tiled/3_gemm_vector_loads.cu", "16-byte accesses without bank conflicts"),
    _dense_rung("step2_tiled/4_gemm_warp_tiles.cu", "warp tiles and double buffering"),
    GemmRung(
        "step3_tensor_core/1_gemm_wmma.cu",
        "tensor cores, through WMMA",
        types={FLOAT16: 70, BFLOAT16: 80},
    ),
    _mma_rung("step3_tensor_core/2_gemm_mma.cu", "mma and ldmatrix, with known layouts"),
    _mma_rung("step3_tensor_core/3_gemm_swizzled.cu", "swizzled shared memory"),
    _mma_rung("step3_tensor_core/4_gemm_int8.cu", "int8 with int32 sums", types={INT8: 75}),
    _mma_rung(
        "step7_pipeline/1_gemm_cp_async.cu",
        "a cp.async pipeline",
        types={FLOAT16: 80, BFLOAT16: 80, INT8: 80},
        shared_bytes="sizeof(Shared)",
        pipelined=True,
    ),
    GemmRung(
        "step7_pipeline/2_gemm_fp32_pipelined.cu",
        "the pipeline in fp32, down to the registers",
        types={FLOAT32: 80},
        shared_bytes="sizeof(Shared)",
        any_layout=True,
        pipelined=True,
        fused=True,
        tilings=gemm_tilings.FP32,
    ),
    _hopper_rung("step7_pipeline/2_hopper/1_gemm_wgmma.cu", "TMA feeds wgmma"),
    _hopper_rung(
        "step7_pipeline/2_hopper/2_gemm_warp_specialized.cu", "a producer warp and consumer warps"
    ),
    _hopper_rung(
        "step7_pipeline/2_hopper/3_gemm_persistent.cu",
        "persistent blocks that never drain the pipeline",
        persistent=True,
    ),
    _hopper_rung(
        "step7_pipeline/2_hopper/4_gemm_cluster.cu",
        "TMA stores the results, and loads for two blocks at once",
        types=_HOPPER | dict.fromkeys(FP8, 90),
        persistent=True,
        cluster="kCluster",
        box_rows=(BOX_A, f"{BOX_B} / kCluster", BOX_C),
        dependent=True,
        tilings=gemm_tilings.HOPPER,
    ),
)


def usual_result(dtype: DType) -> DType:
    """The type of a product that is not told otherwise. Products of fp8 overflow float16."""
    return BFLOAT16 if dtype in FP8 else INT32 if SUM_TYPES[dtype] == INT32 else dtype


def named(operator: str, name: object) -> GemmRung:
    return find(operator, name, LADDER)


def highest(dtype: DType, card: Card, pipelined: bool | None = None) -> GemmRung | None:
    """The last rung that the card runs on this type. If told, one with or without a pipeline."""
    able = (rung for rung in reversed(LADDER) if not rung.refuses(dtype, card))
    return next((rung for rung in able if pipelined in (None, rung.pipelined)), None)


def choose(operator: str, dtype: DType, card: Card) -> GemmRung:
    """The same, for a caller that nothing but a rung will do for."""
    if rung := highest(dtype, card):
        return rung
    raise CardLimitError(f"{operator}: no rung runs {dtype} on {card.name} (SM{card.sm})")
