"""flashinfer-bench's workloads: sizes for a definition, and perhaps some of its inputs."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from pydantic import Field, ValidationError, model_validator

from kernelsteps.definitions import faults, jsonfile, rules, slots
from kernelsteps.definitions.definition import Definition
from kernelsteps.definitions.expressions import Sizes
from kernelsteps.definitions.faults import DefinitionError, FileFault, shown
from kernelsteps.definitions.schema import Name, Part, Size
from kernelsteps.definitions.sizes import GaveUp, solve, usual
from kernelsteps.definitions.slots import Slot

if TYPE_CHECKING:
    from torch import Tensor


class Input(Part):
    """Where one input comes from."""

    type: Literal["random", "scalar", "safetensors"]
    value: Any = None
    path: Name | None = None
    tensor_key: Name | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> "Input":
        if self.type == "scalar" and not isinstance(self.value, int | float):
            raise ValueError(f"has the value {shown(self.value)}: give a number, true or false")
        if self.type == "safetensors" and not (self.path and self.tensor_key):
            raise ValueError("is in safetensors: give its path and its tensor_key")
        return self


class Workload(Part):
    """Inputs that it leaves out are random."""

    uuid: Name
    axes: dict[Name, Size]
    inputs: dict[Name, Input] = Field({})


class _Trace(Part):
    definition: Name
    workload: Workload


class Line(NamedTuple):
    """A workload, and where it stands."""

    file: Path
    number: int
    definition: str
    workload: Workload

    def fault(self, path: faults.Path, message: str) -> FileFault:
        """At this path within the workload."""
        return _on_line(self.number, faults.at(("workload", *path), message))

    def misfits(self, definition: Definition) -> Iterator[FileFault]:
        """Where it disagrees with its definition. No tensor is read."""
        conditions, unmet = rules.examine(definition.to_dict()).conditions, list[FileFault]()
        free = [name for name, axis in definition.axes.items() if axis.type == "var"]
        try:
            fixed = slots.fixed(definition, self.workload.axes)
            with contextlib.suppress(GaveUp):
                unmet += solve(conditions, fixed, usual(free))[1]
        except DefinitionError as error:
            unmet += error.faults
        for fault in unmet:
            yield self.fault(("axes",), f"do not suit the definition's {fault}")
        for name, spec in self.workload.inputs.items():
            if name not in definition.inputs:
                cure = faults.choices(name, definition.inputs)
                yield self.fault(("inputs", name), f"is no input of the definition: {cure}")
            elif spec.type == "scalar" and definition.inputs[name].shape is not None:
                yield self.fault(("inputs", name), "is a tensor: give it no scalar")

    def tensor(self, slot: Slot, sizes: Sizes) -> "Tensor":
        """An input from its safetensors file, on the host. Raises DefinitionError."""
        import safetensors
        import torch

        spec, wanted = self.workload.inputs[slot.name], slot.shape(sizes)
        path = root(self.file) / str(spec.path)
        types = ("uint8", "int8") if slot.element.is_block else (slot.element.name,)
        try:
            with safetensors.safe_open(path, "pt") as stored:
                tensor: Tensor = stored.get_tensor(spec.tensor_key)
            name = str(tensor.dtype).removeprefix("torch.")
            if tensor.shape == wanted and name in types:
                return tensor.view(torch.uint8) if slot.element.is_block else tensor
            message = (
                f"{path} holds {name} of {tuple(tensor.shape)}, but this input is {types[0]} of "
                f"{wanted}: correct the axes, or the file"
            )
        except (OSError, ValueError, safetensors.SafetensorError) as error:
            cure = "a path starts at the dataset's top. If that is in git, run `git lfs pull`"
            message = f"{shown(spec.tensor_key)} cannot be read from {path} ({error}): {cure}"
        raise DefinitionError([self.fault(("inputs", slot.name), message)], str(self.file))


def root(file: Path) -> Path:
    """The top of the dataset that a file of workloads is in, or else the file's own folder."""
    folders = file.absolute().parents
    return next((f.parent for f in folders if f.name in ("workloads", "traces")), file.parent)


def _on_line(number: int, fault: FileFault) -> FileFault:
    return FileFault(", ".join(filter(None, (f"line {number}", fault.place))), fault.message)


def read(file: Path) -> Iterator[Line | FileFault]:
    """Each line that is not empty, or its faults. Raises DefinitionError if none can be read."""
    for number, text in enumerate(jsonfile.read_text(file).split("\n"), 1):
        if not text.strip():
            continue
        found: list[FileFault] = []
        try:
            found += jsonfile.oddities(content := jsonfile.parse(text, number))
            trace = _Trace.model_validate(content)
            if not found:
                yield Line(file, number, trace.definition, trace.workload)
        except ValidationError as error:
            found += faults.of_model(error)
        except DefinitionError as error:
            found += (FileFault(at, f"{why}. A workload is one line") for at, why in error.faults)
        yield from (f if f.place.startswith("line ") else _on_line(number, f) for f in found)
