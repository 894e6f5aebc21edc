"""The `kernelsteps` command. It exits with 0, with 1 if a check failed, or with 2 on bad input."""

import io
import sys

import typer

from kernelsteps.cli import contracts, generating, learning, measuring
from kernelsteps.cli.terminal import BadInput
from kernelsteps.runtime.errors import CompileError, KernelError, SetupError

app = typer.Typer(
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
    measuring.profile,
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
    try:
        app()
    except (BadInput, SetupError, CompileError, KernelError, OSError) as error:
        print(f"kernelsteps: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, CompileError | KernelError) else 2)
