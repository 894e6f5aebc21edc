"""The exercises of step 4."""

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
    normal,
    whole,
)
from kernelsteps.measure.hard_cases import around

_exercise = partial(Exercise, stage="step4_quant_w4a16")


def _gemv_q5_0(constants: Constants) -> Iterator[Case]:
    threads = constants["kThreads"]
    for n, k in ((8, 32), (7, 96), (1, 32), (2, 32 * around(32)[1]), (5, 33 * 32)):
        d, q, x = blocks.scales(0, n, k), blocks.codes(1, n, k, 0, 31), whole(2, k)
        high = np.packbits(q >> 4, -1, bitorder="little")
        weights = blocks.structs(d, high, blocks.packed(q & 15, 4))
        arguments = {"W": weights, "x": x, "y": Out(blocks.values(d, q - 16) @ x), "N": n, "K": k}
        yield Case(f"N, K = {n}, {k}", (ceil_div(32 * n, threads),), (threads,), arguments)


def _embed_q4_0(constants: Constants) -> Iterator[Case]:
    for count, k in ((8, 64), (1, 32), (4, 96), (5, 160), (2, 32 * around(4)[-1])):
        table, rows = blocks.q4_0(blocks.scales(0, 11, k), blocks.codes(1, 11, k, 0, 15))
        tokens = (np.arange(count, dtype=np.int32) * 7 + 3) % 11
        arguments = {"table": table, "tokens": tokens, "x": Out(rows[tokens]), "K": k}
        yield Case(f"M, K = {count}, {k}", (count,), (constants["kThreads"],), arguments)


def _row_squares(constants: Constants) -> Iterator[Case]:
    threads = constants["kThreads"]
    for n, k in ((4, 256), (7, 96), (1, 32), (2, 32 * around(32)[1]), (5, 33 * 32)):
        weights, rows = blocks.q4_0(blocks.scales(0, n, k), blocks.codes(1, n, k, 0, 15))
        arguments = {"W": weights, "squares": Out((rows**2).sum(1)), "N": n, "K": k}
        yield Case(f"N, K = {n}, {k}", (ceil_div(32 * n, threads),), (threads,), arguments)


def _bytes_to_halves(constants: Constants) -> Iterator[Case]:
    for n, k in ((3, 64), (1, 8), (5, 328), (4, 4096)):
        d = normal(0, n, 1, dtype=np.float16)
        q = np.random.default_rng(k).integers(0, 256, (n, k))
        repacked = q.reshape(n, -1, 4)[..., [0, 2, 1, 3]].reshape(n, k).astype(np.uint8)
        weights = Out(blocks.values(d, q - 128).astype(np.float16), np.float16)
        arguments = {"codes": repacked, "scales": d, "weights": weights, "groups": k // 8}
        yield Case(f"N, K = {n}, {k}", (n,), (constants["kThreads"],), arguments)


EXERCISES = (
    _exercise(
        name="gemv_q5_0",
        kind="fill in",
        title="Multiply by a format that you have not met",
        task="ggml's Q5_0 has codes of five bits, and the struct in the file says where they are. "
        "Compute `y = W @ x` for one token, a matrix-vector product or GEMV, and decode as you go. "
        "W is N × K, in row-major blocks of 32 weights. Each lane must sum its part of a row.",
        hints=(
            "A block has as many weights as a warp has lanes. So let the warp walk along the row's "
            "blocks, and each lane take its own weight of each.",
            "Bit `n` of a byte is `byte >> n & 1`, and the top bit of a code is worth 16.",
            "In block `W[row * blocks + b]`, the lane's code is `low[lane]` plus 16 times bit "
            "`lane % 8` of `high[lane / 8]`. Its weight meets `x[b * kBlockSize + lane]`.",
        ),
        edits={
            """\
  for (int b = 0; b < blocks; ++b) {
    const Q5_0& block = W[row * blocks + b];
    const int top = block.high[lane / 8] >> (lane % 8) & 1;
    const int code = top << 4 | block.low[lane];
    sum += float(block.d) * (code - 16) * x[b * kBlockSize + lane];
  }
""": "  // TODO: about six lines.\n"
        },
        cases=_gemv_q5_0,
        constants=("kThreads",),
        workers=Workers("load", 64),
        goals=(counted("instructions", ["instructions"], 15_000),),  # to keep all lanes at work
    ),
    _exercise(
        name="embed_q4_0",
        kind="find the bug",
        title="Look up the tokens",
        task="A model starts by looking each token up in a table, which has a row of K numbers for "
        "every token that there is. Here the table is in Q4_0, and `x[m]` must be its row "
        "`tokens[m]`, as floats. Every row comes out with the right sum, and the model writes "
        "rubbish. There is one mistake.",
        hints=(
            "Which columns are right for every token? Where do those lie in their blocks?",
            "The values are all there, but not in their places. Look at the lesson's picture of a "
            "block again.",
            "The two nibbles of byte j are codes j and j + 16.",
        ),
        edits={"b + j] =": "b + 2 * j] =", "b + j + 16] =": "b + 2 * j + 1] ="},
        cases=_embed_q4_0,
        constants=("kThreads",),
    ),
    _exercise(
        name="row_squares",
        kind="find the bug",
        title="Eight codes in one load",
        task="This kernel adds up the squares of each row's weights, which are in Q4_0. It worked "
        "until its author made it load several codes at once. There is one mistake.",
        hints=(
            "At which byte of W do the codes of block 0 start? And those of blocks 1, 2 and 3?",
            "A load must start on a multiple of its size. What is the largest size that divides "
            "2, 20, 38 and 56?",
            "Make the word from two loads of `uint16_t`, with the second shifted left by 16.",
        ),
        edits={
            """\
  const auto* pairs = reinterpret_cast<const uint16_t*>(block.codes.bytes);
  return pairs[2 * i] | pairs[2 * i + 1] << 16;
""": "  return reinterpret_cast<const uint32_t*>(block.codes.bytes)[i];\n"
        },
        cases=_row_squares,
        diagnosis="misaligned access",
        constants=("kThreads",),
    ),
    _exercise(
        name="bytes_to_halves",
        kind="make it fast",
        title="Convert bytes without converting",
        task="This kernel turns codes of eight bits into the float16 weights `d * (q - 128)`. They "
        "have been repacked, so that bytes 0 and 2 of a word are neighbours, and so are bytes 1 "
        "and 3. It is right, but it picks out and converts every code by itself. Make `two_codes` "
        "work on both at once, with no conversion. Give any constant as its bits, since making a "
        "`__half` from a number counts as a conversion too.",
        hints=(
            "`decode` does this for nibbles. Is there room for a whole byte in the fraction of "
            "1024?",
            "One mask keeps bytes 0 and 2, each at the bottom of its half of the word. Put the "
            "bits of 1024 over both, and `bit_cast<__half2>` the result.",
            "`(word >> 8 * i & 0x00ff00ff) | 0x64006400` is 1024 + q, twice. That leaves 1152 to "
            "subtract, whose bits are those of 1024, plus 128.",
        ),
        edits={
            """\
  const uint32_t both = (word >> 8 * i & 0x00ff00ff) | 0x64006400;
  return bit_cast<__half2>(both) - bit_cast<__half2>(0x64806480);
""": """\
  const int low = word >> 8 * i & 0xff, high = word >> (8 * i + 16) & 0xff;
  return __half2(__half(low - 128), __half(high - 128));
"""
        },
        cases=_bytes_to_halves,
        constants=("kThreads",),
        workers=Workers("store"),
        goals=(counted("instructions", ["instructions"], 2400),),
    ),
)
