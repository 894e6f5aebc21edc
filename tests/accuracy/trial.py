"""One launch of the benchmark, and how to tell whether its code has changed since it was timed."""

import hashlib
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from kernelsteps.runtime.call import Launch, watching
from kernelsteps.runtime.kernel import Kernel

Run = Callable[[], object]

_FUNCTION = re.compile(r"^(?=(?:\.\w+ +)*\.(?:entry|func)\b)", re.MULTILINE)
_NOT_CODE = re.compile(
    r"//.*|^\s*\.(?:loc|file)\s.*|^\s*\.section\s[^}]*}|^\$L__(?:tmp|func_)\w+:", re.MULTILINE
)
# These parts of names depend on a file's path, or on a function's place in it.
_INCIDENTAL = re.compile(r"(?<=\$L__BB)\d+|(?<=__local_depot)\d+|\d+_(?:INTERNAL|GLOBAL__N)_\w+")


@dataclass(frozen=True)
class Trial:
    """A kernel at one size.

    `prepare` makes fresh, seeded arrays for the current backend, and gives a function that makes
    the launch. That does the same work each time, and a CUDA graph can hold it.
    """

    job: str  # the launches of one job do the same work, and are compared for their order
    kernel: str  # the __global__ function or the rung, which all its variants share
    variant: str
    bytes_read: int  # each counted once
    prepare: Callable[[], Run]

    @property
    def name(self) -> str:
        """Unique in the benchmark."""
        return f"{self.job}: {self.kernel}" + (f", {self.variant}" if self.variant else "")

    def launches(self) -> list[Launch]:
        """What it would launch on the current backend. All is compiled, and nothing runs."""
        with watching(skip=True):
            run = self.prepare()
            with watching() as launches:
                run()
        return launches


def _instructions(kernel: Kernel) -> str:
    """Its own, and those of the device functions. Other kernels in its file do not count."""
    _, *functions = _FUNCTION.split(_NOT_CODE.sub("", kernel.ptx))
    another = re.compile(rf"(?:\.\w+ +)*\.entry +(?!{re.escape(kernel.name)}\b)")
    own = "".join(function for function in functions if not another.match(function))
    return " ".join(_INCIDENTAL.sub("", own).split())


def fingerprint(launches: Iterable[Launch]) -> str:
    """A hash of the launches' PTX and sizes. Another release of NVRTC may give another."""
    parts = [(_instructions(one.kernel), one.grid, one.block, one.shared_bytes) for one in launches]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
