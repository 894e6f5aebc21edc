"""A tensor that reports each write to it, for the copies that a layer hands out of its weights."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._pytree import tree_leaves


class Watched(Tensor):
    """Its views are watched too. All else that is made from it is an ordinary tensor."""

    _on_write: Callable[[], None]

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return call(func, args, kwargs or {})

    def resolve_conj(self) -> Tensor:
        """Another object, since the runtime lets a kernel write only to what resolves to itself."""
        return self.detach()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return unwatched(self).__reduce_ex__(protocol)


def watched(tensor: Tensor, on_write: Callable[[], None], kind: type[Watched] = Watched) -> Tensor:
    """The same memory, as a tensor that calls `on_write` after each write."""
    if type(tensor) is not Tensor or get_proxy_mode():
        return tensor  # a tracer's stand-in, which cannot change its class
    made = Tensor._make_subclass(kind, tensor)  # which leaves no unwatched `_base`
    made._on_write = on_write
    return made


def unwatched(value: Any) -> Any:
    """A watched tensor's memory as an ordinary tensor. Any other value is returned as it is."""
    if not isinstance(value, Watched):
        return value
    with torch._C.DisableTorchFunctionSubclass():
        return value.detach()


def call(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call the function, and report its writes. Not all show in a name, but torch counts them."""
    given = [one for one in tree_leaves((args, kwargs)) if isinstance(one, Watched)]
    versions = [one._version for one in given]
    result = func(*args, **kwargs)
    for one, version in zip(given, versions, strict=True):
        if one._version != version:
            one._on_write()
    if isinstance(result, np.ndarray) and not result.flags.owndata:
        result.flags.writeable = False
    return _with_views_watched(result, given)


def _with_views_watched(result: Any, given: list[Watched]) -> Any:
    if type(result) is tuple:
        return tuple(_with_views_watched(one, given) for one in result)
    if type(result) is Tensor:
        for one in given:
            if torch._C._is_alias_of(result, one):  # type: ignore[attr-defined]
                return watched(result, one._on_write, type(one))
    return result
