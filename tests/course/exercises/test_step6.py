"""Likely attempts at step 6's exercises."""

import pytest

from tests.course.exercises.attempts import attempt

OVERRUN, WRONG, SLOW = "access out of bounds", "wrong output", "too slow"
BEGIN = "max(top - window + 1, 0) / kTile * kTile"
TWO_PASSES = """
  for (int key = lane; key < keys; key += 32) row_max = fmaxf(row_max, scores[query * keys + key]);
  for (int key"""


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "old", "new", "reason"),
    [
        ("online_average", "if (query >= queries) return;", "", OVERRUN),
        ("online_average", "row_sum * rescale_factor", "row_sum", WRONG),
        ("online_average", "weighted * rescale_factor", "weighted", WRONG),
        ("online_average", "expf(row_max - warp_max(row_max))", "1", WRONG),
        ("online_average", "fmaxf(before, score)", "0", WRONG),
        ("online_average", "fmaxf(before, score)", "fmaxf(fmaxf(before, score), 0)", WRONG),
        ("online_average", "\n  for (int key", TWO_PASSES, SLOW),
        ("left_padding", " && key < keys", "", OVERRUN),
        ("left_padding", "row_max == -kInfinity ? 0 : row_max", "fmaxf(row_max, 0)", WRONG),
        ("left_padding", "row_max == -kInfinity ? 0 : row_max", "fmaxf(row_max, -1e30f)", ""),
        ("left_padding", ": -kInfinity;", ": -1000.0f;", WRONG),
        ("sliding_window", BEGIN, "0", SLOW),
        ("sliding_window", "min(top + kTile, length)", "length", SLOW),
        ("sliding_window", "min(top + kTile, length)", "top", WRONG),
        ("sliding_window", "window + 1, 0", "window + 2, 0", WRONG),
        ("sliding_window", BEGIN, "top - window + 1", OVERRUN),
        ("sliding_window", BEGIN, "max(top - window + 1, 0)", ""),
        ("sliding_window", BEGIN, "max(top / kTile - window / kTile - 1, 0) * kTile", ""),
        ("join_parts", "fmaxf(row_max, part_lse[part])", "0", WRONG),
        ("join_parts", "fmaxf(row_max, part_lse[part])", "part_lse[0]", WRONG),
        ("join_parts", "row_max = -kInfinity", "row_max = 0", WRONG),
        ("join_parts", "row_max + logf(row_sum)", "logf(row_sum)", WRONG),
    ],
)
def test_an_attempt(name, old, new, reason):
    assert attempt(name, (old, new)).reason == reason
