"""Give a context variable a value for the length of a `with` block."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TypeVar

_T = TypeVar("_T")


@contextlib.contextmanager
def setting(variable: ContextVar[_T], value: _T) -> Iterator[None]:
    """The earlier value comes back at the end."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
