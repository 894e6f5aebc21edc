"""A function's arguments as the flat list that a registered operator takes, and back."""

import enum
import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from kernelsteps.ops.torch_ops.arguments import Kind

NAMESPACE = "kernelsteps"

Values = dict[str, Any]  # a call's arguments, by name


class Schema:
    """The arguments of one operator, in order."""

    def __init__(self, kinds: dict[str, Kind]) -> None:
        self.kinds = kinds
        self.fields = [field.format(name) for name, kind in kinds.items() for field in kind.fields]
        self.names = [field.split()[1] for field in self.fields]

    def text(self, results: int) -> str:
        """As torch.library reads it."""
        returned = "Tensor" if results == 1 else f"({', '.join(['Tensor'] * results)})"
        return f"({', '.join(self.fields)}) -> {returned}"

    def flatten(self, values: Values) -> list[Any] | str:
        """The operator's arguments, or what is wrong with the first value that does not fit."""
        flat: list[Any] = []
        for name, kind in self.kinds.items():
            value = values[name]
            fields = kind.flatten(value)
            if fields is None:
                return f"{name} is {_shown(value)}, but must be {kind.accepted}"
            flat.extend(fields)
        return flat

    def restore(self, flat: Sequence[Any]) -> Values:
        """The function's arguments."""
        rest = iter(flat)
        return {
            name: kind.restore(*itertools.islice(rest, len(kind.fields)))
            for name, kind in self.kinds.items()
        }


def _shown(value: object) -> str:
    if isinstance(value, enum.Enum):
        return value.name
    is_plain = value is None or isinstance(value, (str, int, float))
    return repr(value) if is_plain else f"of type {type(value).__name__}"


def detached(flat: list[Any]) -> list[Any]:
    """Arguments that autograd does not follow."""
    return [one.detach() if isinstance(one, Tensor) and one.requires_grad else one for one in flat]
