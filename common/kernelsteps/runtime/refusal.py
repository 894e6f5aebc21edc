"""A node for autograd's graph that raises, where a kernel has written without a derivative."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._autograd import CreationMeta, _set_creation_meta


class NoDerivative(torch.autograd.Function):
    """Counts as having changed a tensor in place, from the inputs."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, message: str, *inputs: Tensor) -> Tensor:
        """The kernel has run already."""
        ctx.message = message
        ctx.mark_dirty(tensor)
        ctx.set_materialize_grads(False)
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> None:
        """Always raises."""
        raise NotImplementedError(ctx.message)


def attach(result: Tensor, message: str, inputs: Sequence[Tensor], overwritten: bool) -> None:
    """Make the node the last step in the history of `result`, and of all that it is a view of."""
    whole = result if result._base is None else result._base
    for view in (result, *inputs):
        if view._base is whole:  # torch would forbid any more use of a part that `split` made
            _set_creation_meta(view, CreationMeta.DEFAULT)

    # A loop that fills one buffer again and again must not keep the history of every round.
    if overwritten and result.numel() == whole.numel() and whole.grad_fn is not None:
        whole.detach_()
    anchor = torch.empty(0, requires_grad=True)  # the node is made only if an input is tracked
    NoDerivative.apply(whole, message, anchor, *inputs)  # type: ignore[no-untyped-call]
