"""Pictures of what a kernel really did in the simulator.

Each takes a rung's name, a report from `RawKernel.simulate` or `traced.run`, a RawKernel, which
stands for its latest `simulate`, or a function that launches one on a product's A, B and C.
"""

from kernelsteps.course.traced.annotated import source
from kernelsteps.course.traced.memory import banks, sectors
from kernelsteps.course.traced.order import pipeline
from kernelsteps.course.traced.reports import run
from kernelsteps.course.traced.tensor import fragments

__all__ = ["banks", "fragments", "pipeline", "run", "sectors", "source"]
