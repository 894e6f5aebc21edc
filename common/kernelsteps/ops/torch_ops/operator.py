"""Register a public function with torch.library, from its own signature."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernelsteps.ops.torch_ops import no_derivative
from kernelsteps.ops.torch_ops.arguments import (
    OPTIONAL_TENSOR,
    OPTIONS,
    OUTPUT,
    QUANTIZED,
    TENSOR,
)
from kernelsteps.ops.torch_ops.derivative import Derivative
from kernelsteps.ops.torch_ops.schema import NAMESPACE, Schema, Values, detached
from kernelsteps.primitives.fakes import Misfit
from kernelsteps.primitives.public import Declaration
from kernelsteps.runtime import autograd, dtypes


class Operator:
    """`kernelsteps::name`, and `kernelsteps::name_out` if the function can write into an `output`.

    Both run the function itself, so they check what it checks. Without a `derivative`, a backward
    pass raises.
    """

    def __init__(self, declared: Declaration, derivative: Derivative | None) -> None:
        self.function, self.fake, output, quantized, second, self.results = declared
        self.name, self.derivative = self.function.__name__, derivative
        self.output, self.second = output, second
        given = inspect.signature(self.function).parameters
        self.parameters = tuple(given)
        self.positional = tuple(name for name, p in given.items() if p.kind != p.KEYWORD_ONLY)
        self.defaults = {name: p.default for name, p in given.items() if p.default is not p.empty}

        kinds = {}
        special = OPTIONS | dict.fromkeys(quantized, QUANTIZED)
        for name in given:
            array = OPTIONAL_TENSOR if name in self.defaults else TENSOR
            if name not in ("stream", second):
                kinds[name] = special.get(name, array)
        self.schema = Schema({name: kind for name, kind in kinds.items() if name != output})
        self.new = self._define(self.name, self.schema)
        (derivative or no_derivative.refusal(self.name)).register(self.new, self.schema)
        if output:
            self.out_schema = Schema(kinds | {output: OUTPUT})
            self.out = self._define(f"{self.name}_out", self.out_schema)

    def bind(self, args: tuple[Any, ...], kwargs: Values) -> Values | None:
        """Every argument by name, or None if Python would refuse the call."""
        values = {self.positional[i]: args[i] for i in range(min(len(args), len(self.positional)))}
        if len(values) < len(args) or any(k in values or k not in self.parameters for k in kwargs):
            return None
        values = {**self.defaults, **values, **kwargs}
        return values if len(values) == len(self.parameters) else None

    def writes(self, values: Values) -> bool:
        """Whether the call brings its own output."""
        return self.output is not None and values[self.output] is not None

    @property
    def unfollowed(self) -> str:
        """Why a call that `writes` has no derivative."""
        return f"autograd cannot follow a result into {self.output}: leave {self.output} out"

    def flatten(self, values: Values) -> list[Any] | str:
        """The arguments for `call`, or why no operator can take these."""
        return (self.out_schema if self.writes(values) else self.schema).flatten(values)

    def call(self, values: Values, flat: list[Any]) -> Any:
        """What the function would give."""
        if self.output is not None and self.writes(values):
            result = values[self.output], self.out(*detached(flat))
            self._refuse_backward(result, flat)
        else:
            result = self.new(*flat)
            if self.second is None:
                return result
        return result if self.second is not None and values[self.second] else result[0]

    def _refuse_backward(self, results: Sequence[Tensor | None], flat: list[Any]) -> None:
        """torch gives no derivative to an operator that writes, so this adds one that raises."""
        tracked = [one for one in flat if isinstance(one, Tensor) and one.requires_grad]
        if tracked and torch.is_grad_enabled():
            text = autograd.no_derivative(self.name, self.unfollowed if self.derivative else None)
            zero = no_derivative.refusing_zero(tracked, text)
            for result in results:
                if result is not None:
                    result.add_(zero)

    def _define(self, name: str, schema: Schema) -> Any:
        written = [self.output] if self.output in schema.kinds else []
        asked = {self.second: True} if self.second else {}

        def returned(result: Any) -> Any:
            """An operator may not return its own argument."""
            return result if not written else result[1] if asked else None

        def real(*flat: Any) -> Any:
            autograd.refuse_tangents(self.name, flat)
            result = returned(self.function(**schema.restore(flat), **asked))
            # A transposed result is a view, and autograd would forbid changing that in place.
            return result.detach() if isinstance(result, Tensor) and result._is_view() else result

        def fake(*flat: Any) -> Any:
            try:
                return returned(self.fake(**schema.restore(flat)))
            except Misfit:
                pass
            self.function(**schema.restore([_stand_in(one) for one in flat]))
            raise ValueError(f"{self.name}: the arguments' shapes do not fit together")

        text = schema.text(self.results + len(asked) - len(written))
        operator = torch.library.custom_op(
            f"{NAMESPACE}::{name}", real, mutates_args=written, schema=text
        )
        operator.register_fake(fake)
        return operator


def _stand_in(value: Any) -> Any:
    """For a fake tensor, an array that takes no memory, about which the function can complain."""
    if isinstance(value, list):
        return [int(size) for size in value]
    if not isinstance(value, Tensor):
        return value
    element = np.zeros((), dtypes.of(value.dtype).numpy)
    return np.broadcast_to(element, [int(size) for size in value.shape])
