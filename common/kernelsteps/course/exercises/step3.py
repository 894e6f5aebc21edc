"""The exercises of step 3."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from kernelsteps.course.exercises.goals import at_least, on_tensor_cores
from kernelsteps.course.exercises.model import (
    NO_CONFLICTS,
    Case,
    Constants,
    Exercise,
    Goal,
    Out,
    ceil_div,
    counted,
    whole,
)
from kernelsteps.sim.arrays import Array

_exercise = partial(Exercise, stage="step3_tensor_core")
_WARP = (32,)  # every block here


def _product(a: Array, b: Array) -> Array:
    return a.astype(np.float64) @ b.astype(np.float64).T


def _linear_relu(_: Constants) -> Iterator[Case]:
    for m, n in ((16, 8), (27, 13), (3, 20), (1, 1), (32, 24)):
        a, b = whole(0, m, 16, dtype=np.float16), whole(1, n, 16, dtype=np.float16)
        bias = whole(2, n, most=20) + 20  # so that most results are positive, and say something
        c = Out(np.maximum(_product(a, b) + bias, 0))
        arguments = {"A": a, "B": b, "bias": bias, "C": c, "M": m, "N": n}
        yield Case(f"M, N = {m}, {n}", (ceil_div(n, 8), ceil_div(m, 16)), _WARP, arguments)


def _fragment_totals(_: Constants) -> Iterator[Case]:
    for m in (16, 5, 1, 43):
        a, b = whole(0, m, 16, dtype=np.float16), whole(1, 8, 16, dtype=np.float16)
        arguments = {"A": a, "B": b, "totals": Out(_product(a, b).sum(1)), "M": m}
        yield Case(f"M = {m}", (ceil_div(m, 16),), _WARP, arguments)


def _gram_matrix(_: Constants) -> Iterator[Case]:
    for rows, chunks in ((16, 1), (11, 5), (1, 2), (16, 8)):  # one chunk gives the clearest map
        x = whole(0, rows, 8 * chunks, dtype=np.float16, most=30)
        arguments = {"x": x, "C": Out(_product(x, x)), "rows": rows, "chunks": chunks}
        yield Case(f"rows = {rows} and chunks = {chunks}", (1,), _WARP, arguments)


def _one_step(k: int, element: DTypeLike, sums: DTypeLike) -> Iterator[Case]:
    """Products whose K fits one tile."""
    for m, n in ((12, 16), (35, 19), (1, 1), (32, 32)):
        a, b = whole(0, m, k, dtype=element, most=127), whole(1, n, k, dtype=element, most=127)
        arguments = {"A": a, "B": b, "C": Out(_product(a, b), sums), "M": m, "N": n}
        yield Case(f"M, N = {m}, {n}", (ceil_div(n, 16), ceil_div(m, 16)), _WARP, arguments)


def _through_tiles(k: int) -> tuple[Goal, ...]:
    """For the last case of `_one_step`. Going round the tiles would avoid their conflicts too."""
    reads = at_least("reads of shared memory", "shared_load_requests", 16)
    return reads, *on_tensor_cores(32, 32, k, other_flops=32 * 32 * 8)


EXERCISES = (
    _exercise(
        name="linear_relu",
        kind="fill in",
        title="Write an epilogue",
        task="A is M × 16 and B is stored as N × 16. Each block is one warp, and its `mma` has "
        "left a 16 × 8 fragment of `A @ B.T` in `sums`. Add `bias[col]` to each sum, turn negative "
        "results into zero (which is called ReLU), and store them in C, which is M × N.",
        hints=(
            "Look at the lesson's picture of C. Which four elements does lane 5 hold?",
            "`sums[0]` and `sums[1]` are neighbours in row `lane / 4` of the fragment, and the "
            "other two lie eight rows below them.",
            "`sums[i]` is in row `top + lane / 4 + i / 2 * 8` and column "
            "`left + lane % 4 * 2 + i % 2`. Guard each of the four by itself.",
        ),
        edits={
            """\
  for (int i = 0; i < 4; ++i) {
    const int row = top + lane / 4 + i / 2 * 8, col = left + lane % 4 * 2 + i % 2;
    if (row < M && col < N) C[row * N + col] = fmaxf(sums[i] + bias[col], 0.0f);
  }
""": "  // TODO: about four lines.\n"
        },
        cases=_linear_relu,
        goals=on_tensor_cores(32, 24, 16, other_flops=8 * 32 * 24),
    ),
    _exercise(
        name="fragment_totals",
        kind="fill in",
        title="Add up a fragment's rows",
        task="A is M × 16 and B is stored as 8 × 16. Each block is one warp, and its `mma` has "
        "left 16 rows of `A @ B.T` in `sums`. Store the total of each row in `totals`, without "
        "using shared memory. The softmax of step 6 is built on this.",
        hints=(
            "In the lesson's picture of C, which lanes hold row 3? Which other row do they hold?",
            "A lane can add its own two elements of a row. The other six are in the lanes whose "
            "numbers differ from its own in the lowest two bits.",
            "Do the rounds of `warp_sum` with bits 1 and 2 only, for `sums[0] + sums[1]` and "
            "again for `sums[2] + sums[3]`. Shuffle first, and guard afterwards.",
        ),
        edits={
            """\
  for (int part = 0; part < 2; ++part) {
    float total = sums[2 * part] + sums[2 * part + 1];
    total += __shfl_xor_sync(0xffffffff, total, 1);
    total += __shfl_xor_sync(0xffffffff, total, 2);
    const int row = top + lane / 4 + 8 * part;
    if (lane % 4 == 0 && row < M) totals[row] = total;
  }
""": "  // TODO: about seven lines.\n"
        },
        cases=_fragment_totals,
        goals=(
            counted("writes to shared memory", ["shared_store_requests"], 0),
            *on_tensor_cores(43, 8, 16, other_flops=80 * 48),
        ),
    ),
    _exercise(
        name="gram_matrix",
        kind="find the bug",
        title="One load for both operands",
        task="This kernel computes `C = x @ x.T`, for up to 16 rows. Since A and B are the same "
        "matrix, one `ldmatrix` can load both. Its author took the lines from `gemm_mma`, and one "
        "thing there does not carry over. Mend it without a second load.",
        hints=(
            "With one chunk, the second half of K is zeros, and so is half of C. Which words does "
            "that half get as its B?",
            "Lanes 0 to 7 point at the rows of `words[0]`, lanes 8 to 15 at those of `words[1]`, "
            "and so on. Write down the rows and the chunk of each word.",
            "The last two arguments of `mma` must be the first and the second chunk of the same "
            "eight rows.",
        ),
        edits={
            "words[0], words[2]": "words[0], words[1]",
            "words[1], words[3]": "words[2], words[3]",
        },
        cases=_gram_matrix,
        goals=(
            counted("reads of shared memory", ["shared_load_requests"], 8 // 2),
            counted("reads of global memory", ["global_load_requests"], 8),
            *on_tensor_cores(16, 16, 64, other_flops=16 * 16 * 8),
        ),
    ),
    _exercise(
        name="int8_scores",
        kind="find the bug",
        title="Right along the diagonals",
        task="This kernel computes `C = A @ B.T`, where each row of A and of B is 128 int8s, or "
        "eight chunks. Each block is one warp. It was right until its author swizzled the tiles. "
        "Mend it, and keep it free of bank conflicts.",
        hints=(
            "For which pairs of a row of A and a row of B is the result right? Where does the "
            "kernel treat just those rows alike?",
            "Follow chunk 2 of row 3. Where is it written, and where is it looked for?",
            "Every access to a swizzled tile must go through `at`.",
        ),
        edits={"at(row, chunk) =": "chunks[row][chunk] ="},
        cases=lambda _: _one_step(128, np.int8, np.int32),
        goals=(NO_CONFLICTS, *_through_tiles(128)),
    ),
    _exercise(
        name="short_rows",
        kind="make it fast",
        title="A swizzle for shorter rows",
        task="This kernel computes `C = A @ B.T`, where each row of A and of B is 32 float16s. "
        "That is 64 bytes, or only four chunks, so the lesson's swizzle does not fit. Find one "
        "that does, and get rid of the bank conflicts. Only `at` has to change.",
        hints=(
            "An `ldmatrix` reads the same chunk of rows 0 to 7. Which of those rows start in the "
            "same bank?",
            "Rows 0, 2, 4 and 6 meet, and so do rows 1, 3, 5 and 7. Each four must keep that chunk "
            "in four different places.",
            "Take the exclusive or of `chunk` with a number from 0 to 3 that goes up by one for "
            "every two rows.",
        ),
        edits={"chunk ^ (row / 2 % 4)": "chunk"},
        cases=lambda _: _one_step(32, np.float16, np.float32),
        goals=(NO_CONFLICTS, *_through_tiles(32)),
    ),
)
