"""Rewrite a reader's files so that NVRTC takes them. Every line keeps its file and its number."""

import itertools
import re
from collections.abc import Iterable
from pathlib import Path

from kernelsteps.runtime import compiler, sources
from kernelsteps.runtime.loading.includes import Include
from kernelsteps.runtime.loading.outline import erased, inner_includes
from kernelsteps.runtime.loading.program import File, Program
from kernelsteps.runtime.loading.selection import Selection
from kernelsteps.runtime.loading.tokens import Token, rewritten, spellings, tokenize
from kernelsteps.runtime.nvrtc import Nvrtc

_STANDARD = Path(__file__).with_name("standard.cuh")
_STANDARD_NAME, _CUB_NAME = "kernelsteps_standard.cuh", "kernelsteps_cub.cuh"
_CONSTANT_TYPES = {"float", "double", "int", "auto", "const", "constexpr"}
# A header of libcu++ takes up to a second to compile, so each comes only if it is used.
_STD_HEADERS = {
    "type_traits": r"(is|has|add|remove|make|common|underlying)_\w+|(enable_if|conditional|decay)"
    r"(_t)?|\w+_constant|(true|false)_type|void_t",
    "utility": r"pair|make_pair|swap|exchange|declval|\w+_sequence",
    "limits": "numeric_limits",
    "array": "array",
    "tuple": r"tuple\w*|make_tuple|tie",
    "bit": r"bit_\w+|popcount|count[lr]_\w+",
    "complex": "complex",
    "functional": "plus|minus|multiplies|less|greater",
}
# cuBLAS's and torch's headers bring these along, and files rely on that.
_TYPE_HEADERS = {
    "cuda_fp16.h": r"(__)?half2?|__\w+2half\w*",
    "cuda_bf16.h": r"(__)?nv_bfloat162?|__\w+2bfloat16\w*",
    "cuda_fp8.h": r"__nv_fp8\w+",
    "cuComplex.h": r"cu(Float|Double)?Complex",
}
# NVRTC refuses <cub/cub.cuh> for the sake of its host side. These are its parts for kernels.
_CUB_PARTS = {
    (level + "_" + part).title().replace("_", ""): f"cub/{level}/{level}_{part}.cuh"
    for level, parts in {
        "warp": "reduce scan load store exchange merge_sort",
        "block": "reduce scan load store exchange merge_sort radix_sort histogram discontinuity",
    }.items()
    for part in parts.split()
}


class DeviceCode:
    """The part of a program that these words reach, or all of its device code if there are none.

    With None for the words, nothing is set aside. `code`, `options` and `headers` are for the
    compiler. `lacking` names the headers that were left out and are not standard ones.
    """

    def __init__(self, program: Program, roots: Iterable[str] | None, nvrtc: Nvrtc) -> None:
        self._program, self._nvrtc, self._sets_aside = program, nvrtc, roots is not None
        self._selection = Selection(program, roots, _words_of_course_headers(program))
        self._aliases = {
            path: f"kernelsteps_header_{number}" for number, path in enumerate(program.headers)
        }
        self.lacking: list[str] = []
        self.options = f"--pre-include={_STANDARD_NAME}", *program.options
        self.headers: dict[str, tuple[Path, str]] = {}
        self.code = self._rewritten(program.main)
        for path, file in program.headers.items():
            self.headers[self._aliases[path]] = path, self._rewritten(file)
        for header in program.pre_included:
            if header.kind in ("own", "standard", "lacking"):
                self.headers[header.name] = _STANDARD, self._included(header, "")
        self.headers[_STANDARD_NAME] = _STANDARD, self._standard()

    def _standard(self) -> str:
        words = self._selection.words
        lines = [sources.read_text(_STANDARD)]
        if self.lacking:
            undeclared = words - self._program.names
            lines += (f"#include <{name}>" for name in _needed(_TYPE_HEADERS, undeclared))
        if "std" in words and (needed := _needed(_STD_HEADERS, words)):
            lines += (f"#include <cuda/std/{name}>" for name in needed)
            lines.append("namespace std { using namespace ::cuda::std; }")
        return "\n".join([*lines, ""])

    def _rewritten(self, file: File, whole: bool = False) -> str:
        """A file that is included within a declaration is a part of that, and stays `whole`."""
        edits: dict[Token, str] = {}
        inner: set[Token] = set()
        for declaration in () if whole else file.declarations:
            kept = declaration in self._selection.kept
            edits |= declaration.edits if kept else erased(declaration.tokens)
            inner.update(inner_includes(declaration.tokens))
        edits |= {token: "" for token in file.tokens if token.command == "line"}
        edits |= {  # NVRTC does not say which system it runs on, and files refuse unknown ones
            token: re.sub(r"\b__linux__\b", "__CUDACC_RTC__", token.text)
            for token in file.tokens
            if token.command.startswith(("if", "elif"))
        }
        edits = _own_constants(file) | edits
        for token, header in file.included.items():
            if token in edits:
                continue
            if header.kind == "own" and header.path and (whole or token in inner):
                edits[token] = f"#include <{self._whole(header.path)}>"
            elif (directive := self._included(header, token.text)) != token.text:
                edits[token] = directive
        return rewritten(file.text, edits)

    def _whole(self, path: Path) -> str:
        """The name under which the compiler finds this header with nothing set aside."""
        alias = f"{self._aliases[path]}_whole"
        if alias not in self.headers:
            self.headers[alias] = path, ""  # since it may include itself
            self.headers[alias] = path, self._rewritten(self._program.headers[path], whole=True)
        return alias

    def _included(self, header: Include, directive: str) -> str:
        """What is to stand in the place of the directive."""
        library = header.name.partition("/")[0]
        if header.kind == "own" and header.path:
            return f"#include <{self._aliases[header.path]}>"
        if header.kind == "standard":
            return ""
        if library in ("cub", "thrust") and library not in self._selection.words:
            return ""
        if header.name == "cub/cub.cuh":
            used = (path for name, path in _CUB_PARTS.items() if name in self._selection.words)
            self.headers[_CUB_NAME] = _STANDARD, "".join(f"#include <{path}>\n" for path in used)
            return f"#include <{_CUB_NAME}>"
        missing = header.kind == "lacking" or (header.kind == "library" and not self._has(header))
        if missing and self._sets_aside:
            self.lacking.append(header.name)
            return ""
        return directive

    def _has(self, header: Include) -> bool:
        folders = self._nvrtc.include_dirs
        return bool(header.path) or any((folder / header.name).is_file() for folder in folders)

    def host_declarations(self, names: Iterable[str]) -> dict[str, str]:
        """Those of these names that belong to host code, each with its place."""
        wanted = set(names)
        return {
            name: file.place(declaration)
            for file in self._program.files
            for declaration in file.declarations
            if declaration.side == "host"
            for name in sorted(declaration.names & wanted)
        }


def _own_constants(file: File) -> dict[Token, str]:
    """The edits that have a standard macro give way, as at `constexpr double M_PI = 3.14;`."""
    macros = set(re.findall(r"^#define (\w+) ", sources.read_text(_STANDARD), re.MULTILINE))
    edits = {}
    for before, name in itertools.pairwise(file.tokens):
        if name.text in macros and before.text in _CONSTANT_TYPES:
            line = file.text.count("\n", 0, name.start) + 1
            edits[name] = f"\n#undef {name.text}\n#line {line}\n{name.text}"
    return edits


def _needed(headers: dict[str, str], words: set[str]) -> list[str]:
    """Those headers whose pattern one of the words matches."""
    return [name for name, own in headers.items() if any(re.fullmatch(own, one) for one in words)]


def _words_of_course_headers(program: Program) -> frozenset[str]:
    """Such a header may use what the file has declared before it, such as a tile's size."""
    course = {folder.resolve() for folder in sources.include_folders()}
    code = "".join(
        f"#include <{sources.header_name(header.path)}>\n"
        for header in program.includes()
        if header.path and header.path.parent in course
    )
    options = [f"-I{folder}" for folder in sources.include_folders()]
    texts = compiler.headers(code, program.main.name, options).values()
    return spellings(token for text in texts for token in tokenize(text))
