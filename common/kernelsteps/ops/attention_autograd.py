"""Attention as a function that torch's autograd can differentiate."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kernelsteps.ops import attention, attention_backward
from kernelsteps.ops.attention_arguments import NAME, Arguments
from kernelsteps.ops.attention_backward import Gradients
from kernelsteps.ops.attention_ladder import AttentionRung
from kernelsteps.ops.copy import contiguous
from kernelsteps.runtime import backends
from kernelsteps.runtime.arrays import describe
from kernelsteps.runtime.call import calling


class Differentiable(torch.autograd.Function):
    """Gives O and the log-sum-exp, and keeps only those and its inputs."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        arguments: Arguments,
        forced: AttentionRung | None,
        stages: int | None,
    ) -> tuple[Tensor, Tensor]:
        """q, k and v are those of `arguments`, named again so that autograd sees them."""
        o, lse = attention.forward(arguments, None, True, forced, stages, None)
        ctx.save_for_backward(o, lse, *(array.owner for array in arguments.arrays))
        # The arrays come back from autograd, which may free or move them meanwhile.
        ctx.names, ctx.backend = [array.name for array in arguments.arrays], backends.backend()
        ctx.mask, ctx.scale = arguments.mask, arguments.scale
        ctx.set_materialize_grads(False)
        return o, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_o: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        """On the backend of the forward pass, although autograd may call from another thread."""
        names = "O", "the log-sum-exp", *ctx.names
        saved = {n: describe(NAME, n, x) for n, x in zip(names, ctx.saved_tensors, strict=True)}
        o, lse, q, k, v = (saved[name] for name in names[:5])
        starts = (saved["cu_seqlens_q"], saved["cu_seqlens_k"]) if "cu_seqlens_q" in saved else None
        arguments = Arguments(q, k, v, saved.get("kv_lengths"), starts, ctx.mask, ctx.scale)
        of_o = describe(NAME, "O's gradient", torch.zeros_like(o.owner) if d_o is None else d_o)
        of_lse = [] if d_lse is None else [describe(NAME, "the log-sum-exp's gradient", d_lse)]

        with (
            backends.use_backend(ctx.backend),
            calling(NAME, [*saved.values(), of_o, *of_lse]) as call,
        ):
            results = [call.new(array.view.shape, array.view.dtype) for array in (q, k, v)]
            problem = arguments.problem(call, o, None)
            problem = replace(problem, lse=contiguous(call, call.view(lse)))
            given, d_q, d_k, d_v = (arguments.as_heads(call.view(x)) for x in (of_o, *results))
            logs = contiguous(call, call.view(of_lse[0])) if of_lse else None
            needed = ctx.needs_input_grad[:3]
            gradients = Gradients(given, logs, d_q, d_k, d_v, (needed[0], any(needed[1:])))
            attention_backward.run(
                call, attention_backward.choose(problem, call.card), problem, gradients
            )
        found = (
            result.owner if need else None for result, need in zip(results, needed, strict=True)
        )
        return *found, None, None, None
