"""The public functions as torch operators, and the choice between the two for one call.

Importing this registers the operators. `public_operator` does so when torch first needs one.
"""

import importlib
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from kernelsteps.ops.torch_ops import attention, gradients, small_gradients
from kernelsteps.ops.torch_ops.operator import Operator
from kernelsteps.ops.torch_ops.schema import Values
from kernelsteps.primitives.public import DECLARED
from kernelsteps.runtime import autograd

for _module in pkgutil.walk_packages([str(Path(__file__).parents[1])], "kernelsteps.ops."):
    importlib.import_module(_module.name)  # which declares its operators
_DERIVATIVES = attention.DERIVATIVES | gradients.DERIVATIVES | small_gradients.DERIVATIVES
OPERATORS = {name: Operator(one, _DERIVATIVES.get(name)) for name, one in DECLARED.items()}
_NO_FLOATS_FROM_VALUES = ("arange", "quantize", "QuantizedTensor.prepare")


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
    """The operator's arguments, or why it is not the way for this call."""
    if values.get("stream") is not None:
        return (
            "torch follows only the current stream: in place of `stream`, use "
            "`with torch.cuda.stream(...)`"
        )
    if operator.writes(values) and not (torch.compiler.is_dynamo_compiling() or _is_traced(values)):
        return operator.unfollowed
    if not torch.compiler.is_dynamo_compiling() and torch._C._are_functorch_transforms_active():
        return "it is under torch.func"
    return operator.flatten(values)


def _is_traced(arguments: object) -> bool:
    return bool(get_proxy_mode() or detect_fake_mode(arguments) or torch._C._is_tracing())


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _eagerly(public: Any, name: str, obstacle: str, args: tuple[Any, ...], kwargs: Values) -> Any:
    """Run the function, unless a tracer would miss it. A backward pass through it will raise."""
    if _is_traced((args, kwargs)):
        raise TypeError(f"{name}: torch cannot trace this call, since {obstacle}")
    operator, reason = OPERATORS.get(name), None
    if operator is not None and (values := operator.bind(args, kwargs)) is not None:
        flat = _flattened(operator, values)
        if not isinstance(flat, str):  # Dynamo took a NumPy scalar for an array, but now it fits
            return operator.call(values, flat)
        reason = flat if operator.derivative else None

    result, inputs = public.__wrapped__(*args, **kwargs), (*args, *kwargs.values())
    if autograd.is_recording(inputs) and name not in _NO_FLOATS_FROM_VALUES:
        message = autograd.no_derivative(name, reason)
        autograd.refuse_backward(message, [result], inputs, overwritten=not kwargs.get("beta"))
    return result
