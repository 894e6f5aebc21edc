"""Load a kernel from PTX that another compiler wrote, such as Triton."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kernelsteps.runtime import ptxas, sources
from kernelsteps.runtime.kernel import Kernel, entries, kernel_in
from kernelsteps.runtime.loading import names
from kernelsteps.runtime.loading.signature import Declared
from kernelsteps.runtime.nvrtc import Nvrtc
from kernelsteps.runtime.nvrtc_paths import in_quotes
from kernelsteps.sim.comments import without_comments
from kernelsteps.sim.ptx.parser import unescaped

_FILE = re.compile(r'^[ \t]*\.file\s+(\d+)\s+"([^"\n]*)".*', re.MULTILINE)
_LOCATION = re.compile(r"^[ \t]*\.loc\s+(\d+)\s.*", re.MULTILINE)
_SOURCE_SUFFIXES = (".py", ".cu", ".cuh", ".h", ".hpp", ".cpp")  # no other file is ever quoted


def is_ptx(code: str) -> bool:
    """Every module starts with its version."""
    return without_comments(code).lstrip().startswith(".version")


class PtxSource:
    """A module. Its options go to ptxas."""

    def __init__(self, code: str, filename: str, options: Sequence[str]) -> None:
        self._code, self._filename, self._options = code, filename, tuple(options)

    def parameters(self, name: str) -> tuple[Declared, ...]:
        """PTX does not say what a pointer points to."""
        return ()

    def kernel(self, name: str, compiler: Nvrtc, architecture: str) -> Kernel:
        """By its symbol, or by the C++ name within that."""
        output = ptxas.assemble(self._code, self._filename, architecture, self._options)
        code = without_comments(output.ptx)
        symbol = self._symbol(name, list(entries(code)))
        if not (texts := _source_files(output.ptx, symbol)):
            # Without .loc lines, the simulator numbers instructions by their own lines.
            code = _LOCATION.sub("", _FILE.sub("", output.ptx))
            own = Path(self._filename).name
            quoted = in_quotes(os.fsencode(own)).decode()
            output = replace(output, ptx=f'{code}\n.file 0 "{quoted}"\n')
            texts = {own: self._code}
        return kernel_in(output, symbol, name, texts)

    def _symbol(self, name: str, symbols: list[str]) -> str:
        if name in symbols:
            return name
        found = names.symbols_for(name, symbols)
        if len(found) != 1:
            raise names.unknown(self._filename, name, found or symbols)
        return found[0]


def _source_files(ptx: str, symbol: str) -> dict[str, str]:
    """The files that the PTX names, with the kernel's own first, or none if that one is gone."""
    texts = {}
    for number, quoted in _FILE.findall(ptx):
        try:
            name = unescaped(quoted)
            if name.endswith(_SOURCE_SUFFIXES) and Path(name).is_file():
                texts[number] = name, sources.read_text(Path(name))
        except (OSError, UnicodeError):
            continue
    start = re.search(rf"\.entry\s+{re.escape(symbol)}(?![\w$])", ptx)
    first = _LOCATION.search(ptx, start.end() if start else 0)
    return dict([texts[first[1]], *texts.values()]) if first and first[1] in texts else {}
