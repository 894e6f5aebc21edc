"""What a warm call costs the host: Python, the checks and the launch, without the kernel."""

from collections.abc import Callable, Mapping

import torch
from torch import Generator
from torch.nn import functional

from kernelsteps.measure import attention_reference, checker
from kernelsteps.measure.case import LIBRARY, Baseline, BenchmarkCase, Candidate, Comparison
from kernelsteps.measure.checker import Expectation
from kernelsteps.measure.results import Parameters
from kernelsteps.measure.small_reference import expect_rmsnorm, expect_silu, expect_softmax
from kernelsteps.measure.timer import Run
from kernelsteps.measure.trials import random
from kernelsteps.ops.attention.api import flash_attention
from kernelsteps.ops.extras.gemm_operation import GemmOperation
from kernelsteps.ops.gemm.api import matmul
from kernelsteps.ops.small.activations import silu
from kernelsteps.ops.small.rows import rmsnorm, softmax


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


def operator(generator: Generator, name: str) -> BenchmarkCase:
    """On float16 arrays so small that the GPU keeps up with the host."""
    x, weight = random(generator, 16, 1024), random(generator, 1024)
    q, k, v = random(generator, 3, 1, 8, 128, 64)
    ours, torchs, expect = {
        "flash_attention": (
            lambda _: flash_attention(q, k, v, causal=True),
            lambda _: functional.scaled_dot_product_attention(q, k, v, is_causal=True),
            lambda: attention_reference.expect(q, k, v, True),
        ),
        "rmsnorm": (
            lambda _: rmsnorm(x, weight),
            lambda _: functional.rms_norm(x, (1024,), weight, 1e-6),
            lambda: expect_rmsnorm(x, weight),
        ),
        "softmax": (lambda _: softmax(x), lambda _: x.softmax(-1), lambda: expect_softmax(x)),
        "silu": (lambda _: silu(x), lambda _: functional.silu(x), lambda: expect_silu(x)),
    }[name]
    shape = tuple((q if name == "flash_attention" else x).shape)
    calls = Candidate(LIBRARY, ours, Comparison(expect)), Baseline("torch's call", torchs)
    parameters = Parameters(dtype="float16", shape=shape, label=name)
    return BenchmarkCase(parameters, calls, [calls[1].name], timing="host")
