"""Random inputs for a definition: the same ones every time, and valid for their types."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelsteps.definitions import blocks
from kernelsteps.definitions.expressions import Sizes
from kernelsteps.definitions.slots import Slot
from kernelsteps.measure.hard_cases import Pattern
from kernelsteps.measure.trials import patterned
from kernelsteps.quant.ggml import Q8_1

_LEAST_NUDGE = 2.0**-21  # a few of float32's steps, as a short sum is off by


def offsets(count: int, total: int) -> Tensor:
    """From 0 to `total`, in ever longer steps. Lists of one length divide their totals alike."""
    if count < 2:
        return torch.full((count,), total)
    return total * torch.arange(count) ** 2 // (count - 1) ** 2


def _in_steps(x: Tensor) -> tuple[Tensor, Tensor]:
    """Q8_1's blocks of x, stretched to end at 127 steps; and the steps, which are powers of two."""
    values = x.float().unflatten(-1, (x.shape[-1] // Q8_1.block_size, Q8_1.block_size))
    size = values.abs().amax(-1, keepdim=True)
    return (values / size * 127).nan_to_num(), (size / 127).log2().round().exp2()


def without_ties(x: Tensor) -> Tensor:
    """Nearly x, but every sound quantizer makes the same Q8_1 of it, in any order of adding."""
    steps, step = _in_steps(x)
    codes = steps.round()
    rest = ((steps - codes) * 3).trunc() / 4
    return ((codes + rest) * step).flatten(-2).to(x.dtype)


def _blocks(x: Tensor, form: str, block_sum: str) -> Tensor:
    if form == "q8_1" and block_sum == "quantized":
        # With a power of two for its scale, a block's sum is exact in float16. So a reference that
        # ignores the sum must agree with a kernel that uses it.
        x = torch.mul(*_in_steps(x)).flatten(-2)
    return blocks.quantize(x, form, block_sum=block_sum)


def draw(
    slots: Sequence[Slot],
    sizes: Sizes,
    device: str,
    block_sum: str,
    patterns: Sequence[Pattern],
    pages: Mapping[str, int],
) -> list[Any]:
    """Floats are normal, but for the leading inputs' `patterns`. Blocks are made from such floats.

    int32 and int64 beside floats are taken for indices, and stay below every float tensor's length.
    Those named in `pages` are a shuffle of that many, and repeat none while it lasts.
    """
    generator = torch.Generator(device).manual_seed(0)
    scalars = itertools.count(2)
    lengths = [
        slot.shape(sizes)[0] for slot in slots if slot.entries and "float" in slot.element.name
    ]

    def one(slot: Slot, pattern: Pattern) -> Any:
        name, shape = slot.element.name, slot.values(sizes)
        if slot.entries is None:
            whole = next(scalars)  # unlike the others, and not 1, so that a swap or a lack shows
            return True if name == "bool" else 1 / whole if "float" in name else whole
        if slot.element.is_block or "float" in name:
            x = torch.randn(shape, generator=generator, device=device)
            x = patterned(x, pattern) if slot.takes_hard_values else x
            return (
                _blocks(x, name, block_sum) if slot.element.is_block else x.to(getattr(torch, name))
            )
        dtype = getattr(torch, name)
        if slot.ends_at and len(shape) == 1:
            return offsets(shape[0], int(slot.ends_at(sizes))).to(device, dtype)
        if count := pages.get(slot.name):
            order = torch.randperm(count, generator=generator, device=device)
            return order[torch.arange(shape[0], device=device) % count].to(dtype)
        low, high = {"bool": (0, 2), "uint8": (0, 256)}.get(name, (-128, 128))
        if lengths and slot.element.size >= 4:
            low, high = 0, max(min(lengths), 1)
        return torch.randint(low, high, shape, generator=generator, device=device).to(dtype)

    return list(map(one, slots, itertools.chain(patterns, itertools.repeat(Pattern()))))


def nudged(value: Any, slot: Slot) -> Any:
    """A tensor of floats with each element moved by about a step of its type, either way."""
    if slot.element.is_block or not slot.takes_hard_values:
        return value
    generator = torch.Generator(value.device).manual_seed(1)
    signs = torch.randint(2, value.shape, generator=generator, device=value.device) * 2 - 1
    step = max(torch.finfo(value.dtype).eps, _LEAST_NUDGE)
    return (value.float() * (1 + step * signs)).to(value.dtype)
