"""Likely attempts at step 1's exercises."""

import pytest

from tests.course.exercises.attempts import attempt

OVERRUN = "access out of bounds"


@pytest.mark.parametrize(
    ("name", "old", "new", "reason"),
    [
        ("add_bias", "if (row >= rows || col >= cols) return;", "", OVERRUN),
        ("add_bias", "row >= rows || ", "", OVERRUN),
        ("add_bias", " || col >= cols", "", OVERRUN),
        ("add_bias", "bias[col]", "bias[row]", "wrong output"),
        ("add_bias", "] = x[", "] += x[", "wrong output"),
        ("add_bias", "kTile = 32", "kTile = 16", ""),
        ("gemm_nt", "B[col * K + k]", "B[k * N + col]", "wrong output"),
        ("saxpy", "if (i < n) ", "", OVERRUN),
        ("saxpy", "kEach = 8", "kEach = 1", ""),
        ("row_max", "-3.402823466e38f", "x[row * cols + lane]", OVERRUN),
        ("row_max", "-3.402823466e38f", "x[row * cols]", ""),
        ("row_max", "-3.402823466e38f", "-1000.0f", "wrong output"),
        ("column_sums", "if (col >= cols) return;", "", OVERRUN),
        ("column_sums", "kThreads = 128", "kThreads = 4", "too slow"),
    ],
)
def test_an_attempt(name, old, new, reason):
    assert attempt(name, (old, new)).reason == reason
