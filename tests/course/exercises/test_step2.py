"""Likely attempts at step 2's exercises."""

import pytest

from tests.course.exercises.attempts import attempt

OVERRUN, UNWRITTEN = "access out of bounds", "read of unwritten shared memory"
RACE, WRONG, SLOW = "data race", "wrong output", "too slow"
CARRY = "tile[i] = first + i < n ? x[first + i] : 0.0f;"
SECOND_STAGE = "best = warp_best(of_warp[lane_index() % kWarps]);"


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "old", "new", "reason"),
    [
        ("moving_sum", CARRY, "tile[i] = x[first + i];", OVERRUN),
        ("moving_sum", CARRY, "if (first + i < n) tile[i] = x[first + i];", UNWRITTEN),
        ("moving_sum", "i < kTile", "i < kThreads", UNWRITTEN),
        ("moving_sum", "__syncthreads();", "", RACE),
        ("moving_sum", "__syncthreads();", "__syncwarp();", RACE),
        (
            "moving_sum",
            "  for (int i",
            "  if (first + threadIdx.x >= n) return;\n  for (int i",
            UNWRITTEN,
        ),
        ("moving_sum", "kThreads = 128", "kThreads = 32", ""),
        ("count_below", "first / kThreads % 2", "blockIdx.x % 2", RACE),
        ("count_below", "first / kThreads % 2;", "0;\n__syncthreads();", SLOW),
        ("count_below", "first / kThreads % 2", "first / kThreads", OVERRUN),
        ("count_below", "first / kThreads % 2", "1 - (first / kThreads & 1)", ""),
        ("count_below", "tiles[buffer][j]", "x[first + j]", SLOW),
        ("transpose", "kTile + 1", "kTile + 2", SLOW),
        ("transpose", "[kTile][kTile + 1]", "[kTile + 1][kTile]", SLOW),
        ("transpose", "tile[x][y]", "tile[y][x]", UNWRITTEN),
        ("transpose", "if (left + y < cols && top + x < rows)", "", UNWRITTEN),
        ("distances", "row < M && ", "", OVERRUN),
        ("distances", " && col < N", "", RACE),
        ("distances", "q_tile[d][x + n * kSide]", "q_tile[d][x * kEach + n]", WRONG),
        ("best_token", "__syncthreads();", "", RACE),
        (
            "best_token",
            SECOND_STAGE,
            f"if (threadIdx.x < kWarps) {SECOND_STAGE}",
            "failed assertion",
        ),
        (
            "best_token",
            SECOND_STAGE,
            "for (int i = 0; i < cols && threadIdx.x == 0; ++i)"
            " if (row[i] > best.score) best = {row[i], i};",
            SLOW,
        ),
        ("best_token", "lane_index() % kWarps", "lane_index()", OVERRUN),
        ("best_token", "if (lane_index() == 0)", "if (threadIdx.x == 0)", UNWRITTEN),
        ("best_token", "  best = warp_best(best);", "", WRONG),
        ("best_token", "of_warp[lane_index() % kWarps]", "of_warp[lane_index() % 4]", WRONG),
        (
            "best_token",
            "of_warp[lane_index() % kWarps]",
            "lane_index() < kWarps ? of_warp[lane_index()] : Candidate{}",
            WRONG,
        ),
        (
            "best_token",
            SECOND_STAGE,
            "for (Candidate one : of_warp) if (one.score > best.score) best = one;",
            "",
        ),
    ],
)
def test_an_attempt(name, old, new, reason):
    assert attempt(name, (old, new)).reason == reason


def test_a_transpose_may_shuffle_its_rows_in_place_of_padding_them():
    changes = ("kTile + 1", "kTile"), ("[y][x]", "[y][x ^ y]"), ("[x][y]", "[x][x ^ y]")
    assert attempt("transpose", *changes).state == "passed"


def test_a_transpose_without_its_tile_moves_too_many_sectors():
    assert attempt("transpose", ("tile[x][y]", "in[(top + x) * cols + left + y]")).reason == SLOW


def test_a_threads_points_may_be_neighbours():
    changes = ("y + m * kSide", "y * kEach + m"), ("x + n * kSide", "x * kEach + n")
    assert attempt("distances", *changes).state == "passed"


def test_smaller_tiles_of_sums_are_too_slow():
    changes = ("kThreads = 256", "kThreads = 1024"), ("kSide = 16", "kSide = 32")
    assert attempt("distances", *changes).reason == SLOW
