"""What autograd expects of a call whose kernels it cannot see. This does not import torch."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

from kernelsteps.runtime import tensors


def _any_tracked(values: Iterable[Any]) -> bool:
    """Whether one of these arguments, or of the lists among them, requires a gradient."""
    for value in values:
        if getattr(value, "requires_grad", False):
            return True
        if isinstance(value, (list, tuple)) and _any_tracked(value):
            return True
    return False


def is_recording(values: Iterable[Any]) -> bool:
    """Whether autograd would record a call on these arguments."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.is_grad_enabled() and _any_tracked(values)


def tensors_in(values: Iterable[Any]) -> Iterator[Any]:
    """The torch tensors among these values, in their lists, and in blocked or quantized ones."""
    tensor = sys.modules["torch"].Tensor
    for value in values:
        if isinstance(value, tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from tensors_in(value)
        elif hasattr(value, "layout") and isinstance(value.data, tensor):
            yield value.data
        elif getattr(value, "requires_grad", False):
            yield value._origin


def refuse_tangents(operator: str, values: Iterable[Any]) -> None:
    """No call has a forward-mode derivative, and a kernel would leave the tangent behind."""
    forward_ad = sys.modules["torch"].autograd.forward_ad
    if forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors_in(values)
    ):
        raise NotImplementedError(
            f"{operator}: an argument has a tangent, but there is no forward-mode derivative: use "
            "backward mode, or detach the argument"
        )


def note_written(values: Iterable[Any]) -> None:
    """A backward pass that needs the earlier values of these tensors will raise."""
    sys.modules["torch"].autograd.graph.increment_version(tensors_in(values))


def no_derivative(name: str, reason: str | None = None) -> str:
    """The error for the function of this name. `reason` is why this call lacks its derivative."""
    if name.endswith("_backward"):
        return f"{name} has no derivative, so there is no second derivative through it"
    if reason:
        return f"{name}: a backward pass has reached a call that has no derivative, since {reason}"
    return (
        f"{name} has no derivative, but a backward pass has reached its result. If no gradient is "
        "meant to pass, detach its arguments, or call it under torch.no_grad()"
    )


def refuse_backward(
    message: str, results: Iterable[Any], inputs: Iterable[Any], overwritten: bool = False
) -> None:
    """After a call without a derivative: a backward pass that reaches its results will raise.

    `overwritten` says that nothing is left of what they held before.
    """
    from kernelsteps.runtime.refusal import attach  # which imports torch

    written = [one for one in tensors_in(results) if one.is_floating_point()]
    read = [one for one in tensors_in(inputs) if not any(one is other for other in written)]
    for tensor in written:
        if not (tensors.is_parameter(tensor) or tensor.is_inference()):
            attach(tensor, message, read, overwritten)
