"""What a warm call costs the host: Python, the checks and the launch, without the kernel."""

from collections.abc import Callable, Mapping

import torch
from torch import Generator

from kernelsteps.measure import checker
from kernelsteps.measure.case import BenchmarkCase, Candidate, Comparison
from kernelsteps.measure.checker import Expectation
from kernelsteps.measure.results import Parameters
from kernelsteps.measure.timer import Run
from kernelsteps.measure.trials import random
from kernelsteps.ops.extras.gemm_operation import GemmOperation
from kernelsteps.ops.gemm.api import matmul


def _case(
    parameters: Parameters, expect: Callable[[], Expectation], runs: Mapping[str, Run]
) -> BenchmarkCase:
    """Every run returns the same result. The last is torch's, and is the peer."""
    calls = [Candidate(name, run, Comparison(expect)) for name, run in runs.items()]
    return BenchmarkCase(parameters, calls, [calls[-1].name], timing="host")


def product(generator: Generator, size: int) -> BenchmarkCase:
    """On float16 squares."""
    a, b, c = random(generator, 3, size, size)
    operation = GemmOperation(size, size, size)
    return _case(
        Parameters(dtype="float16", shape=(size, size, size), layout="NN", label="float16 NN"),
        lambda: checker.expect(a, b, c.dtype),
        {
            "ks.matmul": lambda _: matmul(a, b),
            "GemmOperation.run": lambda _: operation.run(a, b),
            "GemmOperation.run into C": lambda _: operation.run(a, b, c),
            "torch.mm": lambda _: torch.mm(a, b),
        },
    )
