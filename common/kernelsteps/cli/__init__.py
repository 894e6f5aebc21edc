"""The `kernelsteps` command. It exits with 0, with 1 if a check failed, or with 2 on bad input."""

import contextlib
import io
import sys
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

import typer
from typer.core import TyperGroup

from kernelsteps.cli import contracts, generating, learning, measuring, probing, profiling
from kernelsteps.cli.terminal import BadInput, complain
from kernelsteps.runtime.errors import CompileError, KernelError, SetupError
from kernelsteps.sim.printable import printable

# That of click, or of the copy of click that a newer typer carries and does not export.
_UsageError: Any = typer.BadParameter.__base__


@contextlib.contextmanager
def _printable_usage_errors() -> Iterator[None]:
    try:
        yield
    except _UsageError as error:
        error.message = printable(error.message)
        raise


class _Commands(TyperGroup):
    """typer prints a usage error itself, and that may quote the command line."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _printable_usage_errors():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _printable_usage_errors():
            return super().invoke(ctx)


app = typer.Typer(
    cls=_Commands,
    help="LLM kernels, step by step.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    measuring.run,
    measuring.study,
    generating.generate,
    learning.check,
    profiling.profile,
    profiling.estimate,
    probing.probe,
    contracts.verify,
    contracts.export,
    learning.init,
    learning.doctor,
):
    app.command()(command)


def main() -> None:
    """Run the command. A user's mistake gets one message, and no traceback."""
    sys.stdout, sys.stderr = sys.stdout or io.StringIO(), sys.stderr or io.StringIO()  # if closed
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack some of our characters
        sys.stdout.reconfigure(errors="replace")
    format_warning = warnings.formatwarning
    warnings.formatwarning = lambda *parts, **named: printable(format_warning(*parts, **named))
    try:
        app()
    except (BadInput, SetupError, CompileError, KernelError, OSError) as error:
        complain(f"kernelsteps: {error}")
        sys.exit(1 if isinstance(error, CompileError | KernelError) else 2)
    except Exception:  # our own mistake, whose message may still quote the user's text
        complain(traceback.format_exc().rstrip())
        sys.exit(1)
