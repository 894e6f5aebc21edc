"""The `%%cuda` cell magic."""

import re
import shlex
from typing import TYPE_CHECKING, Any

from kernelsteps.course.exercises import catalogue, files, judge
from kernelsteps.runtime import backends
from kernelsteps.runtime.compiler import compile_source
from kernelsteps.runtime.errors import CompileError
from kernelsteps.runtime.guarded import GuardedKernel
from kernelsteps.runtime.raw import RawKernel

if TYPE_CHECKING:
    from kernelsteps.course.exercises.notebook import Checked

FILE = "cell"  # what messages call the code
_USAGE = "%%cuda takes --exercise NAME, or else --unguarded and NVRTC's options, such as -DTILE=16"


class CellError(CompileError):
    """A notebook shows it without a traceback, which would be all ours."""

    def _render_traceback_(self) -> list[str]:
        return str(self).split("\n")


def _exercise(name: str, cell: str) -> "Checked":
    from kernelsteps.course.exercises.notebook import Checked

    exercise = catalogue.named(name)
    outcome, note = judge.judge(exercise, f"\n{cell}", FILE), ""
    if outcome.state == "passed" and files.save_if_untouched(exercise, cell):
        note = f"Saved as {exercise.name}.cu, which you had not edited."
    elif outcome.state == "passed" and files.current(exercise).strip() != cell.strip():
        note = f"Your {exercise.name}.cu is left as it is, and your progress goes by that file."
    return Checked(outcome, note, _with_task=False)


def kernels(cell: str, options: list[str], guarded: bool) -> dict[str, RawKernel]:
    """Compile a cell, whose first line was the magic's own, and give its kernels by name."""
    code, target = f"\n{cell}", (backends.compiler(), backends.card().architecture)
    output = compile_source(code, FILE, *target, options)
    names = re.findall(r"\.entry\s+([\w$]+)", output.ptx)
    if not names or any(name.startswith("_Z") for name in names):
        raise CompileError('Declare each kernel in the cell as `extern "C" __global__ void`.')
    found = {name: (GuardedKernel if guarded else RawKernel)(code, name, options) for name in names}
    for kernel in found.values():
        kernel.file = FILE
    for warning in re.finditer(rf"^{FILE}\((\d+)\): (warning.*)", output.log, re.MULTILINE):
        print(f"{FILE}:{warning[1]}: {warning[2]}")
    return found


def register(shell: Any) -> None:
    """Give an IPython shell the magic. `lesson.start()` and `%load_ext kernelsteps` do this."""
    from IPython.core.error import UsageError

    def cuda(line: str, cell: str) -> "Checked | None":
        """Compile the cell, and make each of its kernels a variable of the same name.

        Call one as `kernel(grid, block, args)`, or `kernel.simulate(grid, block, args)`. On a GPU,
        each new launch is first tried in the simulator, unless the cell says --unguarded. Other
        options go to NVRTC. With --exercise NAME, the cell is checked as that exercise instead.
        """
        try:
            words = shlex.split(line.replace("--exercise=", "--exercise "), comments=True)
            if len(words) == 2 and words[0] == "--exercise":
                return _exercise(words[1], cell)
        except ValueError as error:
            raise UsageError(f"%%cuda: {error}") from None
        if "--exercise" in words or any(not word.startswith("-") for word in words):
            raise UsageError(_USAGE)
        options = [word for word in words if word != "--unguarded"]
        try:
            shell.push(kernels(cell, options, guarded=options == words))
        except CompileError as error:
            raise CellError(str(error)) from None
        return None

    shell.register_magic_function(cuda, "cell")
