"""Give an operator its backward pass, which saves only what it reads."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelsteps.ops.torch_ops.schema import Schema, Values
from kernelsteps.runtime import backends
from kernelsteps.runtime.autograd import refuse_tangents


class Unsaved(NamedTuple):
    """Stands for a tensor whose values the backward pass does not read."""

    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Derivative:
    """`backward(gradients, wanted, **arguments)` gives the wanted gradients, by name.

    `gradients` has one for each result, or None for a result that was not used. `wanted` has the
    shape and type of each argument that needs a gradient. Any others that it gives are dropped.
    """

    backward: Callable[..., dict[str, Tensor]]
    # From a call's arguments: those that have a gradient, each with the tensors that it needs.
    reads: Callable[[Values], Mapping[str, Sequence[str]]]
    results: Sequence[str | None] = ()  # the name of each result that `backward` reads

    def register(self, operator: Any, schema: Schema) -> None:

        def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            given = dict(zip(schema.names, inputs, strict=True))
            tensors = {name: one for name, one in given.items() if isinstance(one, Tensor)}
            reads = self.reads(given)
            tracked = [name for name in reads if name in tensors and given[name].requires_grad]
            read = {name for one in tracked for name in reads[one]}
            outputs = output if isinstance(output, tuple) else (output,)
            saved = {name: tensor for name, tensor in tensors.items() if name in read}
            saved |= {name: y for name, y in zip(self.results, outputs, strict=False) if name}
            ctx.save_for_backward(*saved.values())
            ctx.given = given | {name: Unsaved(x.shape, x.dtype) for name, x in tensors.items()}
            ctx.saved_names, ctx.wanted = list(saved), {name: ctx.given[name] for name in tracked}
            # A traced graph outlives the choice of backend, so only a real call records it.
            ctx.backend = backends.backend() if type(outputs[0]) is Tensor else None
            ctx.set_materialize_grads(False)

        def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
            found: dict[str, Tensor] = {}
            if any(gradient is not None for gradient in gradients):
                refuse_tangents("the backward pass", gradients)
                known = ctx.given | dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))
                values = schema.restore([known[name] for name in schema.names])
                values |= {name: known[name] for name in self.results if name}
                # Autograd calls from a thread of its own, which `use_backend` has not reached.
                with backends.use_backend(ctx.backend) if ctx.backend else contextlib.nullcontext():
                    found = self.backward(gradients, ctx.wanted, **values)
            return tuple(found.get(name) if name in ctx.wanted else None for name in schema.names)

        operator.register_autograd(backward, setup_context=setup_context)
