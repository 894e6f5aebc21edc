"""Which of a model's weights are quantized, and why the others stay dense."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from torch import nn

from kernelsteps.nn import adapters
from kernelsteps.nn.linear import QuantizedLinear
from kernelsteps.quant.encoding import Encoding

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


class Selection(NamedTuple):
    """The layers to quantize by name, and for each reason the names of what stays dense."""

    layers: dict[str, nn.Linear]
    dense: dict[str, list[str]]
    in_other_formats: list[str]  # layers that are quantized already, but not as was asked


def select(model: nn.Module, skip: Iterable[nn.Module], form: Encoding) -> Selection:
    """What is skipped, or is one of peft's adapters, is in no part of the result."""
    kept = {module for root in (*skip, *adapters.within(model)) for module in root.modules()}
    modules = {name: one for name, one in model.named_modules() if one not in kept}
    linears = {name: one for name, one in modules.items() if _is_dense_linear(one)}
    owners = Counter(id(one) for module in model.modules() for one in module.parameters(False))
    partly_frozen = any(
        not one.weight.requires_grad for one in linears.values() if type(one) is nn.Linear
    )

    in_other_formats = [
        f"{name} ({one.format})"
        for name, one in modules.items()
        if isinstance(one, QuantizedLinear) and one.format != form.name
    ]
    found = Selection({}, {}, in_other_formats)
    for name, layer in linears.items():
        if reason := _obstacle(layer, owners, form, partly_frozen):
            found.dense.setdefault(reason, []).append(name)
        else:
            found.layers[name] = layer
    if matrices := _other_matrices(modules):
        found.dense["not in a Linear"] = matrices
    return found


def has_hooks(layer: nn.Module) -> bool:
    """Whether something is attached to the layer that its replacement would lack."""
    return any(getattr(layer, hooks) for hooks in _HOOKS) or "forward" in vars(layer)


def _is_dense_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and not isinstance(module, QuantizedLinear)


def _obstacle(
    layer: nn.Linear, owners: Counter[int], form: Encoding, partly_frozen: bool
) -> str | None:
    if type(layer) is not nn.Linear:  # such as the one whose weights MultiheadAttention reads
        return "a subclass of Linear"
    if has_hooks(layer):
        return "has hooks"
    if owners[id(layer.weight)] > 1:
        return "tied weights"
    if partly_frozen and layer.weight.requires_grad:
        return "being trained, while other layers are frozen"
    if layer.in_features % form.row_multiple:
        return f"in_features is no multiple of {form.row_multiple}"
    return None


def _other_matrices(modules: dict[str, nn.Module]) -> list[str]:
    """Such as stacked experts, the largest first. An embedding is only looked up, so it is none."""
    inside = {
        part
        for one in modules.values()
        if isinstance(one, nn.Linear | nn.Embedding | nn.EmbeddingBag)
        for part in one.modules()
    }
    sizes = {
        name: parameter.numel()
        for prefix, module in modules.items()
        if module not in inside
        for name, parameter in module.named_parameters(prefix, recurse=False)
        if not nn.parameter.is_lazy(parameter) and sum(n > 1 for n in parameter.shape) > 1
    }
    return sorted(sizes, key=lambda name: -sizes[name])
