"""The `%%cuda` cell magic."""

import re
import shlex
from typing import TYPE_CHECKING, Any

from kernelsteps.course.exercises import catalogue, files, judge, wording
from kernelsteps.course.exercises.model import Exercise
from kernelsteps.runtime import backends
from kernelsteps.runtime.compiler import compile_source
from kernelsteps.runtime.errors import CompileError
from kernelsteps.runtime.guarded import CELL, CellKernel, GuardedKernel
from kernelsteps.runtime.raw import RawKernel
from kernelsteps.runtime.sources import in_readers_copy
from kernelsteps.sim.printable import printable

if TYPE_CHECKING:
    from kernelsteps.course.exercises.notebook import ExerciseReport

_USAGE = "%%cuda takes --exercise NAME, or else --unguarded and NVRTC's options, such as -DTILE=16"


class CellError(CompileError):
    """A notebook shows it without a traceback, which would be all ours."""

    def _render_traceback_(self) -> list[str]:
        return str(self).split("\n")


def _save(exercise: Exercise, cell: str) -> str:
    """Keep a cell that has passed, and say what became of it."""
    if not files.is_own_copy():
        return f"It is not saved. {wording.NO_COPY}"
    try:
        if files.save_if_untouched(exercise, cell):
            return f"Saved as {exercise.name}.cu, which you had not edited."
        if files.holds(exercise, cell):
            return ""
    except OSError as error:
        return f"It could not be saved as {exercise.name}.cu: {error.strerror}."
    return f"Your {exercise.name}.cu is left as it is, and your progress goes by that file."


def _exercise(name: str, cell: str) -> "ExerciseReport":
    from kernelsteps.course.exercises.notebook import ExerciseReport

    exercise = catalogue.named(name)
    outcome = judge.judge(exercise, f"\n{cell}", CELL)
    note = _save(exercise, cell) if outcome.state == "passed" else ""
    return ExerciseReport(outcome, note, _with_task=False)


def kernels(cell: str, options: list[str], guarded: bool) -> dict[str, RawKernel]:
    """Compile a cell, whose first line was the magic's own, and give its kernels by name."""
    code, target = f"\n{cell}", (backends.compiler(), backends.card().architecture)
    output = compile_source(code, CELL, *target, options)
    names = re.findall(r"\.entry\s+([\w$]+)", output.ptx)
    if not names or any(name.startswith("_Z") for name in names):
        raise CompileError('Declare each kernel in the cell as `extern "C" __global__ void`.')
    for warning in re.finditer(rf"^{CELL}\((\d+)\): (warning.*)", output.log, re.MULTILINE):
        print(f"{CELL}:{warning[1]}: {printable(warning[2])}")
    return {name: (GuardedKernel if guarded else CellKernel)(code, name, options) for name in names}


def register(shell: Any) -> None:
    """Give an IPython shell the magic. `lesson.start()` and `%load_ext kernelsteps` do this."""
    from IPython.core.error import UsageError

    @in_readers_copy
    def cuda(line: str, cell: str) -> "ExerciseReport | None":
        """Compile the cell, and make each of its kernels a variable of the same name.

        Call one as `kernel(grid, block, args)`, or `kernel.simulate(grid, block, args)`. On a GPU,
        each new launch is first tried in the simulator, unless the cell says --unguarded. Other
        options go to NVRTC. With --exercise NAME, the cell is checked as that exercise instead.
        """
        cell = cell.removeprefix("\ufeff")  # pasted from a file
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
