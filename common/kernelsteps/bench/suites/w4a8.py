"""Check W4A8 rungs against their formula, and race them against 16-bit cuBLAS."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kernelsteps.bench.suites import w4a16
from kernelsteps.measure import checker, problem, timer
from kernelsteps.measure.checker import Expectation, Verdict
from kernelsteps.measure.machine import measuring_card
from kernelsteps.measure.problem import Candidates, bind_candidates
from kernelsteps.measure.quant_reference import formula_operands
from kernelsteps.measure.results import Race
from kernelsteps.measure.room import needs_room
from kernelsteps.measure.trials import entered, judged, seeded, with_edges, worst
from kernelsteps.ops.linear import w4a8_ladder
from kernelsteps.ops.linear.api import linear
from kernelsteps.primitives.rung import find
from kernelsteps.quant.ggml import Q4_0, Q8_1
from kernelsteps.quant.tensor import QuantizedTensor, quantize

QUANTIZING = "with x quantized on the way"


def expect(
    x: Tensor, w: Tensor, result_type: torch.dtype, bias: Tensor | None = None
) -> Expectation:
    """For these bytes. A rung answers for the formula, and not for the formats' own errors."""

    def tile(rows: slice, cols: slice) -> Expectation:
        left, right = formula_operands(x[rows], w[cols])
        offsets = None if bias is None else bias[cols]
        return checker.expect_tile(left, right.T, result_type, offsets, 1, 1)

    k = x[0].numel() // Q8_1.block_bytes * (Q4_0.block_size + 1)
    return checker.in_tiles((len(x), len(w)), k, tile, x.device)


def _judge(
    kernel: str | None, x: Tensor, w: QuantizedTensor, on_the_way: bool, bias: Tensor | None = None
) -> Verdict:
    blocks, dtype = quantize(x, Q8_1.name), x.dtype if on_the_way else torch.float32
    bias = None if bias is None else bias.to(dtype)
    expected = expect(blocks.data, w.data, dtype, bias)
    # The result gets the memory that this has just let go, and so starts as NaNs.
    checker.poisoned((len(x), w.shape[0]), dtype, x.device)
    result = linear(x if on_the_way else blocks, w, bias, activations=Q8_1.name, kernel=kernel)
    return judged(kernel, expected, result)


@dataclass(frozen=True)
class W4A8Problem(problem.Problem):
    """M tokens in Q8_1, which were `dtype`, times N x K weights in Q4_0."""

    layout: str = "Q4_0 x Q8_1"

    ladder = "w4a8"
    check_shapes = w4a16.W4A16Problem.check_shapes

    def inputs(self, generator: torch.Generator) -> tuple[Tensor, QuantizedTensor]:
        """Random x, not yet quantized, and weights."""
        return w4a16.W4A16Problem(self.shape, self.dtype).inputs(generator)

    def stand_ins(self, generator: torch.Generator) -> tuple[QuantizedTensor, QuantizedTensor]:
        """Random x in Q8_1, and weights, made without a kernel."""
        x, w = w4a16.W4A16Problem(self.shape, self.dtype).stand_ins(generator)
        values = x.float().unflatten(1, (-1, Q4_0.block_size))
        scales = values.abs().amax(-1, keepdim=True) / 127
        codes = (values / scales).round()
        header = torch.cat([scales, scales * codes.sum(-1, keepdim=True)], -1).half()
        blocks = torch.cat([part.view(torch.uint8) for part in (header, codes.to(torch.int8))], -1)
        return QuantizedTensor.from_bytes(blocks.flatten(1), Q8_1.name, x.shape), w

    @property
    def array_bytes(self) -> int:
        """Of both kinds of blocks, and y in float32."""
        m, n, k = self.shape
        return k // Q4_0.block_size * (m * Q8_1.block_bytes + n * Q4_0.block_bytes) + 4 * m * n

    def runner(self, kernel: str, generator: torch.Generator) -> Callable[[], object]:
        """On blocks, and on weights in the form that the rung reads."""
        x, w = self.stand_ins(generator)
        packed = find("runner", kernel, w4a8_ladder.LADDER).packed
        return functools.partial(linear, x, w.prepare() if packed else w, kernel=kernel)

    def attempt(self, kernel: str) -> Verdict:
        """Run this rung once on activations that are already in Q8_1, and judge its result."""
        return _judge(kernel, *self.inputs(torch.Generator().manual_seed(0)), on_the_way=False)

    @needs_room
    def check(self, kernel: str) -> Verdict:
        """On blocks, and on floats with a bias. One block of x has a sum beyond float16."""

        def cases() -> Iterator[tuple[str, Verdict]]:
            generator = seeded()
            for shape in self.check_shapes:
                x, w = W4A8Problem(shape, self.dtype).inputs(generator)
                x[1:2, -Q4_0.block_size :] += 2100
                bias = x.new_empty(shape[1]).normal_(generator=generator)
                yield f"at M, N, K = {shape} on Q8_1", _judge(kernel, x, w, False)
                yield f"at M, N, K = {shape} {QUANTIZING}", _judge(kernel, x, w, True, bias)

        return worst(cases())

    @needs_room
    def race(
        self, kernels: Sequence[str] | None = None, candidates: Candidates | None = None
    ) -> Race:
        """On blocks. The library's own choice also runs with the quantizing included."""
        card = measuring_card()
        x, w = self.inputs(torch.Generator("cuda").manual_seed(0))
        blocks, copies = quantize(x, Q8_1.name), w4a16.Copies.of(w, x.dtype, card)

        def ours(kernel: str | None, packed: bool, on_the_way: bool, index: int) -> object:
            weights = (copies.prepared if packed else copies.plain)[index]
            return linear(x if on_the_way else blocks, weights, activations="q8_1", kernel=kernel)

        chosen = w4a8_ladder.choose(self.shape, True, card)
        runs = [(chosen.name, None, False), (QUANTIZING, None, True)]
        entries, rivals = [], {self.peer: copies.dense_rival(x)}
        for name, kernel, on_the_way in (
            runs if kernels is None else [(k, k, False) for k in kernels]
        ):
            packed = kernel is None or find("race", kernel, w4a8_ladder.LADDER).packed
            weights = copies.prepared[0] if packed else w
            trial = functools.partial(_judge, kernel, x, weights, on_the_way)
            entries.append(entered("linear", name, with_edges(trial, self, kernel)))
            if entries[-1].status == "ok":
                rivals[name] = functools.partial(ours, kernel, packed, on_the_way)
        sets = len(copies.plain)
        timings = timer.race(rivals | bind_candidates(candidates, sets), sets)
        return self.outcome(
            "dispatch" if kernels is None else "rungs", entries, timings, candidates=candidates
        )
