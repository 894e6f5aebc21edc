"""Our own errors. Bad arguments raise ValueError or TypeError."""


class SetupError(RuntimeError):
    """This machine lacks something. The message says what, and how to get it."""


class CompileError(RuntimeError):
    """A kernel does not compile. The message names the line as "file.cu:12"."""


class KernelError(RuntimeError):
    """A kernel could not be launched, or failed while it ran."""

    diagnosis: str | None = None  # the simulator's name for the mistake, such as "data race"


class TooSlowError(ValueError):
    """The request is sound, but too large for the simulator to finish in the time allowed."""


class CardLimitError(ValueError):
    """The request is sound, but this card lacks the instructions or the shared memory for it."""


class ModelError(ValueError):
    """A language model cannot be found, read or run. The message names the file or the cause."""
