"""What the simulator has to say about a kernel, and the source lines that it points at."""

from dataclasses import dataclass
from typing import Literal

from kernelsteps.sim.printable import printable

Diagnosis = Literal[
    "access out of bounds",
    "misaligned access",
    "data race",
    "read of unwritten shared memory",
    "use of an unset value",
    "race with the previous kernel",
    "missing fence",
    "asynchronous data used before its wait",
    "divergent barrier",
    "divergent warp",
    "deadlock",
    "endless loop",
    "failed assertion",
    "invalid operation",
    "not simulated",
]


@dataclass(frozen=True)
class SourceLine:
    """One line of the reader's files."""

    file: str
    number: int
    text: str

    def __str__(self) -> str:
        return f"{printable(self.file)}:{self.number}"


# A line, and after it the lines of the calls through which it was inlined.
Where = tuple[SourceLine, ...]


def quoted(where: Where) -> str:
    """The lines, indented, to stand in a message on their own."""
    lines = [
        f"{'from ' if index else ''}{line}:  {line.text}"
        for index, line in enumerate(dict.fromkeys(where))
    ]
    return "".join(f"\n    {line}" for line in lines or ["a line that the compiler added"]) + "\n"


class Fault(Exception):
    """A mistake in a kernel, or something in it that the simulator does not know."""

    def __init__(self, diagnosis: Diagnosis, evidence: str, cure: str) -> None:
        super().__init__(f"{diagnosis}.\n\n{evidence.rstrip()}\n\n{cure}")
        self.diagnosis = diagnosis


class Unsupported(Exception):
    """Names what cannot be simulated. Whoever knows the line turns it into a Fault."""

    def at(self, where: Where) -> Fault:
        """The refusal as the reader gets it."""
        return Fault(
            "not simulated",
            f"The simulator does not implement {self}, at{quoted(where)}",
            "It refuses what it would have to guess. Write this another way, or run it on a GPU.",
        )


class TooSlow(Exception):
    """The launch would take at least `seconds`. About `blocks` would fit the limit.

    That is 0 if no block has finished, and `where` is then the line that they had come to.
    """

    def __init__(self, seconds: float, blocks: float, where: Where) -> None:
        super().__init__(seconds, blocks, where)
        self.seconds, self.blocks, self.where = seconds, int(blocks), where
