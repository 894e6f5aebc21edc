"""The operators: argument checks, ladders, references and the choice of rung."""

from typing import Any

from kernelsteps.primitives import public


def _through_torch(*call: Any) -> Any:
    """The operators are registered at the first call that needs one, even while Dynamo traces."""
    from kernelsteps.ops.torch_ops import run

    return run(*call)


public.through_torch = _through_torch
