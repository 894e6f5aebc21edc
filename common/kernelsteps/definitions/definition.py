"""ks.Definition: load, validate and save. None of that runs the reference, or needs torch."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, ValidationError

from kernelsteps.definitions import faults, jsonfile, rules
from kernelsteps.definitions.faults import DefinitionError, FileFault
from kernelsteps.definitions.schema import Axis, FormatSpec, Formula, Name, Part, Tensor
from kernelsteps.runtime.files import write_atomically

FORMAT = 1


class Definition(Part):
    """One workload: its axes, constraints and tensors, and a reference in PyTorch."""

    kernelsteps_format: Literal[1] = Field(1, description="The version of this format.")
    name: Name
    op_type: Name = Field(
        description="With the tensors' order, shapes and types, it picks the operator."
    )
    description: str | None = None
    tags: list[Name] = Field([], description="Such as status:verified.")
    axes: dict[Name, Axis]
    constraints: list[Name] = Field([], description="Python expressions, such as K % 32 == 0.")
    inputs: dict[Name, Tensor] = Field(description="In the order of the reference's arguments.")
    outputs: dict[Name, Tensor] = Field(min_length=1)
    quantization_spec: dict[Name, FormatSpec] | None = None
    compensation_formula: Formula | None = None
    reference: str | None = Field(None, description="Python that defines run(*inputs).")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Definition":
        """Read a JSON file. Raises DefinitionError, with all of its faults."""
        try:
            return cls.from_dict(jsonfile.parse(jsonfile.read_text(Path(path))))
        except DefinitionError as error:
            raise DefinitionError(error.faults, os.fspath(path)) from None

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> "Definition":
        """The same for what such a file would hold.

        >>> import kernelsteps as ks
        >>> x = {"shape": ["n"], "dtype": "float32"}
        >>> fields = {"name": "mine", "op_type": "silu", "inputs": {"x": x}, "outputs": {"y": x}}
        >>> ks.Definition.from_dict({**fields, "axes": {"n": {"type": "var"}}}).inputs["x"].shape
        ['n']
        """
        if not isinstance(content, dict):
            message = f"is {faults.shown(content)}, but a definition is one JSON object, {{…}}"
            raise DefinitionError([FileFault("", message)])
        if type(version := content.get("kernelsteps_format")) is int and version > FORMAT:
            message = f"is {version}, and this version reads up to {FORMAT}: upgrade kernelsteps"
            raise DefinitionError([FileFault("kernelsteps_format", message)])
        found = list(jsonfile.oddities(content))
        try:
            definition = cls.model_validate(content)
        except ValidationError as error:
            found += faults.of_model(error)
        if found := found + rules.examine(content).faults:
            raise DefinitionError(found)
        return definition

    @classmethod
    def json_schema(cls) -> dict[str, Any]:
        """For an editor or another program. It knows nothing of axes, constraints or Python."""
        return {
            "$schema": "https://json-schema.org/draft/2020-12/schema",
            **cls.model_json_schema(),
        }

    @property
    def warnings(self) -> tuple[FileFault, ...]:
        """What is accepted but worth knowing, such as a constraint that is not checked."""
        return tuple(rules.examine(self.to_dict()).warnings)

    def to_dict(self) -> dict[str, Any]:
        """With the keys that it was given, known or not, and no others."""
        return self.model_dump(exclude_unset=True)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as UTF-8, whole or not at all. One that would not load again is refused."""
        self.from_dict(content := self.to_dict())
        write_atomically(Path(path).resolve(), jsonfile.encoded(content))
