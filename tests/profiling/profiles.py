"""Profiles for the tests: of a small kernel, of a stored time, and of a made-up time."""

import dataclasses

import numpy as np

import kernelsteps as ks
from kernelsteps.bench import stored, work
from kernelsteps.bench.suites import problems
from kernelsteps.measure.results import Timing
from kernelsteps.profiling import bottleneck, nsight
from kernelsteps.profiling import report as profile_report

N = 1 << 22


def topics(found):
    return [advice.topic for advice in found.advice]


def small(body, *args, threads=N, block=256, head="float* x", options=()):
    code = f"""extern "C" __global__ void small({head}) {{
      const int i = blockIdx.x * blockDim.x + threadIdx.x;
      {body}
    }}"""
    kernel = ks.RawKernel(code, "small", options)
    return ks.profile(kernel, (threads // block,), (block,), args or (np.ones(N, "f4"),))


def measured(rung):
    """The profile that the stored card would have given."""
    problem = problems.for_rungs("test", [rung], None, None, counted=False)
    race, _ = stored.race([rung], problem.dtype.name, problem.shape)
    time = next(entry.seconds for entry in race.entries if entry.kernel == rung)
    counted = work.of_rung(problem, rung)
    return profile_report.Profile(
        rung, counted, stored.ceilings(), time, nsight.Reading(), (), race
    )


def timed(found, share):
    """As if its busiest unit had been found to need this share of its time."""
    seconds = max(bottleneck.floors(found.work, found.ceilings).values()) / share
    time = Timing(median=seconds, low=seconds, high=seconds)
    return dataclasses.replace(found, time=time, estimate=None)
