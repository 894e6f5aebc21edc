"""Hand a call to its registered torch operator when autograd or a tracer must see it."""

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import numpy as np

from kernelsteps.runtime.autograd import is_recording, refuse_tangents

_P = ParamSpec("_P")
_R = TypeVar("_R")

# `kernelsteps.ops` sets this, since the torch operators are built from its functions.
through_torch: Any = None


def traceable(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """`function`, or its namesake in `torch_ops` where torch has to see the call.

    That is while torch compiles or traces, and where an argument requires a gradient. The
    dispatcher takes longer than a launch, so all other calls go straight to the function. Every
    public function that computes from arrays needs this, or autograd would be cut off in silence.
    """
    name = function.__qualname__

    def either(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        _ = np  # or Dynamo passes over a call without tensors, and traces the function's insides
        torch = sys.modules.get("torch")
        if torch is None:
            return function(*args, **kwargs)
        if not torch.compiler.is_dynamo_compiling():
            values = (*args, *kwargs.values())
            refuse_tangents(name, values)
            if not (
                torch._C._len_torch_dispatch_stack()  # most tracers work through a dispatch mode
                or torch._C._is_tracing()  # and torch.jit does not
                or is_recording(values)
            ):
                return function(*args, **kwargs)
        return cast(_R, through_torch(either, name, args, kwargs))

    # Dynamo limits how often it compiles one code object, so each function gets its own.
    either.__code__ = either.__code__.replace(co_name=function.__name__)
    return functools.wraps(function)(either)
