"""The tensors that an optimizer keeps for one parameter: their names, shapes, types and start."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelsteps.ops.optimizer_launch import BLOCK_SIZE, HISTORY, StateFormat
from kernelsteps.optim import paging
from kernelsteps.optim.options import Options
from kernelsteps.primitives.scalars import is_whole
from kernelsteps.quant.code_books import DYNAMIC8, UNSIGNED_DYNAMIC8
from kernelsteps.runtime.tensors import with_storage

SMALLEST_8_BIT = 4096  # elements. Biases and norms have fewer, and there is little to save on them
NORMS = "gradient_norms"

State = dict[str, Any]  # the tensors, and the "step" that was last taken


class Moment(NamedTuple):
    """One of a rule's states: a number for each element of the parameter."""

    name: str
    squares: bool = False
    start: float = 0


class TensorForm(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    start: float


class StateLayout(NamedTuple):
    format: StateFormat
    forms: Mapping[str, TensorForm]
    moments: tuple[str, ...]  # names, in the kernel's order
    scales: tuple[str, ...]


def layout_of(parameter: Tensor, moments: tuple[Moment, ...], options: Options) -> StateLayout:
    form = StateFormat.FLOATS
    if moments and options["state_bits"] == 8 and parameter.numel() >= SMALLEST_8_BIT:
        form = StateFormat.BLOCK_WISE if options["block_wise"] else StateFormat.STATIC
    return _layout(parameter.shape, moments, form, options["percentile_clipping"] < HISTORY)


@functools.lru_cache(maxsize=1024)
def _layout(
    shape: torch.Size, moments: tuple[Moment, ...], form: StateFormat, clips: bool
) -> StateLayout:
    forms, scales = {}, {}
    blocks = -(-shape.numel() // BLOCK_SIZE) if form is StateFormat.BLOCK_WISE else 1
    for name, squares, start in moments:
        if form is StateFormat.FLOATS:
            forms[name] = TensorForm(tuple(shape), torch.float32, start)
        else:  # the code for 0 or for 1, times the scale
            values = (UNSIGNED_DYNAMIC8 if squares else DYNAMIC8).values.tolist()
            forms[name] = TensorForm(tuple(shape), torch.uint8, values.index(1 if start else 0))
            scales[f"{name}_scales"] = TensorForm((blocks,), torch.float32, start)
    history = {NORMS: TensorForm((HISTORY,), torch.float32, 0)} if clips else {}
    return StateLayout(form, forms | scales | history, tuple(forms), tuple(scales))


def fresh(layout: StateLayout, device: torch.device, paged: bool) -> State:
    """Before the first step."""
    return {"step": 0} | {
        name: paging.empty(shape, dtype, device, paged).fill_(start)
        for name, (shape, dtype, start) in layout.forms.items()
    }


def copied(state: State, device: torch.device, paged: bool) -> State:
    """With contiguous tensors of its own, on this device."""

    def copy(tensor: Tensor) -> Tensor:
        return paging.empty(tensor.shape, tensor.dtype, device, paged).copy_(tensor.detach())

    return {name: copy(one) if isinstance(one, Tensor) else one for name, one in state.items()}


def in_memory(me: str, name: str, state: State) -> State:
    """The state with tensors that can be read. One that has no values in memory is refused."""
    return {
        key: with_storage(me, f"{key} in {name}", one) if isinstance(one, Tensor) else one
        for key, one in state.items()
    }


def fault(state: object, layout: StateLayout) -> str | None:
    """Why this is no state of this layout, if it is not."""
    if not isinstance(state, dict):
        return f"is of type {type(state).__name__}, but must be a dict"
    if state.keys() != (names := {"step", *layout.forms}):
        found, wanted = (", ".join(sorted(map(str, keys))) for keys in (state, names))
        return f"has {found}, but its options call for {wanted}"
    if not (is_whole(step := state["step"]) and 0 <= step < 2**62):
        return f"has a step of {step!r}, but that must be a whole number, and not negative"
    for name, (shape, dtype, _) in layout.forms.items():
        tensor = state[name]
        is_dense = isinstance(tensor, Tensor) and tensor.layout == torch.strided
        if not is_dense or tensor.is_meta or tensor.is_nested:
            return f"has no dense tensor as its {name}"
        if tensor.shape != shape or tensor.dtype != dtype:
            return (
                f"has {name} as {tensor.dtype} of {tuple(tensor.shape)}, but its options call for "
                f"{dtype} of {shape}"
            )
    return None


def impossible(state: State, moments: tuple[Moment, ...]) -> str | None:
    """Which of a sound layout's values no step can have left, if any. This waits for the GPU."""
    for name, squares, _ in moments:
        scales = state.get(f"{name}_scales")
        if scales is not None and not scales.isfinite().all():
            return f"has a scale of {name} that is not finite"
        if squares and ((state[name] if scales is None else scales) < 0).any():
            return f"has a negative {name}, which is made of squares"
    if NORMS in state and not (state[NORMS] >= 0).all():
        return f"has {NORMS} that are negative or NaN"
    return None
