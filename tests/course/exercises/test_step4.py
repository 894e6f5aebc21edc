"""Likely attempts at step 4's exercises."""

import gguf
import numpy as np
import pytest

from kernelsteps.course.exercises import catalogue
from tests.course.exercises.attempts import attempt

OVERRUN, WRONG = "access out of bounds", "wrong output"
MASKED = "(word >> 8 * i & 0x00ff00ff) | 0x64006400"
OFFSET = "bit_cast<__half2>(0x64806480)"


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "old", "new", "reason"),
    [
        ("gemv_q5_0", "if (row >= N) return;", "", OVERRUN),
        ("gemv_q5_0", "code - 16", "code - 8", WRONG),
        ("gemv_q5_0", "(lane % 8) & 1", "(lane % 8)", WRONG),
        ("gemv_q5_0", "(lane % 8) & 1", "(7 - lane % 8) & 1", WRONG),
        ("gemv_q5_0", "b * kBlockSize + lane", "lane", WRONG),
        ("gemv_q5_0", "block.high[lane / 8]", "*(const int*)block.high", "misaligned access"),
        ("embed_q4_0", "b + j + 16]", "b + j + 1]", "data race"),
        ("embed_q4_0", "byte < K / 2", "byte < max(K / 2, kThreads)", OVERRUN),
        ("row_squares", "if (row >= N) return;", "", OVERRUN),
        ("row_squares", "<< 16", "<< 8", WRONG),
        ("row_squares", "pairs[2 * i] | pairs[2 * i + 1]", "pairs[i] | pairs[i + 4]", ""),
        ("bytes_to_halves", "g < groups", "g < max(groups, kThreads)", OVERRUN),
        ("bytes_to_halves", "0x00ff00ff", "0x000f000f", WRONG),
        ("bytes_to_halves", "0x64806480", "0x64086408", WRONG),
        ("bytes_to_halves", MASKED, "__byte_perm(word, 0x64646464, i ? 0x4341 : 0x4240)", ""),
        ("bytes_to_halves", OFFSET, "__half2(1152.0f, 1152.0f)", ""),
        ("bytes_to_halves", OFFSET, "__float2half2_rn(1152.0f)", ""),
        (
            "bytes_to_halves",
            f"bit_cast<__half2>(both) - {OFFSET}",
            "__floats2half2_rn(int(word >> 8 * i & 255) - 128, int(word << 8 - 8 * i >> 24) - 128)",
            "too slow",
        ),
    ],
)
def test_an_attempt(name, old, new, reason):
    assert attempt(name, (old, new)).reason == reason


def test_q5_0_is_ggmls():
    for case in catalogue.named("gemv_q5_0").cases({"kThreads": 128}):
        given = case.arguments
        weights = gguf.dequantize(
            given["W"].reshape(given["N"], -1), gguf.GGMLQuantizationType.Q5_0
        )
        np.testing.assert_array_equal(weights @ given["x"], given["y"].exact)


@pytest.mark.parametrize(
    ("blocks", "reason"),
    [("b = lane; b < blocks; b += 32", ""), ("b = 0; b < blocks && lane == 0; ++b", "too slow")],
)
def test_a_lane_may_take_whole_blocks_but_not_all_of_them(blocks, reason):
    loops = "b = 0; b < blocks; ++b)", f"{blocks}) for (int lane = 0; lane < 32; ++lane)"
    assert attempt("gemv_q5_0", loops).reason == reason
