"""Random inputs for a definition: the same ones every time, and valid for their types."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernelsteps.definitions import blocks
from kernelsteps.definitions.expressions import Sizes
from kernelsteps.definitions.slots import Slot
from kernelsteps.quant.ggml import Q8_1


def offsets(count: int, total: int) -> Tensor:
    """From 0 to `total`, in ever longer steps. Lists of one length divide their totals alike."""
    if count < 2:
        return torch.full((count,), total)
    return total * torch.arange(count) ** 2 // (count - 1) ** 2


def _blocks(x: Tensor, form: str, block_sum: str) -> Tensor:
    if form == "q8_1" and block_sum == "quantized":
        # With a power of two for its scale, a block's sum is exact in float16. So a reference that
        # ignores the sum must agree with a kernel that uses it.
        values = x.unflatten(-1, (x.shape[-1] // Q8_1.block_size, Q8_1.block_size))
        size = values.abs().amax(-1, keepdim=True)
        x = (values / size * 127 * (size / 127).log2().round().exp2()).flatten(-2)
    return blocks.quantize(x, form, block_sum=block_sum)


def draw(
    slots: Sequence[Slot], sizes: Sizes, device: str, block_sum: str = "original"
) -> list[Any]:
    """Floats are normal, and blocks are made from such floats.

    int32 and int64 beside floats are taken for indices, and stay below every float tensor's length.
    """
    generator = torch.Generator(device).manual_seed(0)
    scalars = itertools.count(2)
    lengths = [
        slot.shape(sizes)[0] for slot in slots if slot.entries and "float" in slot.element.name
    ]

    def one(slot: Slot) -> Any:
        name, shape = slot.element.name, slot.values(sizes)
        if slot.entries is None:
            whole = next(scalars)  # unlike the others, and not 1, so that a swap or a lack shows
            return True if name == "bool" else 1 / whole if "float" in name else whole
        if slot.element.is_block or "float" in name:
            x = torch.randn(shape, generator=generator, device=device)
            return (
                _blocks(x, name, block_sum) if slot.element.is_block else x.to(getattr(torch, name))
            )
        dtype = getattr(torch, name)
        if slot.ends_at and len(shape) == 1:
            return offsets(shape[0], int(slot.ends_at(sizes))).to(device, dtype)
        low, high = {"bool": (0, 2), "uint8": (0, 256)}.get(name, (-128, 128))
        if lengths and slot.element.size >= 4:
            low, high = 0, max(min(lengths), 1)
        return torch.randint(low, high, shape, generator=generator, device=device).to(dtype)

    return list(map(one, slots))
