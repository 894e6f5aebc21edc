"""A dense copy of a layer's weights that refuses writes, since they could not reach the layer."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._pytree import tree_leaves

REFUSAL = (
    "QuantizedLinear: the weights are quantized, and cannot be written to or trained. To merge an "
    "adapter, or to change them in another way, call `ks.nn.dequantize_model(model)` first. For a "
    "copy of your own, take `weight.clone()`"
)
_WRITES = ("__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")
_VIEWS = (
    *("__getitem__", "data", "detach", "T", "mT", "t", "transpose", "permute"),
    *("view", "view_as", "reshape", "flatten", "squeeze", "unsqueeze"),
    *("narrow", "select", "diagonal", "chunk", "split", "unbind"),
)


class ReadOnly(Tensor):
    """Its views are read-only too. All else that is computed from it is an ordinary tensor."""

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        name, first = _name(func), args[0] if args else kwargs.get("tensor")
        if isinstance(first, cls) and _writes(name, [*args[1:], *kwargs.values()]):
            raise RuntimeError(REFUSAL)
        with torch._C.DisableTorchFunctionSubclass():
            if not torch.compiler.is_dynamo_compiling():
                return _watched(func, args, kwargs)
            # Dynamo knows neither versions nor storages, so it has to go by names.
            if isinstance(kwargs.get("out"), cls):
                raise RuntimeError(REFUSAL)
            is_view = isinstance(first, cls) and name in _VIEWS
            return _protected(func(*args, **kwargs), lambda _: is_view)

    def resolve_conj(self) -> Tensor:
        """Another object, since the runtime lets a kernel write only to what resolves to itself."""
        return read_only(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


def read_only(tensor: Tensor) -> Tensor:
    """The same memory, as a `ReadOnly`."""
    if torch.compiler.is_dynamo_compiling():
        return tensor.as_subclass(ReadOnly)
    if type(tensor) not in (Tensor, ReadOnly) or get_proxy_mode():
        return tensor  # a tracer's stand-in, which cannot change its class
    return Tensor._make_subclass(ReadOnly, tensor)  # which leaves no writable `_base`


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _name(func: Any) -> str:
    """Of the function, or of the attribute that it gets."""
    return str(func.__self__.__name__ if func.__name__ == "__get__" else func.__name__)


def _writes(name: str, others: list[Any]) -> bool:
    """Whether the function of this name changes its first argument, or lets that be trained."""
    if name in ("requires_grad_", "__set__") and others and others[0] is False:
        return False
    return name in _WRITES or (name.endswith("_") and not name.endswith("__"))


def _watched(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call the function. Not every write shows in a name, but torch counts them all."""
    guarded = [one for one in tree_leaves((args, kwargs)) if isinstance(one, ReadOnly)]
    versions = [one._version for one in guarded]
    result = func(*args, **kwargs)
    if versions != [one._version for one in guarded]:
        raise RuntimeError(REFUSAL)
    if isinstance(result, np.ndarray) and not result.flags.owndata:
        result.flags.writeable = False
    is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]
    return _protected(result, lambda made: any(is_alias(made, one) for one in guarded))


def _protected(result: Any, is_view: Callable[[Tensor], bool]) -> Any:
    if type(result) is tuple:
        return tuple(_protected(one, is_view) for one in result)
    if type(result) is Tensor and is_view(result):
        return read_only(result)
    return result
