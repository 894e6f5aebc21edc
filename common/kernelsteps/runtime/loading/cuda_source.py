"""Compile a reader's CUDA C++: as it is if NVRTC takes that, and else without its host code."""

import contextlib
import functools
import re
from collections.abc import Iterable, Sequence

from kernelsteps.runtime.compiler import compile_source
from kernelsteps.runtime.errors import CompileError
from kernelsteps.runtime.kernel import Kernel, entries, kernel_in, source_texts
from kernelsteps.runtime.loading import names
from kernelsteps.runtime.loading.device_code import DeviceCode
from kernelsteps.runtime.loading.program import Program
from kernelsteps.runtime.loading.signature import Declared
from kernelsteps.runtime.loading.tokens import spellings, tokenize
from kernelsteps.runtime.nvrtc import Nvrtc, Output

_IN_THE_NAME = re.compile(r"^__nv_name_map:\d+: error: (.*)", re.MULTILINE)
_UNDEFINED = re.compile(r'identifier "(\w+)" is undefined|"(\w+)" is not a template')
_NOT_DECLARED = re.compile(r"is undefined|class or namespace name|not a template|has no member")
_MOST_ERRORS = 10


class CudaSource:
    """A file or a cell. Its headers are read when something first depends on them."""

    def __init__(self, code: str, filename: str, options: Sequence[str]) -> None:
        self._code, self._filename, self._options = code, filename, tuple(options)

    @functools.cached_property
    def program(self) -> Program:
        """Its outline."""
        return Program(self._code, self._filename, self._options)

    def parameters(self, name: str) -> tuple[Declared, ...]:
        """Those of the kernel, or none at all if the source does not show them plainly."""
        found = self._match(name)
        return found.parameters(self.program.aliases()) if found else ()

    def _match(self, name: str) -> names.Match | None:
        """None for a short name that may as well mean a kernel which a macro makes."""
        program = self.program
        found = names.match(name, program.kernels(), self._filename)
        if found and not found.in_full and not found.arguments:
            made = (one for one in program.declarations() if one.side == "kernel" and not one.names)
            for words in (program.macros.expanded(spellings(one.tokens)) for one in made):
                if found.signatures[0].path[-1] in words and "template" not in words:
                    return None
        return found

    def compile(
        self, compiler: Nvrtc, architecture: str, roots: Iterable[str] = (), expression: str = ""
    ) -> Output:
        """All of its kernels, or at least those that the words in `roots` name.

        The output's symbol is that of the kernel which the C++ `expression` stands for.
        """
        target = self._filename, compiler, architecture

        def as_written() -> Output:
            return compile_source(self._code, *target, self._options, expression=expression)

        if "\0" in self._code.rstrip("\0"):
            return as_written()  # which says where it is
        first = self._may_compile_as_written()
        if first:
            with contextlib.suppress(CompileError):
                return as_written()
        device = DeviceCode(self.program, roots, compiler)
        try:
            return compile_source(device.code, *target, device.options, device.headers, expression)
        except CompileError as error:
            message = _explained(str(error), device)
        if not first:
            with contextlib.suppress(CompileError):
                return as_written()
        raise CompileError(message)

    def _may_compile_as_written(self) -> bool:
        """Only a guess, which saves a failed compilation. Either way, both forms are tried."""
        program = self.program
        # After a #line, the compiler's numbers would not be those of the text.
        if any(token.command == "line" for file in program.files for token in file.tokens):
            return False
        if any("default-device" in option for option in self._options):
            return True
        ordinary = any(header.kind in ("standard", "lacking") for header in program.includes())
        return not (ordinary and program.has_host_code)

    def kernel(self, name: str, compiler: Nvrtc, architecture: str) -> Kernel:
        """By a plain or qualified name, with a template's arguments, or by its symbol."""
        kernels = self.program.kernels()
        if found := self._match(name):
            output, symbol = self._defined(name, found, compiler, architecture)
        else:
            output, symbol = self._generated(name, compiler, architecture)
        texts = source_texts(self._code, self._filename, architecture, self._options)
        if found:  # counts and listings are by the lines of the first file
            home = kernels[found.signatures[0]]
            texts = {home.name: home.text} | texts
        return kernel_in(output, symbol, name, texts)

    def _defined(
        self, name: str, found: names.Match, compiler: Nvrtc, architecture: str
    ) -> tuple[Output, str]:
        own_name = found.signatures[0].path[-1]
        unmangled = all(one.unmangled for one in found.signatures) and not found.arguments
        expression = "" if unmangled or own_name in self.program.macros else found.expression
        roots = {own_name, *spellings(tokenize(found.arguments))}
        try:
            output = self.compile(compiler, architecture, roots, expression)
        except CompileError as error:
            if not (reason := _fault_of_the_name(error)):
                raise
            if not found.is_plain:
                raise CompileError(
                    f"{self._filename}: {name!r} does not name one kernel: {reason}. "
                    f"{_advice(found)}{names.listed(found.signatures)}"
                ) from None
            output = self.compile(compiler, architecture, roots)
        if (symbol := output.symbol or own_name) in entries(output.ptx):
            return output, symbol
        # The outline is unsure of what a macro, an #if or an #include puts around a definition.
        path = "::".join(found.signatures[0].path)
        symbols = names.symbols_for(path, entries(output.ptx)) if found.is_plain else []
        if len(symbols) > 1:
            raise CompileError(
                f"{self._filename} has several kernels named {name!r}. Give one of their "
                f"symbols:{names.listed(symbols)}"
            )
        if not symbols:
            raise names.unknown(self._filename, name, self._choices(output, without=found))
        return output, symbols[0]

    def _generated(self, name: str, compiler: Nvrtc, architecture: str) -> tuple[Output, str]:
        """One that the outline lacks: a macro makes it, or the name is a symbol, or it is wrong."""
        try:
            output = self.compile(compiler, architecture)
        except CompileError:
            kernels = [one for one in self.program.declarations() if one.side == "kernel"]
            if kernels and all(one.names for one in kernels) and not name.startswith("_Z"):
                raise names.unknown(self._filename, name, list(self.program.kernels())) from None
            raise
        if name in entries(output.ptx):
            return output, name
        with contextlib.suppress(CompileError):
            if name.strip():
                named = self.compile(compiler, architecture, expression=name)
                if named.symbol in entries(named.ptx):
                    return named, named.symbol
        raise names.unknown(self._filename, name, self._choices(output))

    def _choices(self, output: Output, without: names.Match | None = None) -> list[str]:
        """The kernels' names: from the source, and from the PTX for those that macros make."""
        kernels = self.program.kernels().keys()
        own = {one.path[-1] if one.unmangled else "::".join(one.path) for one in kernels}
        made = (names.in_source(symbol) for symbol in entries(output.ptx))
        written = (one for one in kernels if not without or one not in without.signatures)
        return [*map(str, written), *(one for one in made if one not in own)]


def _fault_of_the_name(error: CompileError) -> str:
    """The compiler's complaint about the name, if it has none about the code."""
    reasons = _IN_THE_NAME.findall(str(error))
    return reasons[0] if reasons and len(reasons) == str(error).count(": error: ") else ""


def _advice(found: names.Match) -> str:
    if any(one.template is not None for one in found.signatures):
        return "Give a type or a constant for each parameter of its template:"
    return "It is not a template, so its name is just:"


def _explained(message: str, device: DeviceCode) -> str:
    """The compiler's first errors, and what the reader cannot tell from them."""
    starts = [match.start() for match in re.finditer(r"^.*: error: ", message, re.MULTILINE)]
    if len(starts) > _MOST_ERRORS:
        message = f"{message[: starts[_MOST_ERRORS]]}... and {len(starts) - _MOST_ERRORS} more."
    undefined = {"".join(groups) for groups in _UNDEFINED.findall(message)}
    notes = [
        f"`{name}`, at {place}, is host code, which is set aside. For a kernel to use it, mark it "
        "__device__, or make it constexpr."
        for name, place in device.host_declarations(undefined).items()
    ]
    if device.lacking and not notes and _NOT_DECLARED.search(message):
        lacking = ", ".join(f"<{name}>" for name in dict.fromkeys(device.lacking))
        notes.append(
            f"These headers are not available here, and were left out: {lacking}. If the kernel "
            "needs one that is written for device code, give its folder in the options, as -I/path."
        )
    if "cannot open source file" in message:
        notes.append("If the header is in another folder, give that in the options, as -I/path.")
    return "\n\n".join([message, *notes])
