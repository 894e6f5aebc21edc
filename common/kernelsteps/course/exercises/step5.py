"""The exercises of step 5."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from kernelsteps.course.exercises import blocks
from kernelsteps.course.exercises.model import (
    Case,
    Constants,
    Exercise,
    Out,
    Workers,
    ceil_div,
    counted,
)
from kernelsteps.measure.hard_cases import around
from kernelsteps.sim.arrays import Array

_exercise = partial(Exercise, stage="step5_w4a8_compensation")


def _offset_rows(seed: int, rows: int, k: int, zeros: bool) -> tuple[Array, Array, Array]:
    """Unsigned codes, each row's `Row`, and the matrix that they stand for."""
    random, d = np.random.default_rng([seed, rows, k]), blocks.scales(seed, rows, 32, "f4")[:, 0]
    zero = random.integers(100, 156, (rows, 1), np.int32) * zeros
    q = zero + random.integers(-20 * zeros, 21, (rows, k))
    total = q.sum(1, keepdims=True).astype(np.int32)
    return q, blocks.structs(d, zero, total), blocks.values(d, q - zero)


def _zero_points(constants: Constants) -> Iterator[Case]:
    tile = constants["kTile"]
    for m, n, k, of_x, of_w, note in (
        (16, 16, 4, False, True, ", where only the weights have zero points"),
        (5, 19, 7, True, False, ", where only the tokens have zero points"),
        (19, 35, 45, True, True, ""),
        (1, 1, 1, True, True, ""),
        (3, 5, 4099, True, True, ", where sumi is too large to be exact as a float"),
        (*around(32)[1:], 8, True, True, ""),
    ):
        q_a, tokens, x = _offset_rows(0, m, k, of_x)
        q_w, weights, w = _offset_rows(1, n, k, of_w)
        inputs = {"sumi": (q_a @ q_w.T).astype(np.int32), "tokens": tokens, "weights": weights}
        arguments = {**inputs, "y": Out(x @ w.T), "M": m, "N": n, "K": k}
        grid = ceil_div(n, tile), ceil_div(m, tile)
        yield Case(f"M, N, K = {m}, {n}, {k}{note}", grid, (tile, tile), arguments)


def _one_token(weights: Array, matrix: Array, threads: int, loud: bool = False) -> Case:
    """The launch of a kernel with a warp for each row."""
    n, k = matrix.shape
    d, q = blocks.scales(2, 1, k), blocks.codes(3, 1, k, -127, 127)
    if loud:
        d[:], q[:] = 32, 125
    x, token = blocks.q8_1(d, q)
    arguments = {"W": weights, "x": x, "y": Out(matrix @ token[0]), "N": n, "K": k}
    label = f"N, K = {n}, {k}" + " and activations of 4000" * loud
    return Case(label, (ceil_div(32 * n, threads),), (threads,), arguments)


def _subtract_first(constants: Constants) -> Iterator[Case]:
    for n, k in ((24, 32), (7, 96), (1, 32), (3, 32 * around(8)[0]), (5, 33 * 32)):
        q = blocks.codes(1, n, k, 0, 15)
        q[: n // 3] |= 8  # rows with no negative weight
        yield _one_token(*blocks.q4_0(blocks.scales(0, n, k), q), constants["kThreads"])


def _loud_tokens(constants: Constants) -> Iterator[Case]:
    threads = constants["kThreads"]
    for m, n, k, loudest in (
        (6, 35, 64, 1000),
        (3, 5, 96, 4000),
        (3, 2, 160, 4000),
        (2, 1, 32, 125),
    ):
        d_a, q_a = blocks.scales(0, m, k), blocks.codes(1, m, k, -127, 127)
        d_a[1::3, -1], q_a[1::3, -1] = loudest // 125, 125
        x, tokens = blocks.q8_1(d_a, q_a)
        d_w, q_w = blocks.scales(2, n, k), blocks.codes(3, n, k, 0, 15)
        zero = blocks.codes(4, n, k, 6, 9)[..., :1]  # or Q4_0's formula would do
        weights = blocks.structs(d_w, (-zero * d_w).astype(np.float16), blocks.packed(q_w, 4))
        y = Out(tokens @ blocks.values(d_w, q_w - zero).T, bound=0.5)  # terms reach a million
        label = f"M, N, K = {m}, {n}, {k} and activations of {loudest}"
        arguments = {"x": x, "W": weights, "y": y, "N": n, "K": k}
        yield Case(label, (ceil_div(n, threads), m), (threads,), arguments)


def _two_bit_dot(constants: Constants) -> Iterator[Case]:
    for n, k in ((8, 32), (7, 96), (1, 33 * 32), (3, 64), (4, 8192)):
        d, q = blocks.scales(0, n, k, np.float32), blocks.codes(1, n, k, 0, 3)
        weights = blocks.structs(d, blocks.packed(q, 2))
        yield _one_token(weights, blocks.values(d, q - 2), constants["kThreads"], loud=k == 64)


EXERCISES = (
    _exercise(
        name="zero_points",
        kind="fill in",
        title="An offset on both sides",
        task="Many int8 formats have unsigned codes, and give each row a scale and a zero point: "
        "the code that stands for 0, as 8 does in Q4_0. Here the M tokens and the N rows of "
        "weights both do. An integer GEMM has multiplied the codes as they are, over all of K, "
        "into the M × N matrix `sumi`. Derive the compensation, and make `y` the true product, "
        "with a thread for each element.",
        hints=(
            "Write the sum over k of `(q_a - zero_a) * (q_w - zero_w)`, and multiply the brackets "
            "out. There are four terms.",
            "One is sumi, and two are a zero point times the other row's sum. The last is the same "
            "for every k, and there are K of them.",
            "Take `w.zero * a.sum` and `a.zero * w.sum` from sumi, and add `K * a.zero * w.zero`. "
            "Do all that in `int`, since the terms nearly cancel, and then apply both scales.",
        ),
        edits={
            """\
  if (m >= M || n >= N) return;

  const Row a = tokens[m], w = weights[n];
  const int compensation = K * a.zero * w.zero - w.zero * a.sum - a.zero * w.sum;
  y[m * N + n] = a.d * w.d * (sumi[m * N + n] + compensation);
""": "  // TODO: about four lines.\n"
        },
        cases=_zero_points,
        constants=("kTile",),
        most_steps=300,
    ),
    _exercise(
        name="subtract_first",
        kind="find the bug",
        title="No compensation needed",
        task="This kernel multiplies Q4_0 by one token in Q8_1. It takes the 8 off the codes "
        "first, so it needs no compensation term. It is exactly right for rows with no negative "
        "weight, and a little wrong for the others. There is one mistake.",
        hints=(
            "Which line does something different when a code is below 8?",
            "Work out `0x09090907 - 0x08080808` by hand. Its bytes should be 1, 1, 1 and -1.",
            "A byte that goes below zero borrows from its neighbour. `__vsub4(a, b)` subtracts "
            "each of the four bytes by itself.",
        ),
        edits={"__vsub4(codes, 0x08080808)": "codes - 0x08080808"},
        cases=_subtract_first,
        constants=("kThreads",),
    ),
    _exercise(
        name="loud_tokens",
        kind="find the bug",
        title="An infinity from nowhere",
        task="This kernel multiplies tokens in Q8_1 by weights in Q4_1, whose code q stands for "
        "`d * q + m`. The formula is right, and so are most of the results. But a few tokens have "
        "large activations. One line is to blame.",
        hints=(
            "Activations of 1000 make an s of 32,000, which fits a float16. What else could pass "
            "65,504?",
            "In which type is the product of two `__half`s worked out? And what becomes of s "
            "itself, with activations of 4000?",
            "Convert `w.m` to a float before you multiply, and get the sum from `a.sum()`.",
        ),
        edits={"float(w.m) * a.sum()": "w.m * a.s"},
        cases=_loud_tokens,
        constants=("kThreads",),
    ),
    _exercise(
        name="two_bit_dot",
        kind="make it fast",
        title="Weights of two bits",
        task="This kernel multiplies one token in Q8_1 by weights of two bits, in a format that "
        "the file describes. It is right, but it picks out, centres and multiplies every code by "
        "itself. Make `block_product` take four at a time.",
        hints=(
            "Which four codes does `w.words[0] & 0x03030303` leave, and which word of the "
            "activations do they belong to?",
            "`a.word(0)` and `a.word(1)` meet the lowest two bits of the bytes of `w.words[0]` and "
            "`w.words[1]`. The next two words meet the next two bits, and so on.",
            "`a.word(i)` goes into `__dp4a` with the `int` that `w.words[i % 2] >> (i / 2 * 2) & "
            "0x03030303` gives. Each code is then 2 too large, so compensate with `a.sum()`.",
        ),
        edits={
            """\
  for (int i = 0; i < 8; ++i) {
    const int codes = w.words[i % 2] >> (i / 2 * 2) & 0x03030303;
    sumi = __dp4a(codes, a.word(i), sumi);
  }
  return w.d * (float(a.d) * sumi - 2 * a.sum());
""": """\
  for (int i = 0; i < kBlockSize; ++i) sumi += (w.code(i) - 2) * a.codes[i];
  return w.d * float(a.d) * sumi;
"""
        },
        cases=_two_bit_dot,
        constants=("kThreads",),
        workers=Workers("load", 128),
        goals=(counted("instructions", ["instructions"], 3500),),
    ),
)
