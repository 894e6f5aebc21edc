"""A linear layer that keeps its weights quantized."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from kernelsteps.nn import stored
from kernelsteps.ops import encodings
from kernelsteps.ops.formats import BLOCK_SIZE, Format
from kernelsteps.ops.linear import checked_threshold, linear
from kernelsteps.ops.quantized import QuantizedTensor, dequantize, quantize
from kernelsteps.ops.w4a16_ladder import MMA
from kernelsteps.runtime import backends, dtypes

_NAME = "QuantizedLinear"


class QuantizedLinear(nn.Module):
    """`torch.nn.Linear` with frozen, quantized weights, run by `ks.linear`.

    The format is "q4_0", "q4_1", "q8_0", "nf4", "fp4" or "int8". `block_size` and `nested` are
    those of `ks.quantize`, and `outlier_threshold` is that of `ks.linear`.

    `from_linear` makes one from a dense layer. The constructor makes one of zeros, to load a
    state_dict into. Gradients reach the input and the bias.

    >>> import torch, kernelsteps as ks
    >>> layer = ks.nn.QuantizedLinear.from_linear(torch.nn.Linear(64, 3), "q8_0")
    >>> layer(torch.ones(5, 64)).shape
    torch.Size([5, 3])
    """

    _blocks: Tensor  # a buffer, so that torch moves it. It is repacked if `_prepared`
    bias: nn.Parameter | None
    outlier_threshold: float | None = None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        format: str = "q4_0",
        *,
        block_size: int | None = None,
        nested: bool = False,
        outlier_threshold: float | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self._form = stored.weight_format(_NAME, format, block_size, nested)
        self.outlier_threshold = checked_threshold(_NAME, outlier_threshold, self.format)
        needed = BLOCK_SIZE if isinstance(self._form, Format) else 1
        if in_features < 0 or out_features < 0 or in_features % needed:
            raise ValueError(
                f"{_NAME}: the weights are {(out_features, in_features)}, but no size may be "
                f"negative, and {self.format} needs in_features to be a multiple of {needed}"
            )
        self.in_features, self.out_features = in_features, out_features
        self._dtype, self._prepared = dtype or torch.get_default_dtype(), False
        offsets = torch.zeros(out_features, device=device, dtype=dtype)
        self.register_parameter("bias", nn.Parameter(offsets) if bias else None)
        shape = self._form.storage_shape(_NAME, (out_features, in_features))
        zeros = torch.zeros(shape, device=device, dtype=torch.uint8)
        self.register_buffer("_blocks", zeros, persistent=False)
        self._take(self.quantized)

    @classmethod
    def from_linear(
        cls,
        layer: nn.Linear,
        format: str = "q4_0",
        *,
        block_size: int | None = None,
        nested: bool = False,
        outlier_threshold: float | None = None,
    ) -> "QuantizedLinear":
        """A quantized copy, on the same device and for the same type. `layer` is not changed."""
        if not isinstance(layer, nn.Linear):
            raise TypeError(
                f"from_linear: layer is of type {type(layer).__name__}, but must be a "
                "torch.nn.Linear"
            )
        weight = layer.weight.detach()
        n, k = weight.shape
        blocks: dict[str, Any] = {"block_size": block_size, "nested": nested}
        made = cls(
            k,
            n,
            False,
            format,
            **blocks,
            outlier_threshold=outlier_threshold,
            device="meta",
            dtype=weight.dtype,
        )
        if not weight.is_meta:
            made._take(quantize(weight, format, **blocks))
        if layer.bias is not None:
            made.bias = nn.Parameter(layer.bias.detach().clone(), layer.bias.requires_grad)
        return made.train(layer.training)

    @property
    def format(self) -> str:
        """Such as "q4_0"."""
        return self._form.name

    @property
    def quantized(self) -> QuantizedTensor:
        """The weights, of (out_features, in_features). They share the layer's memory."""
        shape = self.out_features, self.in_features
        return QuantizedTensor(self._blocks, self._form, shape, self._prepared)

    @property
    def weight(self) -> Tensor:
        """A dense copy, made anew each time, for code that reads a Linear's weights itself."""
        if self._blocks.is_meta:
            return self._blocks.new_empty(self.quantized.shape, dtype=self._dtype)
        dense: Tensor = dequantize(self.quantized, self._dtype)
        return dense

    def forward(self, input: Tensor) -> Tensor:
        """(..., in_features) to (..., out_features), in the input's type or that of autocast."""
        place = input.device.type
        if place != "meta" and torch.is_autocast_enabled(place):
            input = input.to(torch.get_autocast_dtype(place))
        bias = None if self.bias is None else self.bias.to(input.dtype)
        result: Tensor = linear(
            input, self.quantized, bias, outlier_threshold=self.outlier_threshold
        )
        return result

    def extra_repr(self) -> str:
        """What `print` shows."""
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, format={self.format}"

    def _take(self, weights: QuantizedTensor) -> None:
        """Keep these weights, in the order that is fastest for the layer's type."""
        pays = (
            not weights._form.refuses_tiles(weights.shape)
            and not weights._storage.is_meta
            and not MMA.refuses(dtypes.of(self._dtype), backends.card())
        )
        # A tensor that was made in inference mode could not be saved for a backward pass.
        with torch.inference_mode(False):
            blocks = weights.prepare()._storage if pays else weights._portable()
            self._blocks = blocks.clone() if blocks.is_inference() else blocks
        self._form, self._prepared = weights._form, pays

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedLinear":
        """Every change of device or type comes through here."""
        dtype = fn(self._blocks.new_empty(0, dtype=self._dtype)).dtype
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._dtype = dtype
        self._blocks = self._blocks.to(torch.uint8)  # `Module.type` converts even integers
        if self._blocks.is_meta:
            shape = self._form.storage_shape(_NAME, self.quantized.shape)
            self._blocks, self._prepared = self._blocks.new_empty(shape), False
        self._take(self.quantized)
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        destination.update(stored.entries(f"{prefix}weight", self.quantized))
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Nothing changes unless both the weights and the bias fit."""
        key = f"{prefix}weight"
        weights = stored.read(state_dict, key, self.quantized) if key in state_dict else None
        if weights is None:
            missing_keys.append(key)
        elif isinstance(weights, str):
            error_msgs.append(weights)
            return
        own, errors = stored.keys(key, self._form), len(error_msgs)
        rest = {name: value for name, value in state_dict.items() if name not in own}
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        if weights is None or len(error_msgs) > errors:
            return
        if local_metadata.get("assign_to_params_buffers", False):
            self._dtype = self._dtype if self.bias is None else self.bias.dtype
            self._take(weights)
            return
        before, storage = self._blocks, weights._storage.to(self._blocks.device)
        self._take(QuantizedTensor(storage, weights._form, weights.shape, packed=False))
        # In place, since a CUDA graph may hold the address. Only other blocks need other room.
        if before.shape == self._blocks.shape:
            self._blocks = before.copy_(self._blocks)
        elif self._blocks is state_dict[key]:
            self._blocks = self._blocks.clone()

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds what a state_dict does, which will outlive the repacked layout."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        buffers = {**self._buffers, "_blocks": self.quantized._portable()}
        portable = {"_buffers": buffers, "_prepared": False, "_form": self._form.key}
        return state | portable | {"_stored_version": stored.VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state.pop("_stored_version")) != stored.VERSION:
            raise ValueError(
                f"{_NAME}: the layer was pickled in version {version} of the format, but this "
                f"kernelsteps reads version {stored.VERSION}: upgrade it"
            )
        state["_form"] = encodings.from_key(state["_form"])
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._take(self.quantized)
