"""The exercises of step 6."""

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
    counted,
    hard,
    normal,
)
from kernelsteps.measure import hard_cases
from kernelsteps.measure.hard_cases import FAR, Values, around
from kernelsteps.sim.arrays import Array

_exercise = partial(Exercise, stage="step6_flash_attention")
_BOUND = 1e-4  # for averages of values near 1
_FAR_BOUND = 5e-4  # where float32 has rounded scores in the hundreds
_LONG = hard_cases.LONG_AXIS[0]


def _softmax(scores: Array) -> Array:
    """Along the last axis, in float64. A row that is all hidden gives zeros."""
    largest = np.max(scores, -1, keepdims=True)
    weights = np.exp(scores.astype(np.float64) - np.where(np.isinf(largest), 0, largest))
    shares: Array = weights / np.maximum(weights.sum(-1, keepdims=True), 1)
    return shares


def _online_average(constants: Constants) -> Iterator[Case]:
    threads = constants["kThreads"]
    for queries, keys, kind, shift in (
        (8, 32, "small", 0),
        (9, 100, "rising", np.arange(100) / 20),
        (5, 7, "very negative", -FAR),
        (3, around(32)[1], "steeply rising", hard(np.zeros(around(32)[1]), Values.GROWING)),
        (3, around(32)[2], "steeply falling", -hard(np.zeros(around(32)[2]), Values.GROWING)),
        (2, _LONG, "peaked", hard(np.zeros((2, _LONG)), Values.PEAKS)),
        (1, 1, "small", 0),
        (8, 256, "huge", FAR),
    ):
        scores, values = (normal(0, queries, keys) + shift).astype(np.float32), normal(1, keys)
        o = Out(_softmax(scores) @ values, bound=_BOUND)
        arguments = {"scores": scores, "values": values, "o": o, "queries": queries, "keys": keys}
        label = f"{queries} × {keys} {kind} scores"
        yield Case(label, (ceil_div(32 * queries, threads),), (threads,), arguments)


def _left_padding(constants: Constants) -> Iterator[Case]:
    threads = constants["kThreads"]
    for texts, keys, more, kind in (
        (8, 64, 1, Values.ORDINARY),
        (18, 100, 4, Values.ORDINARY),
        (6, 45, 9, Values.VERY_NEGATIVE),
        (5, around(32)[1], 20, Values.LARGE),
        (2, _LONG, 5, Values.PEAKS),
        (4, around(32)[2], 33, Values.GROWING),
    ):
        scores, values = hard(normal(0, texts, keys), kind), normal(1, texts, keys)
        padding = more * np.arange(texts, dtype=np.int32)
        shares = _softmax(np.where(np.arange(keys) < padding[:, None], -np.inf, scores))
        o = Out((shares * values).sum(1), bound=_BOUND)
        arguments = {"scores": scores, "values": values, "padding": padding, "o": o}
        label = f"{keys} keys, paddings of 0, {more}, {2 * more} … {padding[-1]}"
        label += f", scores with {kind.value}" * (kind is not Values.ORDINARY)
        grid = (ceil_div(32 * texts, threads),)
        yield Case(label, grid, (threads,), {**arguments, "texts": texts, "keys": keys})


def _sliding_window(constants: Constants) -> Iterator[Case]:
    tile = constants["kTile"]
    for length, window, kind in (
        (65, 34, Values.ORDINARY),
        (33, 1, Values.ORDINARY),
        (20, 99, Values.ORDINARY),
        (40, 32, Values.VERY_NEGATIVE),
        (around(32)[1], 66, Values.GROWING),
        (around(32)[1], 99, Values.PEAKS),
        (256, 48, Values.ORDINARY),
    ):
        of_q, of_k = hard_cases.for_attention(kind, (length,), 4, scale=1)
        q, k = of_q.applied(normal(0, length, 4)), of_k.applied(normal(1, length, 4))
        v = normal(2, length)
        back = np.arange(length)[:, None] - np.arange(length)
        shares = _softmax(
            np.where((back >= 0) & (back < window), q.astype(np.float64) @ k.T, -np.inf)
        )
        o = Out(shares @ v, bound=_BOUND if kind is Values.ORDINARY else _FAR_BOUND)
        arguments = {"Q": q, "K": k, "V": v, "o": o, "length": length, "window": window}
        label = f"{length} tokens, a window of {window}"
        label += f", scores with {kind.value}" * (kind is not Values.ORDINARY)
        yield Case(label, (ceil_div(length, tile),), (tile,), arguments)


def _join_parts(_: Constants) -> Iterator[Case]:
    for queries, parts, dim, shift, empty in (
        (4, 2, 32, 0, 0),
        (1, 1, 8, 0, 0),
        (3, 7, 40, 300, 0),
        (4, around(8)[-1], 5, 0, 0),
        (5, 5, 64, -300, 2),
    ):
        part_o, part_lse = normal(0, queries, parts, dim), normal(1, queries, parts) + shift
        if parts > dim:  # so that neither the first part nor the last can stand in for the largest
            part_lse[:2] = hard(part_lse[:2], Values.GROWING)
            part_lse[1] *= -1
            part_lse[2:] = hard(part_lse[2:], Values.PEAKS)
        part_o[:, :empty], part_lse[:, :empty] = 0, -np.inf
        arguments = {
            "part_o": part_o,
            "part_lse": part_lse,
            "o": Out(np.einsum("qp,qpd->qd", _softmax(part_lse), part_o), bound=2 * _BOUND),
            "lse": Out(np.logaddexp.reduce(part_lse.astype(np.float64), 1), bound=2 * _BOUND),
            "parts": parts,
            "dim": dim,
        }
        label = f"parts = {parts}, dim = {dim}, log-sum-exps near {shift}"
        yield Case(
            label + f", the first {empty} empty" * (empty > 0), (queries,), (dim,), arguments
        )


EXERCISES = (
    _exercise(
        name="online_average",
        kind="fill in",
        title="An online softmax in every lane",
        task="Compute `o = softmax(scores) @ values`, with a warp for each query, reading each "
        "score once. Unlike in `attention_flash`, each lane keeps a `row_max` of its own, and the "
        "lanes meet only after the loop. The scores may be in the thousands, of either sign.",
        hints=(
            "The loop's body is that of `online` in the lesson, with a tile of one key.",
            "After the loop, every lane's sums are taken against a different number, so they "
            "cannot be added as they are.",
            "Multiply both sums by `expf(row_max - warp_max(row_max))`, and then use `warp_sum`.",
        ),
        edits={
            """\
    const float before = row_max;
    row_max = fmaxf(before, score);
    const float rescale_factor = expf(before - row_max), weight = expf(score - row_max);
    row_sum = row_sum * rescale_factor + weight;
    weighted = weighted * rescale_factor + weight * value;
""": "    // TODO: take this key in. About five lines.\n",
            """\
  const float factor = expf(row_max - warp_max(row_max));
  row_sum = warp_sum(row_sum * factor);
  weighted = warp_sum(weighted * factor);
""": "  // TODO: make row_sum and weighted those of the whole warp. About three lines.\n",
        },
        cases=_online_average,
        constants=("kThreads",),
        workers=Workers("load", 128),
        goals=(counted("sectors read", ["global_load_sectors"], 2 * 8 * 256 // 8),),
    ),
    _exercise(
        name="left_padding",
        kind="find the bug",
        title="The short texts of a batch",
        task="To make a batch, short texts are padded at the front, and attention must hide the "
        "first `padding[text]` keys. Here a warp takes one query of each text. One that is all "
        "padding must give 0. The kernel worked until a very short text met a very long one.",
        hints=(
            "Which is the least padding that goes wrong? What else here has that size?",
            "Follow a first tile that is all hidden. What are `rescale_factor` and `weight`?",
            "-inf less -inf is a NaN. While `row_max` is -inf, subtract some other number.",
        ),
        edits={
            "    const float base = row_max == -kInfinity ? 0 : row_max;\n": "",
            "before - base": "before - row_max",
            "score - base": "score - row_max",
        },
        cases=_left_padding,
        constants=("kThreads",),
    ),
    _exercise(
        name="sliding_window",
        kind="make it fast",
        title="Skip what the mask hides",
        task="In many models a query sees only the last `window` keys, up to and including its "
        "own. This kernel does that for keys of four numbers and values of one. It is right, but "
        "it loads every tile of keys, and the mask then throws most of them away. Load only the "
        "tiles that some query of the block can see.",
        hints=(
            "Draw the matrix of scores, and shade what is visible. Which tiles does that band "
            "touch, in one block's rows?",
            "The loop has barriers, so its two ends must be the same for the whole block. Work "
            "them out from `top`, and not from `query`.",
            "The first query sees back to key `top - window + 1`, which may be negative. The last "
            "sees up to key `top + kTile - 1`.",
        ),
        edits={
            "  const int begin = max(top - window + 1, 0) / kTile * kTile, end = min(top + kTile, "
            "length);\n": "",
            "first = begin; first < end": "first = 0; first < length",
        },
        cases=_sliding_window,
        constants=("kTile",),
        workers=Workers("store"),
        # The band touches 21 tiles of 20 sectors, and Q has 128. A causal loop reads 848.
        goals=(counted("sectors read", ["global_load_sectors"], 700),),
    ),
    _exercise(
        name="join_parts",
        kind="fill in",
        title="Join the parts of split-KV",
        task="Each query's keys were divided into `parts`, and each part has left its own result "
        "and its log-sum-exp. Make the result `o` and the log-sum-exp `lse` of the whole. A part "
        "that had no keys has zeros and -inf, but every query has some part that is not empty.",
        hints=(
            "A part counts in proportion to `exp(part_lse)`, which may not fit in a float.",
            "It is a softmax over the parts. They are few, so go through them twice: once for the "
            "largest log-sum-exp, and once for the sums.",
            "With `weight = expf(part_lse[part] - row_max)`, the whole's log-sum-exp is `row_max` "
            "plus the logarithm of the weights' total. One thread writes that.",
        ),
        edits={
            """\
  float row_max = -kInfinity, row_sum = 0, weighted = 0;
  for (int part = 0; part < parts; ++part) row_max = fmaxf(row_max, part_lse[part]);
  for (int part = 0; part < parts; ++part) {
    const float weight = expf(part_lse[part] - row_max);
    row_sum += weight;
    weighted += weight * part_o[part * dim + d];
  }
  o[query * dim + d] = weighted / row_sum;
  if (d == 0) lse[query] = row_max + logf(row_sum);
""": "  // TODO: about nine lines.\n"
        },
        cases=_join_parts,
        most_steps=1500,
    ),
)
