"""Replace a model's linear layers by quantized ones."""

import warnings
from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch import nn

from kernelsteps.nn import stored
from kernelsteps.nn.linear import QuantizedLinear
from kernelsteps.ops.encoding import Encoding
from kernelsteps.ops.formats import BLOCK_SIZE, Format
from kernelsteps.ops.linear import checked_threshold

_NAME = "quantize_model"
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def quantize_model(
    model: nn.Module,
    format: str = "q4_0",
    *,
    skip: Iterable[str] = (),
    block_size: int | None = None,
    nested: bool = False,
    outlier_threshold: float | None = None,
) -> nn.Module:
    """Replace each `torch.nn.Linear` in `model` by a `QuantizedLinear`, and return `model`.

    `skip` names modules that stay dense, with all that they contain. So does, with a warning, a
    layer whose weights are tied to another module's, that has hooks, that is of a subclass, or, for
    ggml's formats, whose in_features is no multiple of 32. If anything raises, the model is as it
    was. The other options are those of `QuantizedLinear`.

    >>> import torch, kernelsteps as ks
    >>> ks.nn.quantize_model(torch.nn.Sequential(torch.nn.Linear(64, 3)), "q4_0")[0]
    QuantizedLinear(in_features=64, out_features=3, bias=True, format=q4_0)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"{_NAME}: model is of type {type(model).__name__}, but must be a Module")
    if isinstance(model, nn.Linear):
        raise TypeError(
            f"{_NAME}: model is itself a Linear, which cannot be replaced in place: use "
            "QuantizedLinear.from_linear"
        )
    form = stored.weight_format(_NAME, format, block_size, nested)
    threshold = checked_threshold(_NAME, outlier_threshold, form.name)
    options = {"block_size": block_size, "nested": nested, "outlier_threshold": threshold}
    places = dict(model.named_modules(remove_duplicate=False))
    skipped = _skipped(places, skip)
    owners = Counter(id(one) for module in model.modules() for one in module.parameters(False))

    made: dict[int, QuantizedLinear] = {}
    left: dict[str, list[str]] = {}
    for name, layer in model.named_modules():
        if not isinstance(layer, nn.Linear) or id(layer) in skipped:
            continue
        if reason := _obstacle(layer, owners, form):
            left.setdefault(reason, []).append(name)
        else:
            made[id(layer)] = _quantized(name, layer, format, options)
    if left:
        groups = "; ".join(f"{_listed(names)} ({reason})" for reason, names in left.items())
        warnings.warn(f"{_NAME}: these layers stay dense: {groups}", stacklevel=2)

    for name, module in places.items():
        if id(module) in made:
            parent, _, child = name.rpartition(".")
            places[parent].register_module(child, made[id(module)])
    return model


def _skipped(places: dict[str, nn.Module], skip: Iterable[str]) -> set[int]:
    names = [skip] if isinstance(skip, str) else list(skip)
    for name in names:
        if name not in places:
            raise ValueError(f"{_NAME}: skip has {name!r}, but the model has no such module")
    return {id(module) for name in names for module in places[name].modules()}


def _obstacle(layer: nn.Linear, owners: Counter[int], form: Encoding) -> str | None:
    if type(layer) is not nn.Linear:  # such as the one whose weights MultiheadAttention reads
        return "a subclass of Linear"
    if any(getattr(layer, hooks) for hooks in _HOOKS) or "forward" in vars(layer):
        return "has hooks"
    if owners[id(layer.weight)] > 1:
        return "tied weights"
    if isinstance(form, Format) and layer.in_features % BLOCK_SIZE:
        return f"in_features is no multiple of {BLOCK_SIZE}"
    return None


def _quantized(
    name: str, layer: nn.Linear, format: str, options: dict[str, Any]
) -> QuantizedLinear:
    try:
        made = QuantizedLinear.from_linear(layer, format, **options)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{_NAME}: the weights of {name} cannot be quantized. {error}") from None
    made.bias = layer.bias  # the very parameter, which an optimizer or another module may hold
    return made


def _listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
