"""Likely attempts at step 1's exercises."""

import pytest

from tests.course.exercises.attempts import attempt

OVERRUN = "access out of bounds"


@pytest.mark.thorough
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
        ("saxpy", "kEach = 8", "kEach = 1", "wrong output"),
        ("row_max", "-3.402823466e38f", "-1e9f", "wrong output"),
        ("row_max", "-3.402823466e38f", "-3.4e38f", ""),
        ("row_max", "-3.402823466e38f", "-INFINITY", ""),
        ("row_max", "-3.402823466e38f", "FLT_MIN", "wrong output"),
        ("row_max", "-3.402823466e38f", "x[row * cols + lane]", OVERRUN),
        ("row_max", "-3.402823466e38f", "x[row * cols]", ""),
        ("row_max", "-3.402823466e38f", "-1000.0f", "wrong output"),
        ("column_sums", "if (col >= cols) return;", "", OVERRUN),
        ("column_sums", "kThreads = 128", "kThreads = 4", "too slow"),
    ],
)
def test_an_attempt(name, old, new, reason):
    assert attempt(name, (old, new)).reason == reason


def test_lanes_that_go_down_a_column_add_the_bias_too_slowly():
    changes = (
        ("y * kTile + threadIdx.y", "y * kTile + threadIdx.x"),
        ("x * kTile + threadIdx.x", "x * kTile + threadIdx.y"),
    )
    assert attempt("add_bias", *changes).reason == "too slow"


def test_a_guard_on_the_flat_index_does_some_elements_twice():
    guard = "row >= rows || col >= cols", "row * cols + col >= rows * cols"
    assert attempt("add_bias", guard, ("bias[col]", "bias[col % cols]")).reason == "too slow"
