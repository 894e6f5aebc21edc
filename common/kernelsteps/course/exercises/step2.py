"""The exercises of step 2."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from kernelsteps.course.exercises.model import (
    NO_CONFLICTS,
    Case,
    Constants,
    Exercise,
    Out,
    Workers,
    ceil_div,
    counted,
    sectors,
    whole,
)
from kernelsteps.measure.hard_cases import around

_exercise = partial(Exercise, stage="step2_tiled")
_WINDOW, _DIMS = 16, 16  # of moving_sum and of distances


def _moving_sum(constants: Constants) -> Iterator[Case]:
    threads = constants["kThreads"]
    for n in (300, 135, 5, 1024):
        x = whole(0, n, most=99)
        y = np.convolve(x, np.ones(_WINDOW))[_WINDOW - 1 :]
        yield Case(f"n = {n}", (ceil_div(n, threads),), (threads,), {"x": x, "y": Out(y), "n": n})


def _count_below(constants: Constants) -> Iterator[Case]:
    threads = constants["kThreads"]
    for n in (1, 50, 150, around(64)[-1], 256):
        x = whole(0, n, most=99)
        arguments = {"x": x, "counts": Out((x < x[:, None]).sum(1), np.int32), "n": n}
        yield Case(f"n = {n}", (ceil_div(n, threads),), (threads,), arguments)


def _transpose(constants: Constants) -> Iterator[Case]:
    tile = constants["kTile"]
    for rows, cols in ((35, 79), (40, 3), (1, 1), (64, 96)):
        x = whole(0, rows, cols, most=999)
        arguments = {"in": x, "out": Out(x.T), "rows": rows, "cols": cols}
        grid = ceil_div(cols, tile), ceil_div(rows, tile)
        yield Case(f"rows, cols = {rows}, {cols}", grid, (tile, tile), arguments)


def _distances(constants: Constants) -> Iterator[Case]:
    tile, threads = constants["kTile"], constants["kThreads"]
    for m, n in ((35, 79), (70, 3), (1, 1), (128, 128)):
        p, q = whole(0, _DIMS, m, most=99), whole(1, _DIMS, n, most=99)
        out = Out(np.abs(p[:, :, None] - q[:, None, :]).sum(0))
        arguments = {"p": p, "q": q, "out": out, "M": m, "N": n}
        grid = ceil_div(n, tile), ceil_div(m, tile)
        yield Case(f"M, N = {m}, {n}", grid, (threads,), arguments)


def _best_token(constants: Constants) -> Iterator[Case]:
    for rows, cols in ((16, 512), (5, 1001), (3, 40), (1, 1), (3, around(1024)[-1]), (2, 1024)):
        scores = whole(0, rows, cols, most=99) - 200  # so that a stray zero would win
        tokens = np.linspace(cols - 1, 0, rows).astype(np.int32)  # some in every warp
        scores[range(rows), tokens] = -50
        arguments = {"scores": scores, "tokens": Out(tokens, np.int32), "cols": cols}
        yield Case(f"rows, cols = {rows}, {cols}", (rows,), (constants["kThreads"],), arguments)


EXERCISES = (
    _exercise(
        name="moving_sum",
        kind="fill in",
        title="Sum a moving window",
        task="`y[i]` is the sum of the 16 elements of `x` from `x[i]` on, with zeros past the end. "
        "Neighbouring threads want nearly the same elements, so the block should fetch them once. "
        "The adding is written already. Fill the tile for it.",
        hints=(
            "`tile[i]` should hold `x[first + i]`. Are there as many threads as elements?",
            "Let thread `t` carry elements `t`, `t + kThreads` and so on, while they are in the "
            "tile. What must it store for one that is past the end of `x`?",
            "A zero: shared memory starts with arbitrary bits. And no thread may start adding "
            "until all have carried.",
        ),
        edits={
            """\
  for (int i = threadIdx.x; i < kTile; i += kThreads) {
    tile[i] = first + i < n ? x[first + i] : 0.0f;
  }
  __syncthreads();
""": "  // TODO: about four lines.\n"
        },
        cases=_moving_sum,
        diagnosis="read of unwritten shared memory",
        constants=("kThreads",),
        workers=Workers("store"),
        goals=(sectors(3 * 1024 // 8),),
    ),
    _exercise(
        name="distances",
        kind="make it fast",
        title="Distances between all pairs",
        task="`p` has M points and `q` has N, a column for each. The distance `out[m][n]` is the "
        "sum over `d` of `|p[d][m] - q[d][n]|`. The tiles are in shared memory, but a thread works "
        "out its 16 results one after another. Rewrite the part after the barrier, so that each "
        "value that a thread reads serves several of its sums.",
        hints=(
            "This is a matrix product with another operation in place of the multiplication. "
            "Which rung cut the reads of shared memory?",
            "Arrange the 256 threads as 16 × 16, and give each 4 points of `p`, 4 of `q`, and "
            "`float sums[4][4]`.",
            "Make the loop over `d` the outer one. In it, read 4 values of each tile into "
            "registers, and update all 16 sums. Store them, with a guard, after that loop.",
        ),
        edits={
            """\
  constexpr int kSide = 16, kEach = kTile / kSide;  // the threads form a square
  const int y = threadIdx.x / kSide, x = threadIdx.x % kSide;
  float sums[kEach][kEach] = {};
  for (int d = 0; d < kDims; ++d) {
    float a[kEach], b[kEach];
    for (int m = 0; m < kEach; ++m) a[m] = p_tile[d][y + m * kSide];
    for (int n = 0; n < kEach; ++n) b[n] = q_tile[d][x + n * kSide];
    for (int m = 0; m < kEach; ++m) {
      for (int n = 0; n < kEach; ++n) sums[m][n] += fabsf(a[m] - b[n]);
    }
  }
  for (int m = 0; m < kEach; ++m) {
    for (int n = 0; n < kEach; ++n) {
      const size_t row = top + y + m * kSide, col = left + x + n * kSide;
      if (row < M && col < N) out[row * N + col] = sums[m][n];
    }
  }
""": """\
  for (int i = threadIdx.x; i < kTile * kTile; i += kThreads) {
    const int m = i / kTile, n = i % kTile;
    if (top + m >= M || left + n >= N) continue;
    float sum = 0.0f;
    for (int d = 0; d < kDims; ++d) sum += fabsf(p_tile[d][m] - q_tile[d][n]);
    out[(top + m) * N + left + n] = sum;
  }
"""
        },
        cases=_distances,
        constants=("kTile", "kThreads"),
        workers=Workers("store", 128),
        goals=(
            # Sums of 2 x 8 a thread are enough, which is 10 reads for 16.
            counted("reads of shared memory", ["shared_load_requests"], 128 * 128 // 32 * 10),
            counted("sectors read", ["global_load_sectors"], 4 * 2 * _DIMS * 64 // 8, "sectors"),
        ),
    ),
    _exercise(
        name="transpose",
        kind="make it fast",
        title="Transpose a matrix",
        task="This kernel turns each tile round in shared memory, so that both its loads and its "
        "stores are coalesced. But it has only moved the trouble to the banks. Get rid of the "
        "conflicts, and move no more sectors than it does now.",
        hints=(
            "The lanes of a warp differ in `x`. In which bank is `tile[x][0]`, for each of them?",
            "If you swap the indices, the conflict only moves to the other line. Change where the "
            "rows start instead.",
            "Pad the rows, so that each starts one bank further on than the last.",
        ),
        edits={"[kTile + 1]": "[kTile]"},
        cases=_transpose,
        constants=("kTile",),
        workers=Workers("store", 256),
        goals=(NO_CONFLICTS, sectors(2 * 64 * 96 // 8)),
    ),
    _exercise(
        name="count_below",
        kind="find the bug",
        title="Two buffers and one barrier",
        task="For each element of `x`, this kernel counts the elements that are smaller. It takes "
        "them a tile at a time, with double buffering, so one barrier a step should be enough. "
        "There is one mistake. Mend it without adding a barrier.",
        hints=(
            "The lesson proves that one barrier is enough. What does that proof assume?",
            "Write down `first` and `buffer` for the first three steps.",
            "`first` counts elements, and it is the steps that must take turns.",
        ),
        edits={"first / kThreads % 2": "first % 2"},
        cases=_count_below,
        diagnosis="data race",
        constants=("kThreads",),
        # Each of 8 warps takes 4 steps, and a barrier before the loop would be fair.
        goals=(
            counted("barriers that warps pass", ["barrier_instructions"], 8 * 5, "pipeline"),
            sectors(400),  # twice what it needs. Going round the tiles takes over 2,000
        ),
    ),
    _exercise(
        name="best_token",
        kind="fill in",
        title="Pick the next token",
        task="A model has given each token a score, and a block must find the column of the "
        "largest in its row. No two are tied for it. Each thread has found the best of its own "
        "share, and `warp_best` is written for you. Leave the whole block's best in thread 0.",
        hints=(
            "`warp_best` leaves one candidate for each warp, and a shuffle cannot leave its warp.",
            "Declare `__shared__ Candidate of_warp[kWarps]`, and let one lane of each warp write "
            "to it.",
            "After a barrier, call `warp_best` again. There are only 8 candidates for 32 lanes, "
            "but it does no harm if several lanes take the same one.",
        ),
        edits={
            """\
  __shared__ Candidate of_warp[kWarps];
  best = warp_best(best);
  if (lane_index() == 0) of_warp[threadIdx.x / kWarpSize] = best;
  __syncthreads();
  best = warp_best(of_warp[lane_index() % kWarps]);
""": "  // TODO: about five lines.\n"
        },
        cases=_best_token,
        constants=("kThreads",),
        workers=Workers("load", 128),
        goals=(sectors(400),),  # the scores are 256, so there is no second pass over them
    ),
)
