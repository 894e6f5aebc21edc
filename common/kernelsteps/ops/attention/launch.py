"""Run one attention rung on any arrays: copy those that it cannot use in place, then launch."""

import math
import struct
from dataclasses import replace

from kernelsteps.ops.attention import ladder as attention_ladder
from kernelsteps.ops.attention.heads import Attention, Staging, clear_unowned, heads_map
from kernelsteps.ops.attention.ladder import DECODE, FLASH, MERGE, OVERLAP, AttentionRung
from kernelsteps.runtime.call import Call
from kernelsteps.runtime.dtypes import FLOAT32
from kernelsteps.runtime.views import View

_LEAST_KEYS = 64  # for one block of attention_decode: a step for each of its warps


def run(call: Call, rung: AttentionRung, problem: Attention, stages: int | None = None) -> None:
    """Fill O, and the log-sum-exp if there is one."""
    if not problem.o.size:
        return
    if rung.hopper_only and not problem.k.size:  # a tensor map needs some rows
        rung = FLASH
    scores = _room_for_scores(call, rung, problem) if rung.stores_scores else None
    staging = Staging(call, rung.tensor_cores)
    problem = replace(staging.inputs_of(problem), o=staging.output(problem.o))
    clear_unowned(call, problem.o, problem.queries, problem.lse)
    if rung is DECODE:
        _decode(call, problem)
    elif rung.hopper_only:
        _with_tensor_maps(call, rung, problem)
    else:
        options = (*problem.options, f"-DSTAGES={stages}") if stages else problem.options
        constants = "kThreads", "kQueries", rung.shared_bytes
        kernel = call.kernel(rung.file, rung.name, options, constants)
        threads, queries, shared_bytes = kernel.constants.values()
        arguments = (problem.packed(), scores) if scores else (problem.packed(),)
        grid = (problem.queries.tiles(queries) * problem.heads,)
        call.launch(kernel, grid, (threads,), arguments, shared_bytes)
    staging.finish()


def _room_for_scores(call: Call, rung: AttentionRung, problem: Attention) -> View:
    shape = problem.query_rows, problem.keys.rows
    try:
        return call.scratch(shape, FLOAT32, "the scores")
    except (MemoryError, RuntimeError) as error:  # CuPy's and NumPy's; torch's
        if not isinstance(error, MemoryError) and "out of memory" not in str(error):
            raise
        raise no_room(rung, math.prod(shape)) from None


def no_room(rung: AttentionRung, scores: int) -> ValueError:
    """The error for a rung that stores more scores than memory holds."""
    return ValueError(
        f"flash_attention: {rung.name} stores all {scores:,} scores, and there is not enough "
        f"memory for their {4 * scores / 1e9:,.1f} GB. Leave `kernel` out for a rung without"
    )


def _with_tensor_maps(call: Call, rung: AttentionRung, problem: Attention) -> None:
    options = problem.options
    if rung is OVERLAP:
        options += tuple(
            f"-D{name}={size}"
            for name, size in zip(
                ("QUERIES", "KEYS"), attention_ladder.overlap_tile(problem, call.card), strict=True
            )
        )
    constants = "kThreads", "kQueries", "kKeys", rung.shared_bytes
    kernel = call.kernel(rung.file, rung.name, options, constants)
    threads, queries, keys, shared_bytes = kernel.constants.values()
    boxes = (problem.q, queries), (problem.k, keys), (problem.v, keys)
    arguments: list[object] = [b"".join(heads_map(call, *box) for box in boxes), problem.packed()]
    blocks = problem.queries.tiles(queries) * problem.heads
    if rung is OVERLAP:
        arguments.append(int(problem.mask != 0 and blocks > call.card.multiprocessors))
        # Spare tiles recur among packed ones. An odd stride deals them out more evenly.
        sms = call.card.multiprocessors
        blocks = min(blocks, (sms - 1) | 1 if problem.queries.starts else sms)
    call.launch(kernel, (blocks,), (threads,), arguments, shared_bytes, dependent=rung is OVERLAP)


def key_parts(tiles: int, keys: int, at_once: int) -> int:
    """Among how many blocks to divide the keys: the fewest that keep the waves nearly full."""
    choices = range(1, max(min(keys // _LEAST_KEYS, at_once), 1) + 1)
    busy = [tiles * parts / (math.ceil(tiles * parts / at_once) * at_once) for parts in choices]
    enough = 0.85 * max(busy)
    return next(parts for parts, share in zip(choices, busy, strict=True) if share >= enough)


def _decode(call: Call, problem: Attention) -> None:
    constants = "kThreads", "kRows", DECODE.shared_bytes
    kernel = call.kernel(DECODE.file, DECODE.name, problem.options, constants)
    threads, rows, shared_bytes = kernel.constants.values()
    queries_a_tile, tiles_a_query = max(rows // problem.group, 1), -(-problem.group // rows)
    tiles = problem.queries.tiles(queries_a_tile) * problem.k.shape[1] * tiles_a_query
    count = key_parts(tiles, problem.keys.rows, 2 * call.card.multiprocessors)
    shape = problem.query_rows * (count > 1), count
    rooms = (
        call.scratch(size, FLOAT32, "the parts") for size in ((*shape, problem.padded_dim), shape)
    )
    shared = problem.packed(), struct.pack("<QQi4x", *(room.pointer for room in rooms), count)

    dependent, arguments = call.card.sm >= 90, (*shared, queries_a_tile, tiles_a_query)
    call.launch(kernel, (tiles, count), (threads,), arguments, shared_bytes, dependent)
    if count > 1:
        merge = call.kernel(MERGE.file, MERGE.name, problem.options, ("kThreads",))
        grid = (problem.queries.tiles(1) * problem.heads,)
        call.launch(merge, grid, (merge.constants["kThreads"],), shared, 0, dependent)
