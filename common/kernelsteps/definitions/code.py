"""Run a reference or a solution: somebody's Python, with all the rights of this process."""

import ast
import contextlib
import inspect
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernelsteps.definitions import rules
from kernelsteps.definitions.expressions import Sizes
from kernelsteps.definitions.slots import Slot
from kernelsteps.measure import unwritten
from kernelsteps.runtime import dtypes
from kernelsteps.runtime.errors import CompileError, KernelError, TooSlowError
from kernelsteps.sim.printable import PlainStream, printable


class Failure(Exception):
    """The code has given no results that can be compared.

    `status` is flashinfer-bench's word for it, or empty if the code is not to blame.
    """

    def __init__(self, status: str, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.status, self.line = status, line


@contextlib.contextmanager
def guarded(file: str) -> Iterator[None]:
    """What the code prints goes to stderr, and what it raises becomes a Failure."""
    try:
        with contextlib.redirect_stdout(PlainStream(sys.stderr)):
            yield
    except Failure:
        raise
    except TooSlowError as error:
        raise Failure("", str(error)) from None
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        line = next((frame.lineno for frame in reversed(frames) if frame.filename == file), None)
        status = "COMPILE_ERROR" if isinstance(error, CompileError) else "RUNTIME_ERROR"
        ours = isinstance(error, CompileError | KernelError)
        said = f"raises {type(error).__name__}: {error}".removesuffix(": ")
        raise Failure(status, str(error) if ours else said, line) from None


@dataclass(frozen=True)
class UserFunction:
    """A function of the inputs. It returns the outputs, or takes them as further arguments."""

    name: str
    function: Callable[..., Any]
    file: str = ""

    def bind(
        self, values: Sequence[Any], inputs: Sequence[Slot], outputs: Sequence[Slot], sizes: Sizes
    ) -> tuple[Callable[[], Any], Callable[[], list[str]]]:
        """The call, on its own copy of the inputs; and a function that names those it changed."""
        own = [x.clone() if isinstance(x, Tensor) else x for x in values]
        arguments = list(map(_as_declared, own, inputs))

        def changed() -> list[str]:
            triples = zip(inputs, values, own, strict=True)
            return [slot.name for slot, a, b in triples if a is not b and not _same_bytes(a, b)]

        if _required(self.function) != len(inputs) + len(outputs):
            return lambda: self.function(*arguments), changed
        device = next((x.device for x in own if isinstance(x, Tensor)), "cpu")
        results = [_unwritten(slot, sizes, device) for slot in outputs]
        return lambda: [self.function(*arguments, *results), tuple(results)][1], changed


def _same_bytes(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.equal(*(x.reshape(-1).view(torch.uint8) for x in (a, b)))


def _required(function: Callable[..., Any]) -> int:
    try:
        given = inspect.signature(function).parameters.values()
    except ValueError:  # a built-in one
        return 0
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in given)


def _unwritten(slot: Slot, sizes: Sizes, device: Any) -> Tensor:
    if slot.element.is_block or slot.element.name == "bool":  # as a scale, these bytes are NaN
        dtype = getattr(torch, slot.bytes_type if slot.element.is_block else "bool")
        return torch.full(slot.shape(sizes), -1, device=device).to(dtype)
    return unwritten.blank(slot.shape(sizes), getattr(torch, slot.element.name), device)


def _as_declared(value: Any, slot: Slot) -> Any:
    if not slot.element.is_block:
        return value
    if slot.element.is_struct:
        return value.cpu().numpy().view(f"V{slot.element.size}")[..., 0].astype(object)
    return value.view(getattr(torch, slot.bytes_type))


def _executed(source: str | bytes, file: str) -> types.ModuleType:
    module = types.ModuleType(f"_kernelsteps_{abs(hash((source, file)))}")
    module.__file__, sys.modules[module.__name__] = file, module  # dataclasses look there
    with guarded(file):
        exec(compile(source, file, "exec"), vars(module))
    return module


def reference(source: str) -> UserFunction:
    """Runs the source, and gives its `run`."""
    return UserFunction("reference", _executed(source, "<reference>").run, "<reference>")


def numbers_in(source: str) -> list[float]:
    """The first of those that are written in it, such as an eps or a theta."""
    nodes = ast.walk(rules.reference_tree(source))
    values = (node.value for node in nodes if isinstance(node, ast.Constant))
    return [float(x) for x in values if isinstance(x, int | float) and x < 1e30][:50]


@contextlib.contextmanager
def _importing_from(folder: str) -> Iterator[None]:
    """A solution finds the modules beside it, both when it is loaded and when it is called."""
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.path.remove(folder)


def solution(given: str | Callable[..., Any]) -> UserFunction:
    """A function, or "file.py::function", where `run` may be left out. Raises ValueError."""
    if callable(given):
        file = getattr(getattr(given, "__code__", None), "co_filename", "")
        return UserFunction(getattr(given, "__name__", "solution"), given, file)
    file, _, name = given.rpartition("::") if "::" in given else (given, "", "run")
    path = Path(file)
    try:
        source = path.read_bytes()
        with _importing_from(folder := str(path.resolve().parent)):
            function = getattr(_executed(source, file), name, None)
    except OSError as error:
        message = f"the solution {file} cannot be read ({error.strerror}): name it as file.py::run"
        raise ValueError(printable(message)) from None
    except Failure as error:
        place = f", line {error.line}," if error.line else ""
        raise ValueError(printable(f"the solution {file}{place} {error}")) from None
    if not callable(function):
        message = f"the solution {file} has no function {name}: name one, as {file}::run"
        raise ValueError(printable(message))
    return UserFunction(f"{path.name}::{name}", _importing_from(folder)(function), file)


def _tensor(value: Any, slot: Slot) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach()
    if slot.entries is None and isinstance(value, int | float | np.generic):
        scalar, dtype = torch.tensor(value), getattr(torch, slot.element.name)
        return scalar.to(dtype) if torch.can_cast(scalar.dtype, dtype) else scalar
    if hasattr(value, "__cuda_array_interface__"):
        value = value.get()
    if slot.element.is_block and (isinstance(value, list) or getattr(value, "dtype", 0) == "O"):
        blocks = np.array(value, object)
        if all(isinstance(b, bytes) and len(b) == slot.element.size for b in blocks.flat):
            value = np.frombuffer(b"".join(blocks.flat), np.uint8).reshape(*blocks.shape, -1)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OSU":
        name = "bool" if value.dtype == bool else dtypes.of(value.dtype).library_name
        tensor = torch.empty(value.shape, dtype=getattr(torch, name))
        tensor.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(value.tobytes(), np.uint8)
        return tensor
    message = f"gives {type(value).__name__} for {slot.name}, which must be an array of {slot}"
    raise Failure("INCORRECT_DTYPE", message)


def results(returned: Any, outputs: Sequence[Slot], sizes: Sizes) -> list[Tensor]:
    """What code has returned, as one tensor for each output. Raises Failure."""
    if isinstance(returned, dict) and all(slot.name in returned for slot in outputs):
        returned = tuple(returned[slot.name] for slot in outputs)
    several = isinstance(returned, tuple) or (isinstance(returned, list) and len(outputs) > 1)
    if len(values := returned if several else [returned]) != len(outputs):
        message = f"gives {len(values)} results, but there are {len(outputs)} outputs"
        raise Failure("INCORRECT_SHAPE", message)

    found = []
    for value, slot in zip(values, outputs, strict=True):
        tensor, shape, is_block = _tensor(value, slot), slot.shape(sizes), slot.element.is_block
        name, wanted = str(tensor.dtype).removeprefix("torch."), slot.element.name
        if name not in (("uint8", "int8") if is_block else (wanted,)):
            message = (
                f"gives {name} for {slot.name}, which must be {'uint8' if is_block else wanted}"
            )
            raise Failure("INCORRECT_DTYPE", message)
        if is_block and tensor.shape == (*shape[:-2], shape[-2] * shape[-1]):  # as ks.quantize's
            tensor = tensor.reshape(shape)
        if tensor.shape != shape:
            message = (
                f"gives the shape {tuple(tensor.shape)} for {slot.name}, which must be {shape}"
            )
            raise Failure("INCORRECT_SHAPE", message)
        found.append(tensor.view(torch.uint8) if is_block else tensor)
    return found
