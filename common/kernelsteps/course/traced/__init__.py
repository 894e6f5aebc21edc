"""Pictures of what a kernel really did in the simulator.

Each takes the report that `RawKernel.simulate` or `traced.run` gives, or a rung's name.
"""

from kernelsteps.course.traced.annotated import source
from kernelsteps.course.traced.memory import banks, sectors
from kernelsteps.course.traced.order import pipeline
from kernelsteps.course.traced.reports import run
from kernelsteps.course.traced.tensor import fragments

__all__ = ["banks", "fragments", "pipeline", "run", "sectors", "source"]
