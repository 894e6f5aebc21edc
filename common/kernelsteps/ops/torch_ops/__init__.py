"""The public functions as torch operators, and the choice between the two for one call.

Importing this registers the operators. `traceable` does so when torch first has to see a call.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._guards import detect_fake_mode
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from kernelsteps.ops.formats import Q8_1
from kernelsteps.ops.quantized import QuantizedTensor
from kernelsteps.ops.torch_ops import attention, no_derivative, products, small
from kernelsteps.ops.torch_ops.operator import Operator
from kernelsteps.ops.torch_ops.schema import Values
from kernelsteps.runtime.autograd import any_tracked, refuse_backward, tensors_in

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
    """The operator's arguments, or why it is not the way for this call."""
    if values.get("stream") is not None:
        return (
            "torch follows only the current stream: in place of `stream`, use "
            "`with torch.cuda.stream(...)`"
        )
    if operator.writes(values) and not (torch.compiler.is_dynamo_compiling() or _is_traced(values)):
        return operator.unfollowed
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
        if not isinstance(flat := _flattened(operator, values), str):
            return operator.call(
                values, flat
            )  # such as a NumPy scalar, which is now a plain number
        reason = flat if operator.derivative else None

    result = public.__wrapped__(*args, **kwargs)
    # Quantized weights are constants, so only the origin of an x or a q counts.
    first = args[0] if args else kwargs.get("x", kwargs.get("q"))
    origin = first._origin if isinstance(first, QuantizedTensor) else None
    inputs = list(tensors_in((*args, *kwargs.values(), origin)))
    if not (torch.is_grad_enabled() and any_tracked(inputs)) or name == "arange":
        return result  # arange reads none of the values of `like`
    if name == "quantize":
        _remember_origin(result, args[0] if args else kwargs["x"])
    else:
        refuse_backward(no_derivative.message(name, reason), [result], inputs)
    return result


def _remember_origin(quantized: QuantizedTensor, x: Tensor) -> None:
    """Bytes carry no gradient, so a tensor goes with them through which autograd finds x.

    For activations that is a copy of x. Weights are quantized to be rid of the dense ones, which
    must not stay alive in a graph, so they get a placeholder. It is enough to raise an error.
    """
    is_activation = quantized._form == Q8_1
    quantized._origin = x.clone() if is_activation else x.new_zeros((), requires_grad=True)
