"""The operator interface's names for types, layouts and generations of card."""

import dataclasses
import enum
import numbers

from kernelsteps.runtime.cards import Card


class DataType(str, enum.Enum):
    """An element type. A NumPy or torch dtype, or one of these values, serves as well."""

    F16 = "float16"
    BF16 = "bfloat16"
    F32 = "float32"
    F64 = "float64"
    I8 = "int8"
    I16 = "int16"
    I32 = "int32"
    U8 = "uint8"
    FP8_E4M3 = "fp8_e4m3"
    FP8_E5M2 = "fp8_e5m2"


class Layout(str, enum.Enum):
    """How a matrix is stored. ZN and NZ are blocks of 16 x 16: see `to_layout`."""

    ROW_MAJOR = "row_major"
    COLUMN_MAJOR = "column_major"
    ZN = "zn"
    NZ = "nz"


class Architecture(enum.IntEnum):
    """A generation of cards, by its compute capability."""

    SM70 = 70
    SM75 = 75
    SM80 = 80
    SM90 = 90


BLOCKED = (Layout.ZN, Layout.NZ)


def layout(operator: str, name: str, given: object) -> Layout:
    if isinstance(given, str) and given.upper() in Layout.__members__:
        return Layout[given.upper()]
    raise ValueError(
        f"{operator}: {name} is {given!r}, but must be one of ks.Layout's "
        f"{', '.join(Layout.__members__)}"
    )


def architecture(operator: str, given: object) -> Architecture | None:
    """The one that `arch` names, if it is not None. It may also be written as 80 or "sm80"."""
    if given is None:
        return None
    name = f"SM{int(given)}" if isinstance(given, numbers.Integral) else given
    key = name.upper().replace("_", "") if isinstance(name, str) else ""
    if key in Architecture.__members__:
        return Architecture[key]
    raise ValueError(
        f"{operator}: arch is {given!r}, but must be one of ks.Architecture's "
        f"{', '.join(Architecture.__members__)}"
    )


def capped(card: Card, arch: Architecture | None) -> Card:
    """The card, as dispatch is to see it. One after Hopper lacks wgmma, so its cap stops short."""
    if arch is None or card.sm <= arch:
        return card
    sm = min(arch, Architecture.SM80)
    return dataclasses.replace(card, name=f"{card.name} with arch={arch.name}", sm=int(sm))
