"""Show what the compiler made of a kernel, or of one of its lines: PTX, or the card's own SASS."""

import collections
import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import NamedTuple

from kernelsteps.bench import work
from kernelsteps.bench.report.markdown import escaped, fenced
from kernelsteps.bench.suites import problems
from kernelsteps.ops.ladders import LADDERS, RACED
from kernelsteps.primitives.rung import find
from kernelsteps.runtime import backends, disassembler, raw
from kernelsteps.runtime.errors import SetupError
from kernelsteps.runtime.kernel import Kernel, from_course
from kernelsteps.runtime.raw import RawKernel
from kernelsteps.sim.ptx.parser import parse

MOST = 60  # instructions that are shown, unless more are asked for
_COMMONEST = 6


class ListedInstruction(NamedTuple):
    """Or a label, which has no opcode."""

    text: str
    opcode: str
    lines: tuple[int, ...]  # in the kernel's file: its own, then those that it was inlined into


def _without_registers(one: ListedInstruction) -> str:
    """Its opcode, or all of it if its operands are constants, as those of a wait are."""
    return one.opcode if re.search(r"%\w|\bU?R\d", one.text) else one.text


@dataclass(frozen=True, repr=False)
class Assembly:
    """Instructions in the order in which they stand. A notebook shows them as a listing."""

    title: str
    instructions: Sequence[ListedInstruction] = ()
    source: Sequence[str] = ()
    most: int | None = MOST

    @property
    def opcodes(self) -> collections.Counter[str]:
        """How often each stands in the code, which is not how often it runs."""
        return collections.Counter(one.opcode for one in self.instructions if one.opcode)

    def outline(self, *opcodes: str) -> "Assembly":
        """Only the instructions whose opcodes start with one of these. A run of one is one line."""
        chosen = (one for one in self.instructions if one.opcode.startswith(opcodes))
        lines = []
        for text, run in itertools.groupby(chosen, _without_registers):
            lines.append(ListedInstruction(f"{len(list(run)):3} × {text}", "", ()))
        return Assembly(self.title, lines)

    def _summary(self) -> str:
        if not (opcodes := self.opcodes):
            return self.title
        common = ", ".join(f"{n} {opcode}" for opcode, n in opcodes.most_common(_COMMONEST))
        rest = ", and others" if len(opcodes) > _COMMONEST else ""
        plural = "s" * (opcodes.total() != 1)
        return f"{self.title}: {opcodes.total():,} instruction{plural} ({common}{rest})"

    def _rows(self) -> Iterator[str]:
        shown, line = 0, 0
        for one in self.instructions:
            if shown == self.most:
                yield f"// ... and {self.opcodes.total() - shown:,} more, which most=None shows"
                return
            if one.lines and one.lines[0] != line:
                line = one.lines[0]
                yield f"// {line}: {self.source[line - 1].strip()}"
            yield f"  {one.text}" if one.opcode else one.text
            shown += bool(one.opcode)

    def _repr_markdown_(self) -> str:
        if not self.instructions:
            return escaped(self.title)
        return fenced(escaped(self._summary()), "text", list(self._rows()))

    def __repr__(self) -> str:
        return "\n".join([self._summary(), *self._rows()]) if self.instructions else self.title


def _compiled(caller: str, kernel: object, dtype: object, shape: object) -> Kernel:
    """For the reader's card, or for the simulator's if that lacks the rung."""
    rungs = [rung for ladder in LADDERS.values() for rung in ladder]
    rung = None if isinstance(kernel, RawKernel) else find(caller, kernel, rungs)
    if rung and rung in RACED:
        problem = problems.for_rungs(caller, [rung.name], dtype, shape, counted=False)
        work.require_room(caller, problem, [rung.name])
        lacking = rung.refuses(problem.dtype, backends.card())
        simulated = lacking or backends.backend() == "sim"
        with backends.dry_run() if simulated else contextlib.nullcontext():
            return work.launches_of(problem, rung.name)[rung.name].kernel
    if dtype is not None or shape is not None:
        raise ValueError(
            f"{caller}: dtype and shape pick a variant of a raced rung, and "
            f"{rung.name if rung else 'a RawKernel'} is none: leave them out"
        )
    if isinstance(kernel, RawKernel):
        return raw.compiled(kernel)
    assert rung
    runs = any(not rung.refuses(one, backends.card()) for one in rung.types)
    with backends.use_backend(backends.backend() if runs else "sim"):
        return from_course(rung.file, rung.name, backends.compiler(), backends.card().architecture)


def _file(kernel: Kernel) -> str:
    return PurePath(next(iter(kernel.sources))).name


def _read_ptx(kernel: Kernel) -> Iterator[ListedInstruction]:
    module = parse(kernel.ptx)
    own = {number for number, path in module.files.items() if PurePath(path).name == _file(kernel)}
    helpers = [one for one in module.functions.values() if not one.is_kernel]
    for function in (module.functions[kernel.name], *helpers):
        labels = collections.defaultdict(list, {0: [function.name]})
        for scope in dict.fromkeys(one.scope for one in function.instructions):
            for name, target in scope.names.items():
                if isinstance(target, int):
                    labels[target].append(name)
        for index, one in enumerate(function.instructions):
            yield from (ListedInstruction(f"{name}:", "", ()) for name in labels[index])
            guard = f"@{one.guard} " if one.guard else ""
            text = " ".join(f"{guard}{one.opcode} {one.operands}".split())
            lines = tuple(line for file, line in one.positions if file in own)
            yield ListedInstruction(f"{text};", one.opcode, lines)


_SECTION = re.compile(r"\s*\.section\s+\.text\.([\w$]+)")
_PLACE = re.compile(r'"([^"]*)", line (\d+)')
_SASS = re.compile(r"\s*/\*[0-9a-f]+\*/\s+((?:@\S+\s+)?([A-Z][\w.]*).*?)\s*;")


def _read_sass(kernel: Kernel) -> Iterator[ListedInstruction]:
    """Comments give the source line of what follows them, with one comment for each inlining."""
    file, inside, commenting = _file(kernel), False, False
    lines: tuple[int, ...] = ()
    for row in disassembler.disassemble(kernel).splitlines():
        if section := _SECTION.match(row):
            inside = section[1] == kernel.name
        elif "//## File" in row:
            found = [int(n) for path, n in _PLACE.findall(row) if PurePath(path).name == file]
            lines = (*(lines if commenting else ()), *found)
        elif inside and (match := _SASS.match(row)) and match[2] != "NOP":
            yield ListedInstruction(f"{match[1]};", match[2], lines)
        elif inside and re.fullmatch(r"(?!\.text)[\w$.]+:", row):
            yield ListedInstruction(row, "", ())
        commenting = "//## File" in row


def _line_number(
    caller: str, line: object, file: str, source: Sequence[str], used: set[int]
) -> int:
    if isinstance(line, int) and not isinstance(line, bool) and 1 <= line <= len(source):
        return line
    if not isinstance(line, str) or not line.strip():
        raise ValueError(
            f"{caller}: line is {line!r}, but must be a number from 1 to {len(source)}, or a piece "
            f"of a line of {file}"
        )
    matches = [number for number, text in enumerate(source, 1) if line in text]
    if not matches:
        raise ValueError(f"{caller}: line is {line!r}, but no line of {file} has that text")
    # Best is one that has code, and in which the text is not just the end of a longer name.
    alone = re.compile(rf"(?<!\w){re.escape(line)}")
    return max(matches, key=lambda n: (n in used, bool(alone.search(source[n - 1]))))


def _listed(
    caller: str, kernel: Kernel, every: Sequence[ListedInstruction], line: object, most: object
) -> Assembly:
    if not (most is None or (isinstance(most, int) and most > 0)):
        raise ValueError(f"{caller}: most is {most!r}, but must be a number above 0, or None")
    source = next(iter(kernel.sources.values())).rstrip("\n").split("\n")
    every = [
        one._replace(lines=tuple(n for n in one.lines if 1 <= n <= len(source))) for one in every
    ]
    target = re.findall(r"\.target\s+(\w+)", kernel.ptx)[0]
    what = f"{caller.upper()} for {target}"
    if line is None:
        return Assembly(f"{kernel.title}, as {what}", every, source, most)
    used = {number for one in every for number in one.lines}
    number = _line_number(caller, line, _file(kernel), source, used)
    title = f"Line {number} of {_file(kernel)}"
    if number not in used:
        return Assembly(
            f"{title} has no {caller.upper()} of its own: the compiler has removed it, or merged "
            "it into another line."
        )
    chosen = [one._replace(lines=(number,)) for one in every if number in one.lines]
    return Assembly(f"{title}, as {what}", chosen, source, most)


def ptx(
    kernel: str | RawKernel,
    line: int | str | None = None,
    *,
    dtype: object = None,
    shape: Sequence[int] | None = None,
    most: int | None = MOST,
) -> Assembly:
    """The PTX of a rung or a RawKernel, with its source lines as comments.

    With `line`, a number or a piece of its text, only what that line became, the functions that it
    calls included. A rung is compiled as for a race of this type and shape. The first `most`
    instructions are shown.

    >>> from kernelsteps.course import lesson
    >>> lesson.ptx("gemm_naive", "sum +=").opcodes["fma.rn.f32"] > 0
    True
    """
    compiled = _compiled("ptx", kernel, dtype, shape)
    return _listed("ptx", compiled, list(_read_ptx(compiled)), line, most)


def sass(
    kernel: str | RawKernel,
    line: int | str | None = None,
    *,
    dtype: object = None,
    shape: Sequence[int] | None = None,
    most: int | None = MOST,
) -> Assembly:
    """The same for the machine code, which needs no GPU but NVIDIA's disassembler.

    Without that, it shows how to install it, so that a notebook runs on.
    """
    compiled = _compiled("sass", kernel, dtype, shape)
    try:
        every = list(_read_sass(compiled))
    except SetupError as error:
        return Assembly(f"{error}.")
    return _listed("sass", compiled, every, line, most)
