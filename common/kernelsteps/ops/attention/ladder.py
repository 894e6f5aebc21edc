"""The attention ladder: every rung, declared once, its tile sizes, and the choice among them."""

from dataclasses import dataclass

from kernelsteps.ops.attention.heads import Attention
from kernelsteps.primitives.floats import FLOAT_TYPES
from kernelsteps.primitives.rung import Rung
from kernelsteps.runtime.cards import Card
from kernelsteps.runtime.dtypes import BFLOAT16, FLOAT16

STAGE = "step6_flash_attention"
MMA_TYPES = {FLOAT16: 75, BFLOAT16: 80}
HOPPER_TYPES = {FLOAT16: 90, BFLOAT16: 90}
DECODE_QUERIES = 16  # of the average sequence, at most


@dataclass(frozen=True, kw_only=True, eq=False)
class AttentionRung(Rung):
    """A kernel of attention, or of its backward pass."""

    tensor_cores: bool = False  # and then it moves its rows as 16-byte vectors
    stores_scores: bool = False  # whether it takes room for all of them
    pipelined: bool = False  # whether it has STAGES
    shared_bytes: str = "sizeof(Shared)"  # dynamic


LADDER = NAIVE, TILED, FLASH, MMA, DECODE, CP_ASYNC, WGMMA, OVERLAP = (
    AttentionRung(
        file="step1_fp32_gemm/7_attention_naive.cu",
        idea="a warp per query, and every score in memory",
        types=FLOAT_TYPES,
        stores_scores=True,
        shared_bytes="0",
    ),
    AttentionRung(
        file="step2_tiled/6_attention_tiled.cu",
        idea="a block's queries share tiles of keys and values",
        types=FLOAT_TYPES,
        stores_scores=True,
    ),
    AttentionRung(
        file=f"{STAGE}/1_attention_flash.cu",
        idea="online softmax, so that no score is stored",
        types=FLOAT_TYPES,
    ),
    AttentionRung(
        file=f"{STAGE}/2_attention_mma.cu",
        idea="both products on tensor cores",
        types=MMA_TYPES,
        tensor_cores=True,
    ),
    AttentionRung(
        file=f"{STAGE}/3_attention_decode.cu",
        idea="few queries, with the keys divided among blocks",
        types=MMA_TYPES,
        tensor_cores=True,
    ),
    AttentionRung(
        file="step7_pipeline/4_fast_attention/1_attention_cp_async.cu",
        idea="a cp.async pipeline",
        types={FLOAT16: 80, BFLOAT16: 80},
        tensor_cores=True,
        pipelined=True,
    ),
    AttentionRung(
        file="step7_pipeline/4_fast_attention/2_attention_wgmma.cu",
        idea="TMA, wgmma and warp roles",
        types=HOPPER_TYPES,
        hopper_only=True,
        tensor_cores=True,
    ),
    AttentionRung(
        file="step7_pipeline/4_fast_attention/3_attention_overlap.cu",
        idea="the softmax runs while the tensor cores do",
        types=HOPPER_TYPES,
        hopper_only=True,
        tensor_cores=True,
    ),
)
MERGE = Rung(file=f"{STAGE}/4_merge_parts.cu", idea="joins decoding's parts", types=MMA_TYPES)


# For each head size, attention_overlap's tiles: queries by keys.
OVERLAP_TILES = {
    64: ((128, 128), (256, 64), (192, 128)),
    128: ((128, 128), (128, 176)),
    256: ((128, 64),),
}


def overlap_tile(problem: Attention, card: Card) -> tuple[int, int]:
    """The largest is fastest on long sequences, but wastes the most at edges. Timed on an H100."""
    tiles = OVERLAP_TILES[problem.padded_dim]
    keys = problem.keys.rows // (problem.keys.batches if problem.keys.starts else 1)
    if problem.padded_dim == 128:
        small, large = (-(-keys // size) * size for _, size in tiles)
        return tiles[not problem.mask and large <= 1.04 * small]
    wanted = tiles[-1] if keys > 2048 else tiles[:2][-1]
    fills_the_card = problem.queries.tiles(wanted[0]) * problem.heads >= 2 * card.multiprocessors
    return wanted if fills_the_card else tiles[0]


def choose(problem: Attention, card: Card, pipelined: bool) -> AttentionRung:
    """The fastest rung, or the one with a choice of depth if that is wanted and can run."""
    dtype, queries = problem.q.dtype, problem.queries
    if pipelined and not CP_ASYNC.refuses(dtype, card):
        return CP_ASYNC
    each = queries.rows / (max(queries.batches, 1) if queries.starts else 1)
    wanted = (DECODE,) if each <= DECODE_QUERIES else (OVERLAP, CP_ASYNC, MMA)
    return next((rung for rung in wanted if not rung.refuses(dtype, card)), FLASH)
