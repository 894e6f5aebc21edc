"""Likely attempts at step 3's exercises."""

import pytest

from tests.course.exercises.attempts import attempt

OVERRUN, WRONG, SLOW = "access out of bounds", "wrong output", "too slow"
SWIZZLE = "chunk ^ (row / 2 % 4)"


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "old", "new", "reason"),
    [
        ("linear_relu", "row < M && ", "", OVERRUN),
        ("linear_relu", " && col < N", "", OVERRUN),
        ("linear_relu", "col < N)", "col - i % 2 < N)", OVERRUN),
        ("linear_relu", "sums[i] +", "sums[i / 2 + i % 2 * 2] +", WRONG),
        ("linear_relu", "bias[col]", "bias[col - left]", WRONG),
        ("linear_relu", "fmaxf(sums[i] + bias[col], 0.0f)", "sums[i] + bias[col]", WRONG),
        ("linear_relu", " + bias[col], 0.0f)", ", 0.0f) + bias[col]", WRONG),
        ("fragment_totals", " && row < M", "", OVERRUN),
        ("fragment_totals", "total, 2)", "total, 4)", WRONG),
        (
            "fragment_totals",
            "sums[2 * part] + sums[2 * part + 1]",
            "sums[part] + sums[part + 2]",
            WRONG,
        ),
        ("fragment_totals", "__shfl_xor_sync", "__shfl_down_sync", ""),
        ("gram_matrix", "words[0], words[2]", "words[0], words[1]", WRONG),
        ("gram_matrix", "[lane % 16][lane / 16]", "[lane / 2][lane % 2]", WRONG),
        ("int8_scores", "chunk ^ (row % 8)", "chunk", SLOW),
        ("int8_scores", "at(row, chunk) =", "chunks[row][chunk ^ (row % 8)] =", ""),
        ("short_rows", SWIZZLE, "chunk ^ (row % 8)", OVERRUN),
        ("short_rows", SWIZZLE, "chunk ^ (row % 4)", SLOW),
        ("short_rows", SWIZZLE, "(chunk + row / 2) % 4", ""),
    ],
)
def test_an_attempt(name, old, new, reason):
    assert attempt(name, (old, new)).reason == reason


def test_padding_short_rows_moves_the_conflicts_to_the_copy():
    outcome = attempt("short_rows", (SWIZZLE, "chunk"), ("chunks[16][4]", "chunks[16][5]"))
    assert outcome.reason == SLOW
    assert "a_tile.load" in outcome.evidence or "at(row, chunk) =" in outcome.evidence


def test_a_gram_matrix_may_not_load_b_by_itself():
    load = "uint32_t b[4]; ldmatrix_x4(b, &tile[lane / 16 * 8 + lane % 8][lane / 8 % 2]);"
    changes = ("words[0], words[2]", "b[0], b[1]"), ("words[1], words[3]", "b[2], b[3]")
    assert (
        attempt("gram_matrix", ("uint32_t words", f"{load} uint32_t words"), *changes).reason
        == SLOW
    )
