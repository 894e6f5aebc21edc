"""Models with the sizes of real ones and random weights, whose speed is that of the real ones."""

import functools

import torch
from torch import Tensor

from kernelsteps.model import memory
from kernelsteps.model.config import Config
from kernelsteps.model.io.checkpoint import FLOATS, Checkpoint, Stored

_LLAMA_3 = functools.partial(Config, heads=32, kv_heads=8, vocab=128256, context=8192, theta=5e5)
LARGE, SMALL = "Llama-3-8B", "Llama-3.2-1B"
CONFIGS = {
    LARGE: _LLAMA_3(layers=32, hidden=4096, head_dim=128, intermediate=14336),
    SMALL: _LLAMA_3(layers=16, hidden=2048, head_dim=64, intermediate=8192),
}


def _drawn(name: str, shape: tuple[int, ...], seed: int) -> Tensor:
    """Sized so that each product's results are about as large as its inputs."""
    device = memory.place()
    values = torch.empty(shape, dtype=torch.float16, device=device)
    mean, spread = (1, 0.1) if len(shape) == 1 else (0, shape[1] ** -0.5)
    generator = torch.Generator(device).manual_seed(seed)
    return values.normal_(mean, 1 if name == "embedding" else spread, generator=generator)


def random(name: str, config: Config) -> Checkpoint:
    """The same weights every time."""
    tensors = {
        tensor: Stored(FLOATS, functools.partial(_drawn, tensor, shape, seed))
        for seed, (tensor, shape) in enumerate(config.shapes().items())
    }
    return Checkpoint(name, config, tensors)
