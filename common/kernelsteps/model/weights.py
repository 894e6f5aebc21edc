"""A checkpoint's tensors on the device: stacked, quantized and repacked for the kernels."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from kernelsteps.model import memory
from kernelsteps.model.config import Config
from kernelsteps.model.io.checkpoint import FLOATS, Checkpoint
from kernelsteps.ops.linear import w4a16_ladder
from kernelsteps.ops.small.decoder_steps import WIDTH
from kernelsteps.quant.encodings import ENCODINGS
from kernelsteps.quant.tensor import QuantizedTensor, dequantize, quantize
from kernelsteps.runtime import backends, simulator
from kernelsteps.runtime.dtypes import FLOAT16
from kernelsteps.runtime.errors import ModelError

Matrix = Tensor | QuantizedTensor
Track = Callable[[range], Iterable[int]]  # it may show how far the layers have come


class Layer(NamedTuple):
    """Matrices that take the same input are stacked, so that one product serves them all."""

    attention_norm: Tensor
    qkv: Matrix
    o: Matrix
    mlp_norm: Tensor
    gate_up: Matrix
    down: Matrix


@dataclass(frozen=True)
class Weights:
    """All that a model reads and never writes. The norms' weights are float32."""

    config: Config
    embedding: Matrix
    layers: tuple[Layer, ...]
    norm: Tensor
    head: Matrix
    frequencies: Tensor  # float64
    dtype: torch.dtype = torch.float16  # of the sublayers, the cache and any dense matrix

    def matrices(self) -> Iterator[Matrix]:
        """Those that every token is multiplied by."""
        for layer in self.layers:
            yield from (layer.qkv, layer.o, layer.gate_up, layer.down)
        yield self.head

    @property
    def nbytes(self) -> int:
        arrays = self.embedding, self.norm, self.head, *(a for layer in self.layers for a in layer)
        return sum({id(array): array.nbytes for array in arrays}.values())

    def dense(self, dtype: torch.dtype) -> "Weights":
        """The same values in plain matrices of this type."""

        def plain(matrix: Matrix) -> Tensor:
            values = matrix if isinstance(matrix, Tensor) else dequantize(matrix)
            return values.to(dtype)

        layers = tuple(
            Layer(first, plain(qkv), plain(o), second, plain(gate_up), plain(down))
            for first, qkv, o, second, gate_up, down in self.layers
        )
        table = plain(self.embedding)
        head = table if self.config.tied else plain(self.head)
        return replace(self, embedding=table, layers=layers, head=head, dtype=dtype)


def format_of(matrix: Matrix) -> str:
    """Such as "float16" or "q4_0"."""
    return str(matrix.dtype).removeprefix("torch.") if isinstance(matrix, Tensor) else matrix.format


def _bits(format: str) -> float:
    """What a weight takes, with its share of the scales."""
    count = 4096  # whole blocks, in any format
    if format == "float16":
        return 16
    return 8 * math.prod(ENCODINGS[format].storage_shape("", (count,))) / count


@dataclass(frozen=True)
class _Loader:
    checkpoint: Checkpoint
    wanted: str | None  # the format, unless each tensor keeps its own
    place: torch.device

    def format(self, *names: str) -> str:
        """What these tensors, stacked, end up in."""
        stored = {self.checkpoint.tensors[name].format for name in names}
        own = stored.pop() if len(stored) == 1 and FLOATS not in stored else "float16"
        if names == ("embedding",) and self.wanted not in (None, "float16"):
            # Only one row is read for a token. If it is also the head, four bits cost too much.
            return "q8_0" if own == "float16" else own
        return self.wanted or own

    def nbytes(self) -> int:
        shapes = self.checkpoint.config.shapes().items()
        return int(sum(math.prod(shape) * _bits(self.format(name)) for name, shape in shapes) / 8)

    def _read(self, name: str) -> Tensor:
        return self.checkpoint.tensors[name].read().to(self.place)

    def vector(self, name: str) -> Tensor:
        return self._values(name).to(torch.float32, copy=True)

    def _values(self, name: str) -> Tensor:
        if (stored := self.checkpoint.tensors[name].format) == FLOATS:
            return self._read(name)
        values: Tensor = dequantize(self._blocks([name], stored))
        return values

    def _blocks(self, names: Iterable[str], format: str) -> QuantizedTensor:
        shapes = [self.checkpoint.config.shapes()[name] for name in names]
        shape = sum(shape[0] for shape in shapes), *shapes[0][1:]
        return QuantizedTensor.from_bytes(torch.cat(list(map(self._read, names))), format, shape)

    def stacked(self, *names: str) -> Matrix:
        _drop_temporaries()
        format = self.format(*names)
        if all(self.checkpoint.tensors[name].format == format for name in names):
            return self._blocks(names, format)
        if format == "float16":
            return torch.cat([self._values(name).half() for name in names])
        parts = [self._values(name) for name in names]
        values = parts[0] if len(parts) == 1 else torch.cat(parts)
        try:
            return quantize(values.float() if values.dtype == torch.float64 else values, format)
        except ValueError as error:
            raise ModelError(
                f"{self.checkpoint.name}: the tensor {' or '.join(names)} cannot be held in "
                f"{format} ({error})"
            ) from None

    def matrix(self, *names: str) -> Matrix:
        return _prepared(self.stacked(*names))

    def layer(self, index: int) -> Layer:
        def matrix(*names: str) -> Matrix:
            return self.matrix(*(f"{index}.{name}" for name in names))

        return Layer(
            self.vector(f"{index}.attention_norm"),
            matrix("q", "k", "v"),
            matrix("o"),
            self.vector(f"{index}.mlp_norm"),
            matrix("gate", "up"),
            matrix("down"),
        )


def _drop_temporaries() -> None:
    """Or torch would put what lasts into a corner of their memory, and then hold all of it."""
    torch.cuda.empty_cache()


def _prepared(matrix: Matrix) -> Matrix:
    if isinstance(matrix, Tensor) or matrix._form.refuses_tiles(matrix.shape):
        return matrix
    if w4a16_ladder.MMA.refuses(FLOAT16, backends.card()):  # every call would unpack it again
        return matrix
    _drop_temporaries()
    return matrix.prepare()


def load(checkpoint: Checkpoint, format: str | None = None, track: Track = iter) -> Weights:
    """With every matrix in `format`, or without one as it is stored, floats becoming float16."""
    config, loader = checkpoint.config, _Loader(checkpoint, format, memory.place())
    if config.hidden % WIDTH or config.intermediate % WIDTH:
        raise ModelError(
            f"{checkpoint.name}: its widths are {config.hidden} and {config.intermediate}, but the "
            f"kernels need multiples of {WIDTH}"
        )
    cure = "Choose a smaller model" + ", or weights in q4_0" * (format not in ("q4_0", "nf4"))
    room = memory.room_for(f"the weights of {checkpoint.name}", loader.nbytes(), cure)
    # In the simulator, looking for races would make quantizing up to five times as slow.
    with room, backends.use_backend(backends.backend(), check=False), simulator.quietly():
        embedding = loader.stacked("embedding")
        head = _prepared(embedding) if config.tied else loader.matrix("head")
        layers = tuple(map(loader.layer, track(range(config.layers))))
        frequencies = torch.tensor(config.frequencies, dtype=torch.float64, device=loader.place)
        weights = Weights(config, embedding, layers, loader.vector("norm"), head, frequencies)
    _drop_temporaries()
    return weights
