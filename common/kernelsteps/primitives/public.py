"""`@public_operator`: what makes a function on arrays an operator, warm and known to torch."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast

import numpy as np

from kernelsteps.runtime.autograd import is_recording, refuse_tangents
from kernelsteps.runtime.warm import replaying

_P = ParamSpec("_P")
_R = TypeVar("_R")


class Declaration(NamedTuple):
    """What `torch_ops` registers a function from. The fields are `public_operator`'s arguments."""

    function: Callable[..., Any]
    fake: Callable[..., Any]
    output: str | None
    quantized: tuple[str, ...]
    second: str | None
    results: int


DECLARED: dict[str, Declaration] = {}
# `kernelsteps.ops` sets this, since the torch operators are built from its functions.
through_torch: Any = None


def public_operator(
    fake: Callable[..., Any] | None = None,
    *,
    output: str | None = None,
    quantized: tuple[str, ...] = (),
    second: str | None = None,
    results: int = 1,
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Replay the function's warm calls, and hand it to torch where torch has to see a call.

    Every public function that computes from arrays needs this, or autograd would be cut off in
    silence. With a `fake` it is registered as a torch operator: that takes its arguments by name,
    and gives an empty result. `output` names the argument that it can write into, and `quantized`
    those that may be quantized. If `second` names a flag that asks for a second result, the torch
    operator always gives that result. `results` counts those that the function gives unasked.
    """

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        warm = replaying(function)
        if fake:
            DECLARED[warm.__name__] = Declaration(warm, fake, output, quantized, second, results)
        return _traceable(warm)

    return decorate


def _traceable(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """torch has to see a call while it compiles or traces, or if an argument requires a gradient.

    Its dispatcher takes longer than a launch, so all other calls go straight to the function.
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
