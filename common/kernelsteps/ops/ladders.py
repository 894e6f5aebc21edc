"""Every ladder, by name."""

from collections.abc import Mapping, Sequence

from kernelsteps.ops import (
    activations,
    attention_backward,
    attention_ladder,
    blocked,
    blockwise,
    conv,
    decoder_steps,
    elementwise,
    formats,
    gemm_extras,
    gemm_ladder,
    grouped_launch,
    llm_int8,
    narrow,
    optimizer_launch,
    rope,
    rope_table,
    row_int8,
    rows,
    scaled_ladder,
    spmm,
    w4a8_ladder,
    w4a16_ladder,
)
from kernelsteps.ops.rung import Rung
from kernelsteps.runtime import dtypes

LADDERS: Mapping[str, Sequence[Rung]] = {
    "fill": [elementwise.FILL],
    "arange": [elementwise.ARANGE],
    "mul": [elementwise.MULTIPLY],
    "gemm": gemm_ladder.LADDER,
    "gemv": gemm_extras.GEMV_LADDER,
    "sum_parts": [gemm_extras.SUM_PARTS],
    "gemm_tunable": [gemm_extras.TUNABLE],
    "grouped_gemm": grouped_launch.LADDER,
    "conv2d": [conv.CONV2D],
    "channels_last": [conv.CHANNELS_LAST],
    "to_layout": [blocked.BLOCK_MATRIX],
    "quantize": [formats.QUANTIZE],
    "dequantize": [formats.DEQUANTIZE],
    "prepare": [formats.REPACK],
    "w4a16": w4a16_ladder.LADDER,
    "quantize_blockwise": [blockwise.QUANTIZE],
    "dequantize_blockwise": [blockwise.DEQUANTIZE],
    "repack_codes": [blockwise.REPACK],
    "optimizer": [optimizer_launch.STEP, optimizer_launch.LIMITS, optimizer_launch.CLIP],
    "pack_tokens": [w4a8_ladder.PACK_TOKENS],
    "w4a8": w4a8_ladder.LADDER,
    "prepare_weights": [narrow.NARROW, narrow.WIDEN],
    "quantized_gemm": scaled_ladder.LADDER,
    "llm_int8": [llm_int8.FIND_OUTLIERS, row_int8.QUANTIZE_ROWS, llm_int8.ADD_OUTLIERS],
    "spmm_coo": [spmm.SPMM_COO],
    "attention": attention_ladder.LADDER,
    "merge_parts": [attention_ladder.MERGE],
    "attention_backward": [attention_backward.TERMS, *attention_backward.LADDER],
    "softmax": rows.SOFTMAX_LADDER,
    "rmsnorm": [rows.RMSNORM],
    "add_rmsnorm": [rows.ADD_RMSNORM],
    "silu": [activations.SILU],
    "gelu": [activations.GELU],
    "rope": [rope.ROPE],
    "rope_table": [rope_table.ROPE_TABLE],
    "decoder": decoder_steps.LADDER,
}
# Those that have a peer.
RACED: Sequence[Rung] = (
    *gemm_ladder.LADDER,
    *w4a16_ladder.LADDER,
    *w4a8_ladder.LADDER,
    scaled_ladder.FEW_ROWS,
    *attention_ladder.LADDER,
)
STAGES = sorted({rung.stage for rung in RACED})


def rungs(ladder: str, *, dtype: object = None) -> list[str]:
    """The names of a ladder's rungs, in order; with `dtype`, of those that take that type.

    >>> import kernelsteps as ks
    >>> ks.rungs("gemm")[:2]
    ['gemm_naive', 'gemm_coalesced']
    """
    if not isinstance(ladder, str) or ladder not in LADDERS:
        raise ValueError(f"rungs: ladder is {ladder!r}, but must be one of {', '.join(LADDERS)}")
    element = None if dtype is None else dtypes.parse("rungs", dtype)
    return [rung.name for rung in LADDERS[ladder] if element is None or element in rung.types]
