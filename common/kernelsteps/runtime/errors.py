"""Our own errors. Bad arguments raise ValueError or TypeError."""

import dis
import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from kernelsteps.sim.printable import printable

_P = ParamSpec("_P")
_R = TypeVar("_R")


class _Printable(Exception):
    """An error whose message quotes source and names, with control characters spelled out."""

    def __str__(self) -> str:
        return printable(super().__str__())

    def _render_traceback_(self) -> list[str]:
        """A notebook shows this in place of a traceback, which would be nearly all ours."""
        return str(self).split("\n")


class SetupError(_Printable, RuntimeError):
    """This machine lacks something. The message says what, and how to get it."""


class CompileError(_Printable, RuntimeError):
    """A kernel does not compile. The message names the line as "file.cu:12"."""


class KernelError(_Printable, RuntimeError):
    """A kernel could not be launched, or failed while it ran."""

    diagnosis: str | None = None  # the simulator's name for the mistake, such as "data race"


class WrongResultError(_Printable, AssertionError):
    """A kernel ran, and its result is wrong."""


class TooSlowError(_Printable, ValueError):
    """The request is sound, but too large for the simulator to finish in the time allowed."""


class NoEstimateError(_Printable, ValueError):
    """The launch is sound, but the model cannot tell how long it would take."""


class CardLimitError(ValueError):
    """The request is sound, but this card lacks the instructions or the shared memory for it."""


class ModelError(_Printable, ValueError):
    """A language model cannot be found, read or run. The message names the file or the cause."""


def hide_traceback(error: Exception) -> None:
    """Have a notebook show a refusal as its message alone.

    A refusal comes from a `raise` in this package. Any other error is a bug, of ours or in a
    function of the caller's, and keeps the traceback that it takes to find one.
    """
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if not last or isinstance(error, _Printable):
        return
    ours = last.tb_frame.f_globals.get("__name__", "").startswith("kernelsteps.")
    if ours and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS":
        lines = printable(str(error)).split("\n")
        vars(error)["_render_traceback_"] = functools.partial(list, lines)  # which can be pickled


REFUSALS = (TypeError, ValueError, OSError, NotImplementedError)


def message_alone(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """In a notebook, show this function's refusals without their tracebacks."""

    @functools.wraps(function)
    def called(*arguments: _P.args, **options: _P.kwargs) -> _R:
        try:
            return function(*arguments, **options)
        except REFUSALS as error:
            hide_traceback(error)
            raise

    return called
