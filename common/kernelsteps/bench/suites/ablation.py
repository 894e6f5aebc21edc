"""Time gemm_cluster's changes one at a time, to see what each is worth."""

import functools
from dataclasses import replace

from torch import Tensor

from kernelsteps.bench.suites import gemm
from kernelsteps.measure import checker
from kernelsteps.measure.results import Race
from kernelsteps.measure.timer import Rival
from kernelsteps.measure.trials import judged, seeded
from kernelsteps.ops.gemm import ladder as gemm_ladder
from kernelsteps.ops.gemm import launch as gemm_launch
from kernelsteps.ops.gemm.ladder import GemmRung
from kernelsteps.ops.gemm.product import Product
from kernelsteps.ops.gemm.tilings import HopperTiling
from kernelsteps.runtime.arrays import describe
from kernelsteps.runtime.call import calling

BEFORE = "gemm_persistent"
_WHOLE = gemm_ladder.named("ablation", "gemm_cluster")
_ALONE, _PAIRED = (HopperTiling(128, 256, 1),), (HopperTiling(128, 256, 2),)
# Each has the changes of those above it.
CHANGES = {
    "with stores by TMA": replace(_WHOLE, tilings=_ALONE, dependent=False),
    "and multicast": replace(_WHOLE, tilings=_PAIRED, dependent=False),
    "and dependent launch": replace(_WHOLE, tilings=_PAIRED),
    "and a tile to suit the shape": _WHOLE,
}


def _multiply(rung: GemmRung, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    arrays = [describe("gemm", name, x) for name, x in zip("ABC", (a, b.T, c), strict=True)]
    with calling("gemm", arrays, arrays[2:]) as call:
        left, right, result = map(call.view, arrays)
        gemm_launch.run(call, rung, Product(left, right, result))
    return c


def _rival(problem: gemm.GemmProblem, name: str, sets: int) -> Rival:
    rung, generator = CHANGES[name], seeded()
    arrays = [
        (*problem.inputs(generator), problem.output(generator.device.type)) for _ in range(sets)
    ]
    a, b, c = arrays[0]
    verdict = judged(rung.name, checker.expect(a, b, c.dtype), _multiply(rung, a, b, c))
    if not verdict.passed:
        raise AssertionError(f"{rung.name} {name} is wrong: {verdict.detail}")
    return lambda index: _multiply(rung, *arrays[index])


def race(problem: gemm.GemmProblem) -> Race:
    """Of the rung before, each of CHANGES, and the peer. Raises AssertionError if one is wrong."""
    return problem.race(
        [BEFORE], {name: functools.partial(_rival, problem, name) for name in CHANGES}
    )
