"""The operands of the quantized products, read from ggml's bytes in plain torch."""

import torch
from torch import Tensor

from kernelsteps.quant.ggml import Q4_0, Q8_1


def codes_and_scales(data: Tensor) -> tuple[Tensor, Tensor]:
    """Q4_0 in plain PyTorch, as (N, blocks, 32) and (N, blocks, 1). It owes nothing to a kernel."""
    blocks = data.reshape(len(data), -1, Q4_0.block_bytes)
    codes = torch.cat([blocks[..., 2:] & 15, blocks[..., 2:] >> 4], -1)
    return codes, blocks[..., :2].contiguous().view(torch.float16)


def formula_operands(x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    """From Q8_1 and Q4_0 bytes, matrices whose product is the sum of d_w (d_a sumi - 8 s_a).

    Each block gives 33 columns: its 32 products, and the compensation. float32 holds them exactly.
    """
    blocks = x.reshape(len(x), -1, Q8_1.block_bytes)
    d_a, s = blocks[..., :4].contiguous().view(torch.float16).float().split(1, -1)
    values = d_a * blocks[..., 4:].view(torch.int8)
    s = torch.where(s.isinf(), values.sum(-1, keepdim=True), s)
    codes, d_w = codes_and_scales(w)
    weights = d_w * torch.cat([codes.float(), torch.ones_like(d_w)], -1)
    return torch.cat([values, -8 * s], -1).flatten(1), weights.flatten(1)
