"""A reader's own kernel on a ladder's problem: one run of it, and its place in a race."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from kernelsteps.bench import sampling
from kernelsteps.bench.problem_arrays import ARGUMENTS, ProblemArrays, arrays_for
from kernelsteps.bench.work import dry_run
from kernelsteps.measure import unwritten
from kernelsteps.measure.case import Candidate, deferred, rotating
from kernelsteps.measure.checker import Expectation, Verdict
from kernelsteps.measure.hard_cases import Shape, Values
from kernelsteps.measure.problem import Problem
from kernelsteps.measure.timer import Run
from kernelsteps.measure.trials import judged, seeded
from kernelsteps.runtime import backends
from kernelsteps.runtime.call import Launch, watching
from kernelsteps.runtime.errors import KernelError
from kernelsteps.sim.report import Report


class Sample(NamedTuple):
    """What four blocks wrote at the real size. Nothing, if they need others for their results."""

    verdict: Verdict
    elements: int
    per_block: float  # the share of the result, on average, in the pair that wrote more
    has_corner: bool  # whether the result's last element is among them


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

    def judge(self, shape: Shape, values: Values = Values.ORDINARY) -> Verdict:
        """Run it once on the current backend, and hold the result against float64."""
        arrays = arrays_for(replace(self.problem, shape=shape), seeded(), values)
        expected, given = arrays.expect(), [x.clone() for x in arrays.inputs]
        self._call(shape, [*given, arrays.output])
        verdict = judged("your kernel", expected, arrays.output)
        for name, before, after in zip(
            ARGUMENTS[self.problem.ladder], arrays.inputs, given, strict=False
        ):
            if not torch.equal(before, after):
                return Verdict(1, torch.inf, f"it has changed its input {name}")
        return unwritten.explained(verdict, arrays.output)

    def judge_sample(self) -> Sample:
        """Simulate four blocks at the real size, and compare what they write."""
        with backends.dry_run():
            arrays = arrays_for(self.problem, seeded())
        compared = torch.zeros_like(arrays.output, dtype=torch.bool)
        verdict, most = Verdict(0, 0.0), 0
        for inner in (False, True):
            own = arrays._replace(output=arrays.output.clone())
            run = functools.partial(self._call, self.problem.shape, [*own.inputs, own.output])
            if (written := sampling.written_by_two_blocks(run, own.output, inner)) is not None:
                compared |= written
                most = max(most, int(written.sum()))
                if not (verdict := _judge_written(own, written)).passed:
                    break
        per_block = most / 2 / compared.numel()
        return Sample(verdict, int(compared.sum()), per_block, bool(compared.flatten()[-1]))

    def prepared(self) -> Callable[[], object]:
        """A function that launches it at the real size, on arrays on the host."""
        with backends.dry_run():
            arrays = arrays_for(self.problem, seeded())
        return lambda: self._call(self.problem.shape, [*arrays.inputs, arrays.output])

    def dry_run(self) -> list[tuple[Launch, Report]]:
        """Its launches at the real size, diagnosed and counted in the simulator."""
        return dry_run(self.prepared())

    def candidate(self, name: str, sets: int, verdict: Verdict) -> Candidate:
        """For a race on so many sets of inputs, once `judge` has given its verdict."""

        def set_up() -> Run:
            arrays = arrays_for(self.problem, seeded())
            same, own = arrays.inputs[: arrays.shared], arrays.inputs[arrays.shared :]
            copies = [[*same, *map(torch.clone, own)] for _ in range(sets)]
            out = rotating(arrays.output, sets)
            return lambda index: self.launch(*copies[index], out(index))

        return Candidate(name, deferred(set_up), lambda: verdict)


def _judge_written(arrays: ProblemArrays, written: Tensor) -> Verdict:
    """Hold the marked elements of the result against float64."""
    for part, expected in arrays.expect_where(written):
        result, marked = arrays.output[part], written[part]
        bound = expected.bound.expand(marked.shape)
        own = Expectation(expected.exact[marked], bound[marked])
        if not (verdict := own.judge(result[marked])).passed:
            within = (result[marked].double() - own.exact).abs() <= own.bound
            first = int(within.byte().argmin())
            selected = torch.zeros_like(written)
            selected[part] = marked
            where = tuple(selected.nonzero()[first].tolist())
            detail = (
                f"{verdict.wrong} of the {len(own.exact)} elements in a sample of its blocks are "
                f"wrong; at {where} it gave {arrays.output[where].item():.7g} instead of "
                f"{own.exact[first].item():.7g}"
            )
            return Verdict(verdict.wrong, verdict.worst, detail)
    return Verdict(0, 0.0)
