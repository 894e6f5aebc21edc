"""The public functions as torch operators, and the choice between the two for one call.

Importing this registers the operators. `traceable` does so when torch first has to see a call.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._guards import detect_fake_mode
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from kernelsteps.ops.torch_ops import attention, products, small
from kernelsteps.ops.torch_ops.operator import Operator
from kernelsteps.ops.torch_ops.schema import Values

OPERATORS = {one.name: one for module in (products, attention, small) for one in module.OPERATORS}


def run(public: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: Values) -> Any:
    """Call the operator if there is one that can take these arguments, and else the function."""
    operator = OPERATORS.get(name)
    values = None if operator is None else operator.bind(args, kwargs)
    if operator is None:
        obstacle = "it has no torch operator"
    elif values is None:
        obstacle = f"it takes {', '.join(operator.parameters)}"
    elif isinstance(flat := _flattened(operator, values), str):
        obstacle = flat
    else:
        return operator.call(values, flat)
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.graph_break(msg=f"{name}: {obstacle}")
    return _eagerly(public, name, obstacle, args, kwargs)


def _flattened(operator: Operator, values: Values) -> list[Any] | str:
    if values["stream"] is not None:
        return (
            "torch follows only the current stream: in place of `stream`, use "
            "`with torch.cuda.stream(...)`"
        )
    if operator.output is not None and operator.writes(values):
        if _is_tracked(values[operator.output]):
            return f"{operator.output} is tracked by autograd: pass a plain, writable array"
        if operator.name == "flash_attention" and _needs_gradient(values):
            return "autograd cannot follow a result into O: leave O out"
    return operator.flatten(values)


def _is_tracked(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled()


def _needs_gradient(values: Values) -> bool:
    return any(_is_tracked(value) for value in values.values())


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _eagerly(public: Any, name: str, obstacle: str, args: tuple[Any, ...], kwargs: Values) -> Any:
    """Run the function, unless a tracer would miss it, or a gradient would be lost unnoticed."""
    function, operator = public.__wrapped__, OPERATORS.get(name)
    if get_proxy_mode() or detect_fake_mode((args, kwargs)):
        raise TypeError(f"{name}: torch cannot trace this call, since {obstacle}")
    if operator is None or (values := operator.bind(args, kwargs)) is None:
        return function(*args, **kwargs)
    if not isinstance(flat := _flattened(operator, values), str):
        return operator.call(values, flat)  # such as a NumPy scalar, which is now a plain number
    promised = operator.derivative and (name == "flash_attention" or not operator.writes(values))
    if not (promised and _needs_gradient(values)):
        return function(*args, **kwargs)
    if values["stream"] is None and not operator.writes(values):
        function(*args, **kwargs)  # which has the better words for a bad argument
        flat = f"for autograd to follow the call, {flat}"
    raise ValueError(f"{name}: {flat}")
