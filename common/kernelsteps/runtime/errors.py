"""Our own errors. Bad arguments raise ValueError or TypeError."""

from kernelsteps.sim.printable import printable


class _Printable(Exception):
    """An error whose message quotes source and names, with control characters spelled out."""

    def __str__(self) -> str:
        return printable(super().__str__())


class SetupError(_Printable, RuntimeError):
    """This machine lacks something. The message says what, and how to get it."""


class CompileError(_Printable, RuntimeError):
    """A kernel does not compile. The message names the line as "file.cu:12"."""


class KernelError(_Printable, RuntimeError):
    """A kernel could not be launched, or failed while it ran."""

    diagnosis: str | None = None  # the simulator's name for the mistake, such as "data race"


class TooSlowError(_Printable, ValueError):
    """The request is sound, but too large for the simulator to finish in the time allowed."""


class CardLimitError(ValueError):
    """The request is sound, but this card lacks the instructions or the shared memory for it."""


class ModelError(_Printable, ValueError):
    """A language model cannot be found, read or run. The message names the file or the cause."""
