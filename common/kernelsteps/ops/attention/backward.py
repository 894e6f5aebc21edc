"""The kernels of attention's backward pass, the choice among them, and their launch."""

import struct
from dataclasses import dataclass, replace

from kernelsteps.ops.attention.heads import (
    Attention,
    Staging,
    clear_unowned,
    heads_argument,
    heads_map,
)
from kernelsteps.ops.attention.ladder import HOPPER_TYPES, MMA_TYPES, STAGE, AttentionRung
from kernelsteps.primitives.copy import copy_matrices
from kernelsteps.primitives.floats import FLOAT_TYPES
from kernelsteps.primitives.rung import Rung
from kernelsteps.runtime.call import Call
from kernelsteps.runtime.cards import Card
from kernelsteps.runtime.dtypes import FLOAT32
from kernelsteps.runtime.views import View

_EXTRAS = f"{STAGE}/extras"
TERMS = Rung(file=f"{_EXTRAS}/1_backward_terms.cu", idea="two numbers a query", types=FLOAT_TYPES)
LADDER = FLASH, MMA, WGMMA = (
    AttentionRung(
        file=f"{_EXTRAS}/2_backward_flash.cu",
        idea="the weights are made again, and not stored",
        types=FLOAT_TYPES,
    ),
    AttentionRung(
        file=f"{_EXTRAS}/3_backward_mma.cu",
        idea="the backward pass on tensor cores",
        types=MMA_TYPES,
        tensor_cores=True,
    ),
    AttentionRung(
        file=f"{_EXTRAS}/4_backward_wgmma.cu",
        idea="the same with TMA and wgmma",
        types=HOPPER_TYPES,
        hopper_only=True,
        tensor_cores=True,
    ),
)


@dataclass(frozen=True)
class Gradients:
    """Shaped as the arrays of an Attention. The first two are given, and the rest are filled."""

    d_o: View
    d_lse: View | None
    d_q: View
    d_k: View
    d_v: View
    wanted: tuple[bool, bool]  # dQ; and dK with dV


def choose(problem: Attention, card: Card) -> AttentionRung:
    """The fastest backward rung that takes this problem on this card."""
    if problem.padded_dim > 128 or MMA.refuses(problem.q.dtype, card):
        return FLASH
    whole = not (problem.keys.starts or problem.keys.lengths)
    return WGMMA if whole and not WGMMA.refuses(problem.q.dtype, card) else MMA


def run(call: Call, rung: AttentionRung, problem: Attention, gradients: Gradients) -> None:
    """The problem's O and log-sum-exp are those that the forward pass gave."""
    if not problem.q.size or not problem.k.size:  # copying nothing pads with zeros
        for result in (gradients.d_q, gradients.d_k, gradients.d_v):
            copy_matrices(call, result.narrowed(2, 0, 0), result)
        return
    staging = Staging(call, rung.tensor_cores)
    problem = replace(staging.inputs_of(problem), o=staging.input(problem.o))
    d_o = staging.input(gradients.d_o)
    results = [staging.output(view) for view in (gradients.d_q, gradients.d_k, gradients.d_v)]
    for view, owners in zip(results, (problem.queries, problem.keys, problem.keys), strict=True):
        clear_unowned(call, view, owners)
    terms = call.scratch((problem.query_rows, 2), FLOAT32, "the queries' terms")
    arrays = b"".join(map(heads_argument, (d_o, *results))) + struct.pack("<Q", terms.pointer)
    shared = problem.packed(), arrays

    options = *problem.options, f"-DWIDTH={8 if rung.tensor_cores else 1}"
    kernel = call.kernel(TERMS.file, TERMS.name, options, ("kThreads", "kQueries"))
    threads, queries = kernel.constants.values()
    grid = (problem.queries.tiles(queries) * problem.heads,)
    call.launch(kernel, grid, (threads,), (*shared, gradients.d_lse))

    sides = (problem.q, d_o), (problem.k, problem.v)
    for for_keys, sequences in enumerate((problem.queries, problem.keys)):
        if not gradients.wanted[for_keys]:
            continue
        constants = "kThreads", "kOwn", "kOthers", rung.shared_bytes
        options = *problem.options, f"-DFOR_KEYS={for_keys}"
        if problem.padded_dim > 128 and call.card.shared_bytes <= 64 * 1024:
            options += ("-DWARPS=2",)
        kernel = call.kernel(rung.file, rung.name, options, constants)
        threads, own, others, shared_bytes = kernel.constants.values()
        boxes = ((sides[for_keys], own), (sides[1 - for_keys], others)) if rung.hopper_only else ()
        maps = [b"".join(heads_map(call, view, rows) for view in side) for side, rows in boxes]
        grid = (sequences.tiles(own) * sides[for_keys][0].shape[1],)
        call.launch(kernel, grid, (threads,), (*maps, *shared), shared_bytes)
    staging.finish()
