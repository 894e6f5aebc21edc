"""Give an operator its backward pass, which saves only what it reads."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelsteps.ops.torch_ops.schema import Schema, Values
from kernelsteps.runtime import backends


class Unsaved(NamedTuple):
    """Stands for a tensor whose values the backward pass does not read."""

    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Derivative:
    """`backward(gradients, wanted, **arguments)` gives the wanted gradients, by name.

    `gradients` has one for each result, or None for a result that was not used.
    """

    backward: Callable[..., dict[str, Tensor]]
    # From a call's arguments: those that have a gradient, each with the tensors that it needs.
    reads: Callable[[Values], Mapping[str, Sequence[str]]]
    results: Sequence[str] = ()  # names under which `backward` gets the results too

    def register(self, operator: Any, schema: Schema) -> None:
        """Make autograd use it."""

        def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            given = dict(zip(schema.names, inputs, strict=True))
            tensors = {name: one for name, one in given.items() if isinstance(one, Tensor)}
            reads = self.reads(given)
            tracked = [name for name in reads if name in tensors and given[name].requires_grad]
            read = {name for one in tracked for name in reads[one]}
            outputs = output if isinstance(output, tuple) else (output,)
            saved = {name: tensor for name, tensor in tensors.items() if name in read}
            saved.update(zip(self.results, outputs, strict=False))
            ctx.save_for_backward(*saved.values())
            ctx.saved_names, ctx.wanted = list(saved), tracked
            ctx.given = given | {name: Unsaved(x.shape, x.dtype) for name, x in tensors.items()}
            # A traced graph outlives the choice of backend, so only a real call records it.
            ctx.backend = backends.backend() if type(outputs[0]) is Tensor else None
            ctx.set_materialize_grads(False)

        def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
            found: dict[str, Tensor] = {}
            if any(gradient is not None for gradient in gradients):
                known = ctx.given | dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))
                values = schema.restore([known[name] for name in schema.names])
                values |= {name: known[name] for name in self.results}
                # Autograd calls from a thread of its own, which `use_backend` has not reached.
                with backends.use_backend(ctx.backend) if ctx.backend else contextlib.nullcontext():
                    found = self.backward(gradients, ctx.wanted, **values)
            return tuple(found.get(name) for name in schema.names)

        operator.register_autograd(backward, setup_context=setup_context)
