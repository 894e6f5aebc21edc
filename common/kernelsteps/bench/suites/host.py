"""What a warm call costs the host: Python, the checks and the launch, without the kernel."""

import time
from collections.abc import Callable

import numpy as np
import torch

from kernelsteps.measure import checker
from kernelsteps.measure.results import Entry, Race, Timing
from kernelsteps.measure.trials import entered, judged, seeded
from kernelsteps.ops.extras.gemm_operation import GemmOperation
from kernelsteps.ops.gemm.api import matmul

CALLS, ROUNDS = 200, 50  # so few calls fit the driver's queue, and none waits for the GPU


def _seconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS


def race(study: str, size: int) -> Race:
    """On float16 squares. The rivals take turns."""
    a, b, c = torch.randn(3, size, size, generator=seeded(), device="cuda").half()
    operation, expected = GemmOperation(size, size, size), checker.expect(a, b, c.dtype)
    calls: dict[str, Callable[[], torch.Tensor]] = {
        "ks.matmul": lambda: matmul(a, b),
        "GemmOperation.run": lambda: operation.run(a, b),
        "GemmOperation.run into C": lambda: operation.run(a, b, c),
        "torch.mm": lambda: torch.mm(a, b),
    }
    rounds = [[_seconds(call) for call in calls.values()] for _ in range(ROUNDS)]

    def entry(name: str, quartiles: list[float]) -> Entry:
        found = entered("", name, lambda: judged(name, expected, calls[name]()))
        timing = Timing(**dict(zip(("low", "median", "high"), quartiles, strict=True)))
        return found.model_copy(update={"seconds": timing}) if found.status == "ok" else found

    *ours, peer = map(entry, calls, np.percentile(rounds, (25, 50, 75), axis=0).T.tolist())
    return Race(
        ladder=study,
        kind="dispatch",
        dtype="float16",
        layout="float16 NN",
        shape=(size, size, size),
        peer=peer,
        entries=tuple(ours),
    )
