"""The parts of a definition, as the models from which the JSON Schema is made."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, WithJsonSchema, model_validator

from kernelsteps.definitions import elements
from kernelsteps.definitions.faults import choices, shown
from kernelsteps.definitions.sizes import MOST_SIZE


def _known_type(name: str) -> str:
    if name not in elements.NAMES:
        raise ValueError(f"{shown(name)} is no type: {choices(name, elements.NAMES)}")
    return name


def _entry(given: Any) -> Any:
    if type(given) not in (str, int):
        raise ValueError(f"is {shown(given)}, but must be an axis, an expression or a whole number")
    return given


Name = Annotated[str, Field(min_length=1)]
Size = Annotated[int, Field(ge=0, le=MOST_SIZE)]
TypeName = Annotated[
    str, AfterValidator(_known_type), WithJsonSchema({"enum": list(elements.NAMES)})
]
Entry = Annotated[Any, AfterValidator(_entry), WithJsonSchema({"type": ["string", "integer"]})]


class Part(BaseModel):
    """Keys that we do not know are kept."""

    model_config = ConfigDict(extra="allow", strict=True, frozen=True)


class Axis(Part):
    """A size that has a name."""

    type: Literal["const", "var"]
    value: Size | None = Field(None, description="Of a const axis.")
    description: str | None = None

    @model_validator(mode="after")
    def _has_its_value(self) -> "Axis":
        if self.type == "const" and self.value is None:
            raise ValueError('is const, but has no value: add one, or make it "var"')
        if self.type == "var" and self.value is not None:
            raise ValueError('is var, but has a value: remove that, or make it "const"')
        return self


class Tensor(Part):
    """An input or an output."""

    shape: list[Entry] | None = Field(
        description="Axes, or expressions such as K/32. A block type's last entry counts blocks. "
        "null stands for a Python scalar."
    )
    dtype: TypeName
    description: str | None = None


class Member(Part):
    """A field of a block."""

    dtype: str
    count: Size = 1
    bytes: Size | None = None


class FormatSpec(Part):
    """A block format, for people. Its sizes are checked, and its formulas are only text."""

    block_size: Size | None = None
    bytes_per_block: Size | None = None
    bits_per_element: float | None = None
    structure: dict[str, Member] | None = None
    quantize: str | None = None
    dequantize: str | None = None


class Formula(Part):
    """How a product of blocks makes up for the codes' offset, for people."""

    formula: Name
    variables: dict[str, str] | None = Field(None, description="Each symbol's meaning.")
