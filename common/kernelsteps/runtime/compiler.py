"""Compile CUDA source, through a cache keyed on all that can change the result."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from kernelsteps.runtime import cache, sources
from kernelsteps.runtime.errors import CompileError
from kernelsteps.runtime.nvrtc import Headers, Nvrtc, Output

_GAP = r"(?:[^\S\n]|\\\r?\n|/\*(?:[^*]|\*(?!/))*\*/)*"  # what may part the words of a directive
_DIRECTIVE = rf"(?:^|\*/)[^\S\n]*#{_GAP}include(?:_next)?\b{_GAP}"
INCLUDE = re.compile(rf'{_DIRECTIVE}(?P<quote>["<])(?P<name>[^">\n]+)[">]', re.MULTILINE)
_COMPUTED_INCLUDE = re.compile(rf"{_DIRECTIVE}[A-Za-z_]", re.MULTILINE)
_HAS_INCLUDE = re.compile(rf'__has_include{_GAP}\({_GAP}["<](?P<name>[^">\n]+)[">]')
_TWO_VERSIONS = """

Your copy of the course has earlier versions of these headers: {}. They clash with today's.
Include every header with its folder, as in "base/reduce.cuh"."""


def _option_values(options: Sequence[str], short: str, long: str) -> list[str]:
    """The values of an option, however it is spelled: -Ix, -I x, --long=x, or in two items."""
    values = []
    for option, following in zip(options, [*options[1:], ""], strict=False):
        if match := re.fullmatch(rf"\s*(?:{long}|{short})[= ]*(.*)", option, re.DOTALL):
            values.append((match[1] or following).strip())
    return values


def include_paths(options: Sequence[str]) -> list[Path]:
    """The folders that these options name with -I."""
    return [*map(Path, _option_values(options, "-I", "--include-path"))]


def pre_included(options: Sequence[str]) -> list[str]:
    """The headers that these options put before the code."""
    return _option_values(options, "-include", "--pre-include")


def definitions(options: Sequence[str]) -> str:
    """The macros that these options define with -D, as directives."""
    macros = (one.partition("=") for one in _option_values(options, "-D", "--define-macro"))
    return "".join(f"#define {name} {body if sign else 1}\n" for name, sign, body in macros)


def _included_names(code: str) -> list[str]:
    """The compiler looks for a name's UTF-8 bytes, whatever the locale."""
    matches = *INCLUDE.finditer(code), *_HAS_INCLUDE.finditer(code)
    return [os.fsdecode(match["name"].encode()) for match in matches]


def full_options(architecture: str, options: Sequence[str]) -> list[str]:
    """The caller's options, and those that every kernel gets. Subnormals are never flushed."""
    standard = [] if _option_values(options, "-std", "--std") else ["--std=c++17"]
    includes = [f"-I{folder}" for folder in sources.include_folders()]
    return [
        f"--gpu-architecture={architecture}",
        "--generate-line-info",
        "--ptxas-options=--verbose",
        *standard,
        *options,
        *includes,
    ]


def headers(code: str, filename: str, options: Sequence[str]) -> dict[Path, str]:
    """Every header that the code may reach, with its text, apart from the compiler's own."""
    folders, names = include_paths(options), [*pre_included(options), *_included_names(code)]
    wanted = [(name, [Path(filename).parent, Path(), *folders]) for name in names]
    found: dict[Path, str] = {}
    while wanted:
        name, places = wanted.pop()
        for path in map(Path.resolve, filter(os.path.isfile, (place / name for place in places))):
            if path not in found:
                found[path] = sources.read_text(path)
                wanted += [
                    (inner, [path.parent, *folders]) for inner in _included_names(found[path])
                ]
    return found


def _with_byte_order_marks(included: Mapping[Path, str]) -> Headers:
    """By name, the course's headers that an editor has saved with one, which NVRTC cannot read.

    A header that shares its name with one from elsewhere is left out, since it would hide that.
    """
    marked = {}
    for path in filter(sources.has_byte_order_mark, included):
        copies = {(folder / path.name).resolve() for folder in sources.include_folders()}
        if any(other.name == path.name and other not in copies for other in included):
            continue
        full_name = sources.header_name(path)
        if sources.find_header(path.name) == path:  # so that it is one file under both names
            marked[path.name] = path, f"#include <{full_name}>"
        if sources.find_header(full_name) == path:
            marked[full_name] = path, included[path]
    return marked


def _older_headers(included: Mapping[Path, str]) -> list[str]:
    """Those that a reader's copy has kept from before the headers moved to folders."""
    files = {str(path): f"{sources.INCLUDE_DIR}/{path.name}" for path in included}
    return [path for path, file in files.items() if path.endswith(file) and sources.moved_to(file)]


def compile_source(
    code: str,
    filename: str,
    compiler: Nvrtc,
    architecture: str,
    options: Sequence[str] = (),
    given: Headers | None = None,
    expression: str = "",
) -> Output:
    """Compile for one architecture, such as "sm_80". No GPU is needed.

    `given` are headers that are not on disk. `expression` is as for `Nvrtc.compile`.
    """
    if "\0" in code.rstrip("\0"):  # NVRTC would stop reading there
        line = code.partition("\0")[0].count("\n") + 1
        raise CompileError(
            f"{filename}:{line}: there is a NUL character. Delete it, or save the file as UTF-8"
        )
    flags = full_options(architecture, options)
    given = given or {}
    all_code = "\n".join([code, *(text for _, text in given.values())])
    included = headers(all_code, filename, flags)
    ingredients = (all_code, filename, flags, sorted(included.items()), compiler.identity)
    extras = (expression, given) if expression or given else ()
    key = hashlib.sha256(ascii((*ingredients, *extras)).encode()).hexdigest()
    # `#include MACRO` hides a header from the key.
    cacheable = not any(map(_COMPUTED_INCLUDE.search, (all_code, *included.values())))
    if cacheable and (stored := cache.read(key)):
        return stored

    in_memory = {**_with_byte_order_marks(included), **given}
    output = compiler.compile(code, filename, flags, in_memory, expression)
    if not output.cubin:
        log = re.sub(r"^(\S.*?)\((\d+)\):", r"\1:\2:", output.log, flags=re.MULTILINE)
        hint = ""
        if "already been defined" in log and (older := _older_headers(included)):
            hint = _TWO_VERSIONS.format(", ".join(older))
        raise CompileError(
            f"{filename} does not compile for {architecture}:\n\n{log.strip()}{hint}"
        )
    if cacheable and headers(all_code, filename, flags) == included:  # none was saved meanwhile
        cache.write(key, output)
    return output
