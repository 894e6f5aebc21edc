"""A linear layer that keeps its weights in a block format."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from kernelsteps.nn import stored
from kernelsteps.ops.formats import BLOCK_SIZE, Q4_0
from kernelsteps.ops.linear import linear
from kernelsteps.ops.quantized import QuantizedTensor, dequantize, quantize
from kernelsteps.ops.w4a16_ladder import MMA
from kernelsteps.runtime import backends, dtypes

_NAME = "QuantizedLinear"


class QuantizedLinear(nn.Module):
    """`torch.nn.Linear` with frozen weights in "q4_0", "q4_1" or "q8_0", run by `ks.linear`.

    `from_linear` makes one from a dense layer. The constructor makes one of zeros, to load a
    state_dict into. Gradients reach the input and the bias.

    >>> import torch, kernelsteps as ks
    >>> layer = ks.nn.QuantizedLinear.from_linear(torch.nn.Linear(64, 3), "q8_0")
    >>> layer(torch.ones(5, 64)).shape
    torch.Size([5, 3])
    """

    _blocks: Tensor  # a buffer, so that torch moves it. It is repacked if `_prepared`
    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        format: str = "q4_0",
        *,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self._form = stored.weight_format(_NAME, format)
        if in_features < 0 or out_features < 0 or in_features % BLOCK_SIZE:
            raise ValueError(
                f"{_NAME}: the weights are {(out_features, in_features)}, but no size may be "
                f"negative, and {self.format} needs in_features to be a multiple of {BLOCK_SIZE}"
            )
        self.in_features, self.out_features = in_features, out_features
        self._dtype, self._prepared = dtype or torch.get_default_dtype(), False
        offsets = torch.zeros(out_features, device=device, dtype=dtype)
        self.register_parameter("bias", nn.Parameter(offsets) if bias else None)
        shape = stored.data_shape(self._form, out_features, in_features)
        zeros = torch.zeros(shape, device=device, dtype=torch.uint8)
        self.register_buffer("_blocks", zeros, persistent=False)
        self._settle()

    @classmethod
    def from_linear(cls, layer: nn.Linear, format: str = "q4_0") -> "QuantizedLinear":
        """A quantized copy, on the same device and for the same type. `layer` is not changed."""
        if not isinstance(layer, nn.Linear):
            raise TypeError(
                f"from_linear: layer is of type {type(layer).__name__}, but must be a "
                "torch.nn.Linear"
            )
        weight = layer.weight.detach()
        n, k = weight.shape
        made = cls(k, n, False, format, device="meta", dtype=weight.dtype)
        if not weight.is_meta:
            made._blocks = quantize(weight, format).data
            made._settle()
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
        result: Tensor = linear(input, self.quantized, bias)
        return result

    def extra_repr(self) -> str:
        """What `print` shows."""
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, format={self.format}"

    def _arranged(self, weights: QuantizedTensor, dtype: torch.dtype) -> tuple[Tensor, bool]:
        """The bytes in the order that is fastest for this type, and whether that is repacked."""
        pays = (
            self._form == Q4_0
            and not weights._storage.is_meta
            and not MMA.refuses(dtypes.of(dtype), backends.card())
        )
        # A tensor that was made in inference mode could not be saved for a backward pass.
        with torch.inference_mode(False):
            blocks = weights.prepare()._storage if pays else weights.data
            return (blocks.clone() if blocks.is_inference() else blocks), pays

    def _settle(self) -> None:
        self._blocks, self._prepared = self._arranged(self.quantized, self._dtype)

    def _portable(self) -> Tensor:
        data: Tensor = self.quantized.data
        return data

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedLinear":
        """Every change of device or type comes through here."""
        dtype = fn(self._blocks.new_empty(0, dtype=self._dtype)).dtype
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._dtype = dtype
        self._blocks = self._blocks.to(torch.uint8)  # `Module.type` converts even integers
        if self._blocks.is_meta:
            shape = stored.data_shape(self._form, self.out_features, self.in_features)
            self._blocks, self._prepared = self._blocks.new_empty(shape), False
        self._settle()
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        destination[f"{prefix}weight"] = self._portable()
        destination[f"{prefix}weight_format"] = stored.header(self._form)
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
        key, rest, shape = f"{prefix}weight", dict(state_dict), self.quantized.shape
        data, header = rest.pop(key, None), rest.pop(f"{key}_format", None)
        if data is None:
            missing_keys.append(key)
        elif refusal := stored.refusal(key, data, header, self._form, *shape):
            error_msgs.append(refusal)
            return
        errors = len(error_msgs)
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        if data is None or len(error_msgs) > errors:
            return
        if local_metadata.get("assign_to_params_buffers", False):
            self._dtype = self._dtype if self.bias is None else self.bias.dtype
            self._blocks, self._prepared = data, False
            self._settle()
        else:  # in place, since a CUDA graph may hold the address
            weights = QuantizedTensor(data.to(self._blocks.device), self._form, shape, packed=False)
            self._blocks.copy_(weights.prepare()._storage if self._prepared else weights.data)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds what a state_dict does, which will outlive the repacked layout."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        buffers = {**self._buffers, "_blocks": self._portable()}
        portable = {"_buffers": buffers, "_prepared": False, "_form": self.format}
        return state | portable | {"_stored_version": stored.VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state.pop("_stored_version")) != stored.VERSION:
            raise ValueError(
                f"{_NAME}: the layer was pickled in version {version} of the format, but this "
                f"kernelsteps reads version {stored.VERSION}: upgrade it"
            )
        state["_form"] = stored.weight_format(_NAME, state["_form"])
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._settle()
