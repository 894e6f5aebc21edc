"""The W4A8 ladder's problem: checks against its formula, and its case against 16-bit cuBLAS."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kernelsteps.bench.suites import w4a16
from kernelsteps.measure import checker
from kernelsteps.measure.case import BenchmarkCase, Candidate
from kernelsteps.measure.checker import Expectation, Verdict
from kernelsteps.measure.problem import Problem, Shapes
from kernelsteps.measure.quant_reference import formula_operands
from kernelsteps.measure.trials import Trials, judged, seeded
from kernelsteps.ops.linear import w4a8_ladder
from kernelsteps.ops.linear.api import linear
from kernelsteps.primitives.rung import find
from kernelsteps.quant.ggml import Q4_0, Q8_1
from kernelsteps.quant.tensor import QuantizedTensor, quantize
from kernelsteps.runtime import backends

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
class W4A8Problem(Problem):
    """M tokens in Q8_1, which were `dtype`, times N x K weights in Q4_0."""

    layout: str = "Q4_0 x Q8_1"

    ladder = "w4a8"
    is_layer = True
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

    def launcher(self, kernel: str, generator: torch.Generator) -> Callable[[], object]:
        """On blocks, and on weights in the form that the rung reads."""
        x, w = self.stand_ins(generator)
        packed = find("launcher", kernel, w4a8_ladder.LADDER).packed
        return functools.partial(linear, x, w.prepare() if packed else w, kernel=kernel)

    def attempt(self, kernel: str) -> Verdict:
        """Run this rung once on activations that are already in Q8_1, and judge its result."""
        return _judge(kernel, *self.inputs(torch.Generator().manual_seed(0)), on_the_way=False)

    def trials(self, kernel: str, shapes: Shapes) -> Trials:
        """On blocks, and on floats with a bias. One block of x has a sum beyond float16."""
        generator = seeded()
        for shape in shapes:
            x, w = W4A8Problem(shape, self.dtype).inputs(generator)
            x[1:2, -Q4_0.block_size :] += 2100
            bias = x.new_empty(shape[1]).normal_(generator=generator)
            yield f"at M, N, K = {shape} on Q8_1", _judge(kernel, x, w, False)
            yield f"at M, N, K = {shape} {QUANTIZING}", _judge(kernel, x, w, True, bias)

    def case(self, kernels: Sequence[str | None]) -> BenchmarkCase:
        """On blocks. The library's own choice also runs with the quantizing included."""
        x, w = self.inputs(seeded())
        blocks, copies = quantize(x, Q8_1.name), w4a16.Copies.of(w, x.dtype)
        chosen = w4a8_ladder.choose(self.shape, True, backends.card())

        def ours(kernel: str | None, on_the_way: bool = False) -> Candidate:
            packed = kernel is None or find("race", kernel, w4a8_ladder.LADDER).packed
            weights = copies.prepared if packed else copies.plain
            given = x if on_the_way else blocks
            return Candidate(
                QUANTIZING if on_the_way else kernel or chosen.name,
                lambda index: linear(given, weights[index], activations="q8_1", kernel=kernel),
                lambda: _judge(kernel, x, weights[0], on_the_way),
                self.edges(kernel),
            )

        rungs = [*map(ours, kernels), *([ours(None, on_the_way=True)] if None in kernels else [])]
        peer = copies.peer(self.peer, x)
        return BenchmarkCase(self.parameters, [peer, *rungs], [self.peer], len(copies.plain))
