"""A reader's file together with the reader's own headers, read and outlined."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kernelsteps.runtime import sources
from kernelsteps.runtime.compiler import definitions, include_paths, pre_included
from kernelsteps.runtime.errors import CompileError
from kernelsteps.runtime.loading import includes
from kernelsteps.runtime.loading.includes import Include
from kernelsteps.runtime.loading.macros import Macros
from kernelsteps.runtime.loading.outline import Declaration, Outline, inner_includes
from kernelsteps.runtime.loading.signature import Aliases, Signature
from kernelsteps.runtime.loading.tokens import Token, enabled, tokenize


@dataclass(eq=False)
class File:
    """The main file, or one of the reader's headers."""

    name: str
    text: str
    included: dict[Token, Include] = field(default_factory=dict)
    declarations: list[Declaration] = field(default_factory=list)

    @functools.cached_property
    def tokens(self) -> list[Token]:
        """All but its comments, among which is whatever stands in an `#if 0`."""
        return list(enabled(tokenize(self.text)))

    def place(self, declaration: Declaration) -> str:
        """Such as "gemm.cu:12"."""
        first = next(token for token in declaration.tokens if token.kind != "directive")
        line = self.text.count("\n", 0, first.start) + 1
        return f"{Path(self.name).name}:{line}"


class Program:
    """Every branch but an `#if 0` counts, since only the compiler knows which ones hold."""

    def __init__(self, code: str, filename: str, options: Sequence[str]) -> None:
        self.main, self.options = File(filename, code), tuple(options)
        self.headers: dict[Path, File] = {}
        self._folders = include_paths(options)
        self.pre_included = [
            includes.resolve(name, Path(), self._folders) for name in pre_included(options)
        ]
        for header in self.pre_included:
            self._add(header)
        self._follow(self.main)

        self.files = [self.main, *self.headers.values()]
        written = (token for file in self.files for token in file.tokens)
        self.macros = Macros([*tokenize(definitions(options)), *written])
        self.namespaces: set[str] = set()
        for file in self.files:
            outline = Outline(file.text, file.tokens, self.macros)
            file.declarations = outline.declarations
            self.namespaces |= outline.namespaces
        for file in self.files:
            for declaration in file.declarations:
                parts = self._fragments(file, declaration)
                declaration.included = [token for part in parts for token in part.tokens]
        self.names = {name for declaration in self.declarations() for name in declaration.names}

    def _follow(self, file: File) -> None:
        for token in file.tokens:
            if header := includes.named_by(token, Path(file.name).parent, self._folders):
                file.included[token] = header
                self._add(header)

    def _add(self, header: Include) -> None:
        if header.kind == "own" and header.path and header.path not in self.headers:
            try:
                file = File(str(header.path), sources.read_text(header.path))
            except OSError as error:
                raise CompileError(f"{header.path} cannot be read: {error.strerror}") from None
            self.headers[header.path] = file
            self._follow(file)

    def _fragments(self, file: File, declaration: Declaration) -> Iterable[File]:
        """The reader's files that stand within one of this file's declarations, at any depth."""
        found: dict[Path, File] = {}

        def follow(headers: Iterable[Include | None]) -> None:
            for path in (header.path for header in headers if header):
                if path and path in self.headers and path not in found:
                    found[path] = self.headers[path]
                    follow(found[path].included.values())

        inner = inner_includes(declaration.tokens)
        follow(file.included.get(token) for token in inner if token not in declaration.edits)
        return found.values()

    def declarations(self) -> Iterator[Declaration]:
        """Those of all its files."""
        return (one for file in self.files for one in file.declarations)

    def includes(self) -> Iterator[Include]:
        """Those of all its files."""
        return (header for file in self.files for header in file.included.values())

    @functools.cached_property
    def has_host_code(self) -> bool:
        """Whether it declares anything for the host, or includes a library for that."""
        libraries = any(header.kind == "lacking" for header in self.includes())
        return libraries or any(one.side == "host" for one in self.declarations())

    def aliases(self) -> Aliases:
        """What its macros, typedefs and usings stand for. Any other type of its own is "?"."""
        found: dict[str, set[str]] = {}
        for name, body in self.macros.definitions:
            found.setdefault(name, set()).add(" ".join(_plain_words(body)))
        for declaration in self.declarations():
            for name in declaration.names if declaration.side == "either" else ():
                match _plain_words(declaration.tokens):
                    case ["typedef", *words, own, ";"] | ["using", own, "=", *words, ";"] if (
                        own == name
                    ):
                        meaning = " ".join(words)
                    case _:
                        meaning = "?"
                found.setdefault(name, set()).add(meaning)
        return found

    def kernels(self) -> dict[Signature, File]:
        """Each that it defines without a macro's help, with the file that does so."""
        return {
            one.signature: file for file in self.files for one in file.declarations if one.signature
        }


def _plain_words(tokens: Iterable[Token]) -> list[str]:
    code = (token.text for token in tokens if token.kind != "directive")
    return [word for word in code if word not in ("const", "volatile")]
