"""ks.Llama: its arguments, and the way between text and the decoder."""

import collections
import functools
import itertools
import os
import secrets
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import rich.console
import rich.progress
from torch import Tensor

from kernelsteps.model import generation, locate
from kernelsteps.model import weights as loading
from kernelsteps.model.checkpoint import Checkpoint
from kernelsteps.model.config import Config
from kernelsteps.model.decoder import W4A8, Decoder
from kernelsteps.model.weights import format_of
from kernelsteps.ops import scalars
from kernelsteps.runtime.dtypes import FLOAT32
from kernelsteps.runtime.errors import ModelError

if TYPE_CHECKING:
    from kernelsteps.model.tokenizer import Tokenizer

FORMATS = {"float16": "float16", "fp16": "float16", "q4_0": "q4_0", "nf4": "nf4"}
MAX_TOKENS = 256


class Llama:
    """A language model of the Llama family, on the course's kernels. `load` makes one."""

    def __init__(self, checkpoint: Checkpoint, decoder: Decoder) -> None:
        self._name, self._tokenizer, self._decoder = checkpoint.name, checkpoint.tokenizer, decoder

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str] = locate.DEFAULT,
        *,
        weights: str | None = None,
        activations: str | None = None,
        progress: bool = False,
    ) -> "Llama":
        """From a Hugging Face name, a folder of safetensors or a GGUF file.

        `weights` is "float16", "q4_0" or "nf4". Without it Q4_0, Q4_1 and Q8_0 stay as they are,
        and all else becomes float16. With `activations="q8_1"`, products with Q4_0 are W4A8.
        Raises ModelError for a model that cannot be found, read or held in memory.
        """
        format = checked_formats(weights, activations)
        if not isinstance(model, str | os.PathLike):
            raise TypeError(f"Llama.load: model is {model!r}, but must be a name or a path")
        checkpoint = locate.open_model(model, scalars.flag("Llama.load", "progress", progress))
        return cls._of(checkpoint, format, activations, progress)

    @classmethod
    def _of(
        cls, checkpoint: Checkpoint, format: str | None, activations: str | None, progress: bool
    ) -> "Llama":
        stored = {tensor.format for tensor in checkpoint.tensors.values()}
        if activations and "q4_0" not in ({format} if format else stored):
            raise ModelError(
                f"{checkpoint.name}: q8_1 activations need weights in q4_0: ask for those too"
            )
        console = rich.console.Console(stderr=True)
        with rich.progress.Progress(console=console, disable=not progress) as bar:
            track = functools.partial(bar.track, description="Loading the layers")
            loaded = loading.load(checkpoint, format, track)
        return cls(checkpoint, Decoder(loaded, W4A8 if activations else None))

    @property
    def config(self) -> Config:
        """Its sizes: `layers`, `hidden`, `heads`, `vocab`, `context` and more."""
        return self._decoder.config

    @property
    def nbytes(self) -> int:
        """The memory that its weights take."""
        return self._decoder.weights.nbytes

    @property
    def tokenizer(self) -> "Tokenizer":
        """It has `encode(text)`, `encode_chat(prompt)` and `decode(tokens)`."""
        return tokenizer_of(self._name, self._tokenizer)

    def generate(
        self,
        prompt: str,
        *,
        raw: bool = False,
        max_tokens: int = MAX_TOKENS,
        temperature: float = 0.0,
        seed: int | None = None,
    ) -> Iterator[str]:
        """The answer, piece by piece. With `raw`, the text that follows, without a chat template.

        It ends where the model stops, after `max_tokens`, or when the context is full. At
        temperature 0 the likeliest token is taken. Above that, the same `seed` gives the same text.
        """
        if not isinstance(prompt, str):
            raise TypeError(f"generate: prompt is of type {type(prompt).__name__}, but must be str")
        tokenizer = self.tokenizer
        encode = tokenizer.encode if scalars.flag("generate", "raw", raw) else tokenizer.encode_chat
        tokens = encode(prompt)
        return tokenizer.stream(
            tokens, self._stream("generate", tokens, max_tokens, temperature, seed)
        )

    def stream(
        self,
        tokens: Iterable[int],
        *,
        max_tokens: int = MAX_TOKENS,
        temperature: float = 0.0,
        seed: int | None = None,
    ) -> Iterator[int]:
        """The same from tokens to tokens. The one with which the model stops is left out."""
        return self._stream("stream", tokens, max_tokens, temperature, seed)

    def _stream(
        self, caller: str, tokens: Any, max_tokens: int, temperature: float, seed: int | None
    ) -> Iterator[int]:
        temperature, seed = checked_sampling(caller, max_tokens, temperature, seed)
        prompt = checked_tokens(caller, tokens, self.config, spare=1)
        count = min(max_tokens, self.config.context - len(prompt))
        stops = self._tokenizer.stops if self._tokenizer else frozenset()
        made = generation.continuation(self._decoder, prompt, count, temperature, seed)
        return itertools.takewhile(lambda token: token not in stops, made)

    def logits(self, tokens: Iterable[int]) -> Tensor:
        """A float16 torch tensor on the model's device. Row i scores the token after token i."""
        return generation.logits(self._decoder, checked_tokens("logits", tokens, self.config))

    def __repr__(self) -> str:
        return f"<Llama: {self}>"

    def __str__(self) -> str:
        formats = collections.Counter(map(format_of, self._decoder.weights.matrices()))
        kinds = " and ".join(format for format, _ in formats.most_common())
        return f"{self._name}, {self.nbytes / 1e6:,.0f} MB in {kinds}"


def tokenizer_of(name: str, tokenizer: "Tokenizer | None") -> "Tokenizer":
    """Raises ModelError if the model came without one."""
    if tokenizer is None:
        raise ModelError(f"{name} has no tokenizer, so it cannot take text: add its tokenizer.json")
    return tokenizer


def checked_formats(weights: object, activations: object) -> str | None:
    """The format that `weights` names."""
    if activations is not None and not (
        isinstance(activations, str) and activations.lower() == "q8_1"
    ):
        raise ValueError(f"activations is {activations!r}, but must be q8_1, or be left out")
    if weights is None:
        return None
    if not isinstance(weights, str) or weights.lower() not in FORMATS:
        raise ValueError(f"weights is {weights!r}, but must be float16, q4_0 or nf4")
    return FORMATS[weights.lower()]


def checked_sampling(
    caller: str, max_tokens: object, temperature: object, seed: object
) -> tuple[float, int]:
    """The temperature, and the seed or a fresh one."""
    scalars.whole(caller, "max_tokens", max_tokens, 1, 2**63 - 1)
    if not 0 <= (heat := scalars.number(caller, "temperature", temperature, FLOAT32)) <= 1e6:
        raise ValueError(f"{caller}: temperature is {temperature}, but must be from 0 to 1000000")
    if seed is None:
        return heat, secrets.randbits(63)
    return heat, scalars.whole(caller, "seed", seed, 0, 2**63 - 1)


def checked_tokens(caller: str, tokens: Any, config: Config, spare: int = 0) -> list[int]:
    """As a list, which leaves `spare` places of the context."""
    plain = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    if isinstance(plain, str | bytes) or not isinstance(plain, Iterable):
        raise TypeError(
            f"{caller}: tokens is of type {type(tokens).__name__}, but must be a list of numbers: "
            "`tokenizer.encode` makes one from text"
        )
    ids = [scalars.whole(caller, "a token", token, 0, config.vocab - 1) for token in plain]
    if not ids:
        raise ModelError(
            f"{caller}: the prompt has no tokens, and the model needs one to go on from"
        )
    if len(ids) + spare > config.context:
        raise ModelError(
            f"{caller}: the prompt has {len(ids):,} tokens, but the model's context holds "
            f"{config.context:,}{', the answer included' * spare}: shorten it"
        )
    return ids
