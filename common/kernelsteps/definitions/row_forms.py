"""The forms of the operators that work on elements, or on rows."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelsteps.definitions.expressions import Sizes
from kernelsteps.definitions.forms import ONLY_RULE, Form, Given, Rule
from kernelsteps.definitions.slots import Slot
from kernelsteps.measure import hard_cases
from kernelsteps.measure.checker import Expectation
from kernelsteps.measure.hard_cases import Values
from kernelsteps.measure.small_reference import (
    exact_rope_table,
    expect_gelu,
    expect_rmsnorm,
    expect_rope,
    expect_silu,
    expect_softmax,
)
from kernelsteps.ops.small.activations import gelu, silu
from kernelsteps.ops.small.rope import STYLES, rope
from kernelsteps.ops.small.rope_table import rope_table
from kernelsteps.ops.small.rows import add_rmsnorm, rmsnorm, softmax

_GELUS = Rule("erf", {"approximate": "none"}), Rule("tanh", {"approximate": "tanh"})
_STYLES = [Rule(style, {"style": style}) for style in STYLES]
_ROWS = [{"...0": rows, "K": length} for rows, length in hard_cases.ROWS]
# No more positions than a reference's float32 angles are good for.
_TURNS = [{"...0": 1, "...1": 1, "B": 1, "H": 1, "G": 1, "L": length} for length in (1, 128, 131)]
_FP32_ROUNDING = 2.0**-24


def _as_stored(given: Given, found: Expectation, slack: Tensor | float = 0.0) -> Expectation:
    """With room for the output's own type, and for `slack` roundings to float32."""
    limits = torch.finfo(getattr(torch, given.outputs[0].element.name))
    rounded = limits.eps * (found.exact.abs() / 2 + 2 * limits.smallest_normal)
    return Expectation(found.exact, found.bound + rounded + slack * _FP32_ROUNDING)


def _expect_activation(expect: Callable[..., Expectation], given: Given) -> Expectation:
    """A gate that is worked out as 1 + tanh, or as 1 + erf, cancels on the left."""
    (x,) = given.values
    return _as_stored(given, expect(x.float(), **given.options), 4 * x.double().abs())


def _expect_softmax(given: Given) -> Expectation:
    """A score may be scaled for exp2, and so rounded, before the maximum is taken off."""
    (x,) = given.values
    found = expect_softmax(x.float())
    return _as_stored(given, found, 2 * found.exact * x.double().abs().amax(-1, keepdim=True))


def _expect_rmsnorm(given: Given) -> Expectation:
    x, *rest = given.values
    return _as_stored(given, expect_rmsnorm(x.float(), *rest, **given.options))


def _expect_add_rmsnorm(given: Given) -> Expectation:
    """The sum may be rounded to the type of x before it is normalized."""
    x, residual, *rest = given.values
    found = expect_rmsnorm(x.float() + residual.float(), *rest, **given.options)
    rounding = torch.finfo(x.dtype).eps / 2 * found.exact.abs()
    return _as_stored(given, found, rounding / _FP32_ROUNDING)


def _spread(values: list[Any], _: Sizes) -> None:
    """Out to where the activations are flat, and far enough for a softmax to have a winner."""
    values[0] *= 3


def _epsilons(slots: Sequence[Slot], numbers: Sequence[float]) -> Sequence[Rule]:
    if any(slot.entries is None for slot in slots):
        return [ONLY_RULE]
    tried = dict.fromkeys([*(number for number in numbers if 0 < number < 0.1), 1e-6, 1e-5])
    return [Rule(f"eps = {eps:g}", {"eps": eps}) for eps in tried]


def _with_a_faint_row(values: list[Any], _: Sizes) -> None:
    """Only in such a row does eps matter."""
    for index, value in enumerate(values):
        if not isinstance(value, Tensor):
            values[index] = 1e-5
        elif value.ndim > 1:
            value[(slice(1),) * (value.ndim - 1)] *= 2e-3


def _exact_add_rmsnorm(given: Given) -> Any:
    x, residual, *rest = given.values
    total = x.double() + residual.double()
    return (expect_rmsnorm(total, *rest, **given.options).exact, total)[: len(given.outputs)]


def _add_rmsnorm(given: Given) -> Callable[[], Any]:
    return lambda: add_rmsnorm(*given.values, **given.options)[: len(given.outputs)]


def _angles(slots: Sequence[Slot], numbers: Sequence[float]) -> Sequence[Rule]:
    if any(slot.entries is None for slot in slots):
        return _STYLES
    thetas = dict.fromkeys([*(number for number in numbers if number >= 1000), 10000.0])
    pairs = itertools.product(thetas, STYLES)
    return [Rule(f"{style}, theta = {t:g}", {"style": style, "theta": t}) for t, style in pairs]


def _with_positions(values: list[Any], _: Sizes) -> None:
    """Low ones, since a reference's float32 angle grows less exact with them."""
    if values[1:]:
        places = torch.arange(values[1].numel(), device=values[1].device) * 37 % 101
        values[1] = places.view_as(values[1]).to(values[1].dtype)
    values[2:] = [500000.0] * len(values[2:])


def _turning(function: Callable[..., Any], tokens_first: bool, given: Given) -> Any:
    x, options = given.values[0], dict(given.options)
    options |= zip(("positions", "theta"), given.values[1:], strict=False)
    if tokens_first:
        return function(x.transpose(0, 1), **options).transpose(0, 1)
    return function(x, **options)


def _exact_rope(x: Tensor, **options: Any) -> Tensor:
    return expect_rope(x, **options).exact


def _by_tables(function: Callable[..., Any], given: Given) -> Any:
    q, k, cos, sin = given.values
    return tuple(function(x, cos, sin, **given.options) for x in (q, k))


def _by_cache(function: Callable[..., Any], given: Given) -> Any:
    """A row of the cache holds the cosines, and then the sines."""
    q, k, cache, positions, *is_neox = given.values
    style = STYLES[not is_neox[0]] if is_neox else given.options["style"]
    tables = *cache.chunk(2, -1), positions
    return tuple(function(x.transpose(0, 1), *tables, style=style).transpose(0, 1) for x in (q, k))


def _rope_form(
    text: str, ladder: str, call: Callable[..., Any], ours: Any, exact: Any, **more: Any
) -> Form:
    return Form(
        op_types=("rope",),
        text=text,
        ladder=ladder,
        prepare=lambda given: functools.partial(call, ours, given=given),
        exact=lambda given: call(exact, given=given),
        wanted={"...0": 2, "...1": 6, "B": 2, "H": 6, "G": 3, "L": 19, "D": 64, "R": 32, "P": 67},
        shapes=_TURNS,
        **{"needs": ["D % 2 == 0"], **more},
    )


FORMS = (
    Form(
        op_types=("silu",),
        text="float[...] -> float[...]",
        ladder="silu",
        prepare=lambda given: functools.partial(silu, *given.values),
        exact=lambda given: expect_silu(*given.values).exact,
        expect=functools.partial(_expect_activation, expect_silu),
        hard_values=(Values.LARGE,),
        shape_inputs=_spread,
    ),
    Form(
        op_types=("gelu",),
        text="float[...] -> float[...]",
        ladder="gelu",
        prepare=lambda given: functools.partial(gelu, *given.values, **given.options),
        exact=lambda given: expect_gelu(*given.values, **given.options).exact,
        expect=functools.partial(_expect_activation, expect_gelu),
        hard_values=(Values.LARGE,),
        rules=lambda *_: _GELUS,
        shape_inputs=_spread,
    ),
    Form(
        op_types=("softmax",),
        text="float[... K] -> float[... K]",
        ladder="softmax",
        prepare=lambda given: functools.partial(softmax, *given.values, kernel=given.kernel),
        exact=lambda given: expect_softmax(*given.values).exact,
        expect=_expect_softmax,
        shapes=_ROWS,
        loop="K",
        hard_values=hard_cases.FOR_SCORES,
        wanted={"K": 301},
        shape_inputs=_spread,
    ),
    Form(
        op_types=("rmsnorm",),
        text="float[... K] float[K] float? -> float[... K]",
        ladder="rmsnorm",
        prepare=lambda given: functools.partial(rmsnorm, *given.values, **given.options),
        exact=lambda given: expect_rmsnorm(*given.values, **given.options).exact,
        expect=_expect_rmsnorm,
        shapes=_ROWS,
        hard_values=hard_cases.FOR_SUMS,
        rules=_epsilons,
        wanted={"K": 301},
        shape_inputs=_with_a_faint_row,
    ),
    Form(
        op_types=("rmsnorm",),
        text="float[... K] float[... K] float[K] float? -> float[... K] float[... K]?",
        ladder="add_rmsnorm",
        prepare=_add_rmsnorm,
        exact=_exact_add_rmsnorm,
        expect=_expect_add_rmsnorm,
        shapes=_ROWS,
        hard_values=hard_cases.FOR_SUMS,
        rules=_epsilons,
        wanted={"K": 301},
        shape_inputs=_with_a_faint_row,
    ),
    *(
        _rope_form(
            f"float[{x}] {rest} -> float[{x}]",
            "rope",
            functools.partial(_turning, tokens_first=x == "L H D"),
            rope,
            _exact_rope,
            rules=_angles,
            shape_inputs=_with_positions,
        )
        for x, rest in (
            ("... L D", "int[L]? real?"),
            ("B H L D", "int[B L] real?"),
            ("L H D", "int[L] real?"),
        )
    ),
    _rope_form(
        "float[B H L D] float[B G L D] float[B L D] float[B L D] -> float[B H L D] float[B G L D]",
        "rope_table",
        _by_tables,
        rope_table,
        exact_rope_table,
        rules=lambda *_: _STYLES,
    ),
    _rope_form(
        "float[L H D] float[L G D] float[P R] int[L] bool? -> float[L H D] float[L G D]",
        "rope_table",
        _by_cache,
        rope_table,
        exact_rope_table,
        rules=lambda slots, _: [ONLY_RULE] if slots[4].entries is None else _STYLES,
        needs=["D % 2 == 0", "R % 2 == 0", "R <= D"],
    ),
)
