"""Run the decoder over a sequence: the prompt in large pieces, and then a token at a time."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from kernelsteps.model import memory
from kernelsteps.model.decoder import Cache, Decoder
from kernelsteps.ops.small.decoder_steps import sample
from kernelsteps.runtime import devices, gpu
from kernelsteps.runtime.errors import ModelError

# The most tokens in one pass. It bounds the activations' memory, and a simulated launch's time.
PIECE, SIMULATED_PIECE = 2048, 128
LAST, NONE = slice(-1, None), slice(0)


def _pieces(decoder: Decoder, tokens: Sequence[int]) -> tuple[Tensor, ...]:
    ids = torch.tensor(tokens, dtype=torch.int32, device=decoder.weights.norm.device)
    return tuple(ids.split(SIMULATED_PIECE if devices.is_simulated() else PIECE))


def _room(decoder: Decoder, tokens: int, more: int = 0) -> contextlib.AbstractContextManager[None]:
    size = Cache.bytes_for(decoder.weights, tokens) + more
    return memory.room_for(f"{tokens:,} tokens", size, "Shorten the prompt or the answer")


def logits(decoder: Decoder, tokens: Sequence[int]) -> Tensor:
    """A row for each token, which scores the candidates for the next."""
    with _room(decoder, len(tokens), 4 * len(tokens) * decoder.config.vocab):
        cache = Cache(decoder.weights, len(tokens))
        return _finite([decoder(piece, cache) for piece in _pieces(decoder, tokens)], cache)


def as_graph(step: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Record the step's launches without running them. Each replay is one call to the driver."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    # "relaxed" allows a kernel to be loaded in the middle of it.
    with torch.cuda.device(device), torch.cuda.graph(graph, None, stream, "relaxed"):
        step()
    return graph.replay


def continuation(
    decoder: Decoder, prompt: Sequence[int], count: int, temperature: float, seed: int
) -> Iterator[int]:
    """So many tokens, each computed when it is asked for."""
    with _room(decoder, len(prompt) + count - 1):
        cache = Cache(decoder.weights, len(prompt) + count - 1)
        token = torch.zeros_like(cache.length)

        def advance(tokens: Tensor) -> None:
            sample(decoder(tokens, cache, LAST), token, cache.length, temperature, seed)

        def step() -> None:  # it reads the token that it wrote last time
            advance(token)

        *earlier, last = _pieces(decoder, prompt)
        for piece in earlier:
            decoder(piece, cache, NONE)
        advance(last)
        on_gpu = token.is_cuda and not devices.is_simulated()
        next_step = as_graph(step, token.device) if on_gpu and count > 1 else step

    for made in range(count):
        if made:
            next_step()
        with gpu.failing_clearly():
            chosen = int(token)
        if chosen < 0:
            raise _not_finite(len(prompt) + made)
        yield chosen


def _finite(pieces: list[Tensor], cache: Cache) -> Tensor:
    """The pieces of logits as one tensor. Raises ModelError if one of them is not finite."""
    scores = torch.cat(pieces)
    with gpu.failing_clearly():
        computed = scores[: int(cache.length)]  # none, if the launches are skipped
        least, most = computed.aminmax(dim=1)
        bad_rows = (~(least.isfinite() & most.isfinite())).nonzero()
    if len(bad_rows):
        raise _not_finite(int(bad_rows[0]) + 1)
    return scores


def _not_finite(tokens: int) -> ModelError:
    return ModelError(
        f"after {tokens:,} token{'s' * (tokens != 1)} the logits are not finite: a weight is "
        "damaged, or this model's values are too large for float16"
    )
