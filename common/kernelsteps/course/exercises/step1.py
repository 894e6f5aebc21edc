"""The exercises of step 1."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from kernelsteps.course.exercises.model import (
    Case,
    Constants,
    Exercise,
    Out,
    Workers,
    ceil_div,
    normal,
    sectors,
    whole,
)
from kernelsteps.measure.hard_cases import around

_exercise = partial(Exercise, stage="step1_fp32_gemm")


def _add_bias(constants: Constants) -> Iterator[Case]:
    tile = constants["kTile"]
    for rows, cols in ((32, 64), (35, 79), (79, 3), (1, 1), (160, 136)):
        x, bias = whole(0, rows, cols, most=99), whole(1, cols, most=99)
        grid = ceil_div(cols, tile), ceil_div(rows, tile)
        arguments = {"x": x, "bias": bias, "y": Out(x + bias), "rows": rows, "cols": cols}
        yield Case(f"rows, cols = {rows}, {cols}", grid, (tile, tile), arguments)


def _gemm_nt(constants: Constants) -> Iterator[Case]:
    tile = constants["kTile"]
    longer = [(3, 5, k) for k in around(32)]
    for m, n, k in ((32, 32, 32), (20, 19, 45), (35, 79, 19), (40, 3, 50), (1, 1, 1), *longer):
        a, b = whole(0, m, k, most=99), whole(1, n, k, most=99)
        arguments = {"A": a, "B": b, "C": Out(a @ b.T), "M": m, "N": n, "K": k}
        grid = ceil_div(n, tile), ceil_div(m, tile)
        yield Case(f"M, N, K = {m}, {n}, {k}", grid, (tile, tile), arguments)


def _saxpy(constants: Constants) -> Iterator[Case]:
    threads = constants["kThreads"]
    for n in (1, 100, 2500, around(1024)[-1], 4096):
        x, y = whole(0, n, most=99), whole(1, n, most=99)
        arguments = {"a": 3.0, "x": x, "y": Out(3 * x + y, start=y), "n": n}
        yield Case(f"n = {n}", (ceil_div(n, 1024),), (threads,), arguments)


def _column_sums(constants: Constants) -> Iterator[Case]:
    for rows, cols in ((1, 1), (35, 79), (3, 300), (around(64)[-1], 5), (128, 256)):
        x = whole(0, rows, cols)
        arguments = {"x": x, "sums": Out(x.sum(0)), "rows": rows, "cols": cols}
        grid, block = (ceil_div(cols, constants["kColumns"]),), (constants["kThreads"],)
        yield Case(f"rows, cols = {rows}, {cols}", grid, block, arguments)


def _row_max(constants: Constants) -> Iterator[Case]:
    threads = constants["kThreads"]
    longer = [(6, cols, 1) for cols in around(256)[1:]]
    for rows, cols, size in ((9, 100, 1e4), (4, 32, 1e37), (5, 7, 1), (1, 1, 1), *longer):
        x = normal(0, rows, cols)
        x[1::2] = (x[1::2] - 10) * size  # rows with nothing above zero
        x[2::4, -1] = 9  # and rows whose last element wins
        arguments = {"x": x, "largest": Out(np.max(x, 1)), "rows": rows, "cols": cols}
        grid = (ceil_div(32 * rows, threads),)
        yield Case(f"rows, cols = {rows}, {cols}", grid, (threads,), arguments)


EXERCISES = (
    _exercise(
        name="add_bias",
        kind="fill in",
        title="Add a vector to every row",
        task="Make `y[row][col] = x[row][col] + bias[col]`, with one thread for each element. The "
        "matrices are row-major. A block has `kTile` × `kTile` threads, and the grid's `x` counts "
        "tiles across. Keep the accesses coalesced.",
        hints=(
            "Start as `gemm_coalesced` does: a thread's column comes from the `x` of `blockIdx` "
            "and `threadIdx`, and its row from their `y`.",
            "The last tiles hang over both edges, so the guard has two conditions.",
            "Element `(row, col)` of either matrix is at `row * cols + col`.",
        ),
        edits={
            """\
  const size_t row = blockIdx.y * kTile + threadIdx.y;
  const size_t col = blockIdx.x * kTile + threadIdx.x;
  if (row >= rows || col >= cols) return;
  y[row * cols + col] = x[row * cols + col] + bias[col];
""": "  // TODO: about four lines.\n"
        },
        cases=_add_bias,
        constants=("kTile",),
        most_steps=200,
        goals=(sectors(3 * 160 * 136 // 8),),
    ),
    _exercise(
        name="gemm_nt",
        kind="find the bug",
        title="A product that passed its tests",
        task="This kernel computes `C = A @ B.T`, where A is M × K and B is stored as N × K. Its "
        "author tested it on square matrices, and it was right every time. It has one mistake.",
        hints=(
            "In a square matrix, one size can stand in for another unnoticed.",
            "For each of the three matrices, how long is a stored row?",
            "A row of B has K elements.",
        ),
        edits={"B[col * K + k]": "B[col * N + k]"},
        cases=_gemm_nt,
        constants=("kTile",),
    ),
    _exercise(
        name="saxpy",
        kind="make it fast",
        title="Eight elements for each thread",
        task="This kernel computes `y = a * x + y`, and each block takes 1024 elements. It is "
        "right, but it moves eight times the sectors that it must. Keep the work of each block, "
        "and change which thread does what.",
        hints=(
            "Look at one request, and not at one thread: in round 0, which elements do lanes 0, 1 "
            "and 2 take?",
            "In each round, neighbouring threads should take neighbouring elements.",
            "Then round 1 must start where round 0 ended, `kThreads` elements further on.",
        ),
        edits={"round * kThreads + threadIdx.x": "threadIdx.x * kEach + round"},
        cases=_saxpy,
        constants=("kThreads",),
        workers=Workers("store"),
        goals=(sectors(3 * 4096 // 8),),
    ),
    _exercise(
        name="row_max",
        kind="find the bug",
        title="The largest of each row",
        task="A warp finds the largest element of each row of `x`. The simulator has no complaint, "
        "and yet some of the results are wrong. There is one mistake.",
        hints=(
            "The wrong results all have the same value. Where could that come from?",
            "What does this kernel give for a row of -3, -1 and -2?",
            "See how `softmax_warp` starts its search.",
        ),
        edits={"own = -3.402823466e38f": "own = 0.0f"},
        cases=_row_max,
        constants=("kThreads",),
    ),
    _exercise(
        name="column_sums",
        kind="make it fast",
        title="Sum the columns",
        task="Each block adds up `kColumns` columns of a row-major matrix, with a warp for each. "
        "The sums are right, but it fetches every sector eight times. Make it once. The launch "
        "follows `kThreads` and `kColumns`, so you may change those too.",
        hints=(
            "Look at one request: how far apart are the addresses of neighbouring lanes?",
            "In memory, the neighbours of an element are in the columns beside it.",
            "Give each thread a whole column, with `kColumns = kThreads`. Then no lane needs "
            "another's sum.",
        ),
        edits={
            "kColumns = kThreads;": "kColumns = kThreads / kWarpSize;",
            "  const int col = blockIdx.x * kColumns + threadIdx.x;": """\
  const int lane = threadIdx.x % kWarpSize;
  const int col = blockIdx.x * kColumns + threadIdx.x / kWarpSize;""",
            "row = 0; row < rows; ++row": "row = lane; row < rows; row += kWarpSize",
            "  sums[col] = sum;": "  sum = warp_sum(sum);\n  if (lane == 0) sums[col] = sum;",
        },
        cases=_column_sums,
        constants=("kThreads", "kColumns"),
        workers=Workers("load", 64),
        goals=(sectors((128 + 1) * 256 // 8),),
    ),
)
