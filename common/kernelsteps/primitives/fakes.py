"""For an operator's fake: the function that tells torch's tracers what its result is like."""

import sys
from collections.abc import Callable, Sequence
from typing import Any


class Misfit(Exception):
    """The arguments of a fake describe no result."""


def require(condition: object) -> None:
    """If this fails, the function itself will be asked what is wrong."""
    if not condition:
        raise Misfit


def broadcast(first: Sequence[int], second: Sequence[int]) -> tuple[int, ...]:
    """The shape to which two broadcast. If there is none, `require` fails."""
    for one, other in zip(reversed(first), reversed(second), strict=False):
        require(one == other or one == 1 or other == 1)
    return tuple(sys.modules["torch"].broadcast_shapes(first, second))


def torch_type(name: str) -> Any:
    """A fake runs only under torch, but its module must load without."""
    return getattr(sys.modules["torch"], name)


def like(*names: str) -> Callable[..., Any]:
    """The fake of results that have the shapes and the types of these arguments."""

    def fake(**given: Any) -> Any:
        results = tuple(given[name].new_empty(given[name].shape) for name in names)
        return results if len(names) > 1 else results[0]

    return fake
