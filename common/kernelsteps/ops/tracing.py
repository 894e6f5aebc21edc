"""Hand a call to its registered torch operator when autograd or torch.compile must see it."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

import numpy as np

_P = ParamSpec("_P")
_R = TypeVar("_R")

# The others leave autograd out, so that they need not load the operators to learn that.
DIFFERENTIABLE = frozenset(
    {
        "flash_attention",
        "gemm",
        "gemm_with_activation",
        "gemm_with_bias",
        "gemv",
        "linear",
        "matmul",
        "optimized_gemm",
        "splitk_gemm",
    }
)


def traceable(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """`function`, or its namesake in `torch_ops` where torch has to see the call.

    That is while torch compiles or traces, and where a gradient is needed. The dispatcher takes
    longer than a launch, so all other calls go straight to the function.
    """
    name = function.__qualname__
    differentiable = name in DIFFERENTIABLE

    def either(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        _ = np  # or Dynamo passes over a call without tensors, and traces the function's insides
        torch = sys.modules.get("torch")
        if torch is None or not (
            torch.compiler.is_dynamo_compiling()
            or torch._C._len_torch_dispatch_stack()  # other tracers work through a dispatch mode
            or (
                differentiable
                and torch._C._any_requires_grad(*args, **kwargs)
                and torch.is_grad_enabled()
            )
        ):
            return function(*args, **kwargs)
        from kernelsteps.ops.torch_ops import run  # Dynamo carries out an import as it traces

        return cast(_R, run(either, name, args, kwargs))

    # Dynamo limits how often it compiles one code object, so each function gets its own.
    either.__code__ = either.__code__.replace(co_name=function.__name__)
    return functools.wraps(function)(either)
