"""A reader's own kernel on a ladder's problem: its arrays, its checks, and its place in a race."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from kernelsteps.bench.suites import attention, gemm, w4a8, w4a16
from kernelsteps.bench.work import dry_run
from kernelsteps.measure import attention_reference, checker
from kernelsteps.measure.case import Candidate, deferred, rotating
from kernelsteps.measure.checker import Expectation, Verdict
from kernelsteps.measure.problem import Problem
from kernelsteps.measure.timer import Run
from kernelsteps.measure.trials import judged, seeded
from kernelsteps.runtime import backends
from kernelsteps.runtime.call import Launch, watching
from kernelsteps.runtime.errors import KernelError
from kernelsteps.sim.report import Report

Shape = tuple[int, ...]

# The names of the arrays that each ladder's launch function takes. The last is the result.
ARGUMENTS = {"gemm": "ABC", "attention": "QKVO", "w4a16": "xWy", "w4a8": "xWy"}


class ProblemArrays(NamedTuple):
    """The inputs and the result of one problem, each contiguous."""

    inputs: tuple[Tensor, ...]
    output: Tensor  # poisoned
    expect: Callable[[], Expectation]
    shared: int = 0  # the first so many inputs are the same in every call of a race


def arrays_for(problem: Problem, generator: torch.Generator, rising: bool = False) -> ProblemArrays:
    """Random inputs. `rising` gives attention ever larger keys."""
    device = generator.device
    if isinstance(problem, gemm.GemmProblem):
        a, b = problem.inputs(generator)
        c, stored = problem.output(device.type), (a, b.T if problem.layout == "NT" else b)
        return ProblemArrays(stored, c, lambda: checker.expect(a, b, c.dtype))
    if isinstance(problem, attention.AttentionProblem):
        q, k, v = problem.inputs(generator)
        k, causal = attention.ever_larger(k) if rising else k, problem.causal
        o = checker.poisoned(q.shape, q.dtype, device)
        return ProblemArrays((q, k, v), o, lambda: attention_reference.expect(q, k, v, causal))
    if isinstance(problem, w4a16.W4A16Problem):
        x, w = problem.stand_ins(generator)
        y = checker.poisoned(problem.shape[:2], x.dtype, device)
        return ProblemArrays(
            (x, w.data), y, lambda: w4a16.expect(x, w4a16.reference_weights(w.data)), 1
        )
    assert isinstance(problem, w4a8.W4A8Problem)
    blocks, weights = (one.data for one in problem.stand_ins(generator))
    y = checker.poisoned(problem.shape[:2], torch.float32, device)
    return ProblemArrays((blocks, weights), y, lambda: w4a8.expect(blocks, weights, y.dtype), 1)


def small_shapes(problem: Problem, ragged: bool) -> list[Shape]:
    """For the simulator. Unless they are `ragged`, tiles of up to 128 divide them.

    They keep what a kernel may fairly be written for: a single token or query, the head size, the
    heads that share a key, and as many queries as keys.
    """
    if problem.ladder == "gemm":
        return list(gemm.SMALL_SHAPES) if ragged else [(256, 256, 256), (256, 512, 128)]
    if problem.ladder == "attention":
        _, heads, kv_heads, queries, keys, dim = problem.shape
        sizes = [(1, 1, 1, 1), (2, 2, 35, 79), (1, 1, 70, 33), (1, 1, 9, 400)]
        shapes: list[Shape] = []
        for batch, own, q, k in sizes if ragged else [(2, 2, 128, 128), (1, 1, 128, 384)]:
            q = k if queries == keys else q if queries > 1 else 1
            shapes.append((batch, own * heads // kv_heads, own, q, k, dim))
        return shapes
    tokens = problem.shape[0]
    if ragged:
        return [(m if tokens > 1 else 1, n, k) for m, n, k in problem.check_shapes]
    return [(min(tokens, 128), 256, 256), (min(tokens, 128), 128, 1024)]


@dataclass(frozen=True)
class ReadersKernel:
    """`launch(*inputs, output)` starts the reader's kernels."""

    launch: Callable[..., object]
    problem: Problem

    def _call(self, shape: Shape, arrays: Sequence[Tensor]) -> None:
        try:
            with watching() as launches:
                self.launch(*arrays)
        except KernelError as error:
            placed = KernelError(f"At the shape {shape}: {error}")
            placed.diagnosis = error.diagnosis
            raise placed from None
        if not launches:
            raise ValueError(
                f"benchmark: at the shape {shape}, launch started no kernel, but must call a "
                "ks.RawKernel. If it does, the grid has no blocks: round the division up"
            )

    def judge(self, shape: Shape, rising: bool = False) -> Verdict:
        """Run it once on the current backend, and hold the result against float64."""
        arrays = arrays_for(replace(self.problem, shape=shape), seeded(), rising)
        expected, given = arrays.expect(), [x.clone() for x in arrays.inputs]
        self._call(shape, [*given, arrays.output])
        verdict = judged("your kernel", expected, arrays.output)
        for name, before, after in zip(
            ARGUMENTS[self.problem.ladder], arrays.inputs, given, strict=False
        ):
            if not torch.equal(before, after):
                return Verdict(1, torch.inf, f"it has changed its input {name}")
        return verdict

    def dry_run(self) -> list[tuple[Launch, Report]]:
        """Its launches at the real size, diagnosed and counted in the simulator."""
        with backends.dry_run():
            arrays = arrays_for(self.problem, seeded())
        return dry_run(lambda: self._call(self.problem.shape, [*arrays.inputs, arrays.output]))

    def candidate(self, name: str, sets: int, verdict: Verdict) -> Candidate:
        """For a race on so many sets of inputs, once `judge` has given its verdict."""

        def set_up() -> Run:
            inputs, output, _, shared = arrays_for(self.problem, seeded())
            copies = [[*inputs[:shared], *map(torch.clone, inputs[shared:])] for _ in range(sets)]
            out = rotating(output, sets)
            return lambda index: self.launch(*copies[index], out(index))

        return Candidate(name, deferred(set_up), lambda: verdict)
