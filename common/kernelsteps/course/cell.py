"""Compile a `%%cuda` cell, and choose a Python name for each of its kernels."""

import collections
import numbers
import re
from collections.abc import Callable, Sequence

from kernelsteps.runtime import backends, ptxas
from kernelsteps.runtime.errors import CompileError, message_alone
from kernelsteps.runtime.guarded import CELL, CellKernel, GuardedKernel
from kernelsteps.runtime.kernel import entries
from kernelsteps.runtime.loading import names
from kernelsteps.runtime.loading.cuda_source import CudaSource
from kernelsteps.runtime.loading.ptx_source import is_ptx
from kernelsteps.runtime.loading.signature import Signature
from kernelsteps.runtime.raw import RawKernel, compiled
from kernelsteps.sim.printable import printable


class KernelTemplate:
    """A cell's template of kernels. `gemm[128, 8]` is the RawKernel "gemm<128, 8>"."""

    def __init__(self, signature: Signature, make: Callable[[str], RawKernel]) -> None:
        self._signature, self._make = signature, make
        self._instances: dict[str, RawKernel] = {}

    @message_alone
    def __getitem__(self, arguments: object) -> RawKernel:
        """Each argument is an integer, a bool, or C++ in a string, such as "float"."""
        given = arguments if isinstance(arguments, tuple) else (arguments,)
        for one in given:
            if not isinstance(one, str | numbers.Real):
                raise TypeError(
                    f"{self._signature} was given {one!r}, but takes a number for each constant, "
                    'and for each type its C++ name in a string, such as "float"'
                )
        spelled = (str(one).lower() if isinstance(one, bool) else str(one) for one in given)
        name = f"{'::'.join(self._signature.path)}<{', '.join(spelled)}>"
        if name not in self._instances:
            self._instances[name] = self._make(name)
        return self._instances[name]

    @message_alone
    def __call__(self, *launch: object, **options: object) -> None:
        """Always raises, since only an instance can be launched."""
        example = f"{self._signature.path[-1]}[{', '.join(self._signature.template or ())}]"
        raise TypeError(
            f"{self._signature} is a template: launch it as {example}(grid, block, args), with a "
            'number for each constant and a string such as "float" for each type'
        )

    simulate = __call__

    def __repr__(self) -> str:
        return f"<the template {self._signature}>"


def _variables(qualified: Sequence[str]) -> dict[str, str]:
    """For each C++ name, its last part. If two share that, `fast::gemm` becomes `fast_gemm`."""
    last = {name: name.rpartition(":")[2] for name in qualified}
    uses = collections.Counter(last.values())
    return {name: own if uses[own] == 1 else name.replace("::", "_") for name, own in last.items()}


def kernels(
    cell: str, options: Sequence[str], instances: Sequence[str], guarded: bool
) -> dict[str, RawKernel | KernelTemplate]:
    """The variables of a cell, whose first line was the magic's own.

    `instances` are such as "gemm<128, 8>" or "small=gemm<64, 8>".
    """
    code, architecture = f"\n{cell}", backends.card().architecture

    def make(name: str) -> RawKernel:
        return (GuardedKernel if guarded else CellKernel)(code, name, options)

    templates: dict[str, Signature] = {}
    if is_ptx(code):
        output = ptxas.assemble(code, CELL, architecture, tuple(options))
    else:
        source = CudaSource(code, CELL, options)
        output = source.compile(backends.compiler(), architecture)
        signatures = (one for one in source.program.kernels() if one.template is not None)
        templates = {"::".join(one.path): one for one in signatures}
    plain = [name for name in map(names.in_source, entries(output.ptx)) if name not in templates]
    if not plain and not templates:
        raise CompileError("The cell has no kernel. Declare one as `__global__ void`.")
    for warning in re.finditer(rf"^{CELL}\((\d+)\): (warning.*)", output.log, re.MULTILINE):
        print(f"{CELL}:{warning[1]}: {printable(warning[2])}")

    found: dict[str, RawKernel | KernelTemplate] = {
        variable: KernelTemplate(templates[name], make) if name in templates else make(name)
        for name, variable in _variables([*plain, *templates]).items()
    }
    for instance in instances:
        match = re.fullmatch(r"(?:(\w+)=)?((?:[\w:]*:)?(\w*).*)", instance, re.DOTALL)
        assert match
        found[match[1] or match[3]] = kernel = make(match[2])
        compiled(kernel)  # so that the cell reports its errors
    return found
