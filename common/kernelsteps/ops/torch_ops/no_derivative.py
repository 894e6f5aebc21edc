"""Raise when a backward pass reaches an operator that has no derivative.

torch.compile traces the backward pass even for inference. So the error comes from an operator of
its own, which raises when it is run and not when it is traced.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelsteps.ops.torch_ops.derivative import Derivative, Unsaved
from kernelsteps.ops.torch_ops.schema import NAMESPACE
from kernelsteps.runtime.autograd import no_derivative


@torch.library.custom_op(f"{NAMESPACE}::no_derivative", mutates_args=())
def _no_derivative(gradient: Tensor, shape: Sequence[int], dtype: torch.dtype, text: str) -> Tensor:
    if gradient.any():  # a compiled backward pass also visits unused results, with zeros
        raise NotImplementedError(text)
    return gradient.new_zeros(shape, dtype=dtype)


@_no_derivative.register_fake
def _fake_gradient(gradient: Tensor, shape: Sequence[int], dtype: torch.dtype, text: str) -> Tensor:
    return gradient.new_empty(shape, dtype=dtype)


def refusal(name: str) -> Derivative:
    """Stands in for the derivative of the operator of this name."""

    def backward(
        gradients: Sequence[Tensor | None], wanted: Mapping[str, Unsaved], **_: Any
    ) -> dict[str, Tensor]:
        gradient = torch.stack([one.any() for one in gradients if one is not None])
        return {
            key: _no_derivative(gradient, *like, no_derivative(name))
            for key, like in wanted.items()
        }

    return Derivative(backward, lambda given: dict.fromkeys(given, ()))


@torch.library.custom_op(f"{NAMESPACE}::refusing_zero", mutates_args=())
def refusing_zero(inputs: Sequence[Tensor], text: str) -> Tensor:
    """A zero that depends on the inputs, to add to an output that a traced operator has written."""
    return inputs[0].new_full((), -0.0, dtype=torch.float32)  # adding it keeps a zero's sign too


@refusing_zero.register_fake
def _fake_zero(inputs: Sequence[Tensor], text: str) -> Tensor:
    return inputs[0].new_empty((), dtype=torch.float32)


def _remember(ctx: Any, inputs: tuple[Sequence[Tensor], str], output: Tensor) -> None:
    ctx.inputs, ctx.text = [Unsaved(x.shape, x.dtype) for x in inputs[0]], inputs[1]


def _refuse(ctx: Any, gradient: Tensor) -> tuple[list[Tensor], None]:
    return [_no_derivative(gradient, *like, ctx.text) for like in ctx.inputs], None


refusing_zero.register_autograd(_refuse, setup_context=_remember)
