"""A linear layer that keeps its weights quantized."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from kernelsteps.nn import adapters, stored
from kernelsteps.nn.read_only import REFUSAL, ReadOnly, read_only
from kernelsteps.nn.watched import unwatched, watched
from kernelsteps.ops.linear.api import checked_threshold, linear
from kernelsteps.ops.linear.w4a16_ladder import MMA
from kernelsteps.primitives.floats import FLOAT_TYPES
from kernelsteps.quant import encodings
from kernelsteps.quant.tensor import QuantizedTensor, dequantize, is_filled_late, quantize
from kernelsteps.runtime import backends, dtypes

_NAME = "QuantizedLinear"
_settling = threading.Lock()
_writing_back = threading.Lock()  # a loader may fill a layer's entries from several threads


class QuantizedLinear(nn.Linear):
    """`torch.nn.Linear` with frozen, quantized weights, run by `ks.linear`.

    The format is "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "mxfp4", "nf4", "fp4" or "int8".
    `block_size` and `nested` are those of `ks.quantize`, and `outlier_threshold` is that of
    `ks.linear`.

    `from_linear` makes one from a dense layer. The constructor makes one of zeros, to load a
    state_dict into. Gradients reach the input and the bias. It is a `Linear`, so that peft can put
    adapters on it, but a write to its `weight` raises: see `dequantize_model`.

    >>> import torch, kernelsteps as ks
    >>> layer = ks.nn.QuantizedLinear.from_linear(torch.nn.Linear(64, 3), "q8_0")
    >>> layer(torch.ones(5, 64)).shape
    torch.Size([5, 3])
    """

    _blocks: Tensor  # a buffer, so that torch moves it. It is repacked if `_prepared`
    bias: nn.Parameter | None  # type: ignore[assignment]
    outlier_threshold: float | None = None
    _awaits_input = False  # whether an input will decide the type. Until then `_dtype` is a guess
    _awaits_repacking = False  # whether `_blocks` may have been unfilled when it was unpickled
    _captured = False  # whether a graph may hold `_blocks`, whose address and layout then stay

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
        nn.Module.__init__(self)  # Linear's own would make dense weights
        self._form = stored.weight_format(_NAME, format, block_size, nested)
        self.outlier_threshold = checked_threshold(_NAME, outlier_threshold, self.format)
        needed = self._form.row_multiple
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
        options: dict[str, Any] = blocks | {"outlier_threshold": outlier_threshold}
        made = cls(k, n, False, format, **options, device="meta", dtype=weight.dtype)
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
    def weight(self) -> Tensor:  # type: ignore[override]
        """A dense, read-only copy, made anew each time, for code that reads a Linear's weights."""
        if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
            return read_only(self._dense(self._dtype))
        with torch.inference_mode(False):  # or torch would not count the writes to it
            return read_only(self._dense(self._dtype))

    def _dense(self, dtype: torch.dtype) -> Tensor:
        if self._blocks.is_meta:
            return self._blocks.new_empty(self.quantized.shape, dtype=dtype)
        dense: Tensor = dequantize(self.quantized, dtype)
        return dense

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif not (isinstance(value, ReadOnly) and torch.equal(value, self.weight)):
            raise RuntimeError(REFUSAL)  # peft's `unload` assigns a layer its own weights

    def forward(self, input: Tensor) -> Tensor:
        """(..., in_features) to (..., out_features), in the input's type or that of autocast."""
        place = input.device.type
        autocasts = place != "meta" and torch.is_autocast_enabled(place)
        if autocasts:
            input = input.to(torch.get_autocast_dtype(place))
        if not torch.compiler.is_compiling():
            if _is_capturing(input):
                self._captured = True
            # Under autocast even the uncast input may have its type from an earlier layer's cast.
            if self._awaits_input and not autocasts and dtypes.of(input.dtype) in FLOAT_TYPES:
                self._settle(input.dtype)
            elif self._awaits_repacking:
                self._settle(None)
        bias = None if self.bias is None else self.bias.to(input.dtype)
        result: Tensor = linear(
            input, self.quantized, bias, outlier_threshold=self.outlier_threshold
        )
        return result

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, format={self.format}"

    def _settle(self, dtype: torch.dtype | None) -> None:
        """Take this type, if one is given, and the layout that suits the layer's type."""
        if torch._C._len_torch_dispatch_stack():
            return  # a tracer would record the repacking
        with _settling:
            if not self._captured:
                self._take(self.quantized, dtype)
                if self._blocks.is_cuda:  # the next call may be on another stream
                    torch.cuda.current_stream(self._blocks.device).synchronize()
            if dtype is not None:
                self._dtype, self._awaits_input = dtype, False
            self._awaits_repacking = False

    def _take(self, weights: QuantizedTensor, dtype: torch.dtype | None = None) -> None:
        """Keep these weights, in the layout that a graph expects, or else in the fastest one."""
        likely = torch.float16 if self._awaits_input else self._dtype
        if self._captured:
            repacks = self._prepared
        else:
            repacks = (
                not weights._form.refuses_tiles(weights.shape)
                and not weights._storage.is_meta
                and not MMA.refuses(dtypes.of(dtype or likely), backends.card())
            )
        # A tensor that was made in inference mode could not be saved for a backward pass.
        with torch.inference_mode(False):
            blocks = weights.prepare()._storage if repacks else weights._portable()
            self._blocks = blocks.clone() if blocks.is_inference() else blocks
        self._form, self._prepared = weights._form, repacks

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedLinear":
        """Every change of device or type comes through here."""
        before, dtype = self._blocks, fn(self._blocks.new_empty(0, dtype=self._dtype)).dtype
        converts = dtype != self._dtype and not self._awaits_input
        if self._awaits_input:  # unless `fn` sets a type, and so does not keep float64
            probe = self._blocks.new_empty(0, dtype=torch.float64)
            self._awaits_input = fn(probe).dtype == torch.float64
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if converts or self._blocks is not before:  # which ends a dense layer's graphs too
            self._captured = False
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
        """A write to an entry reaches the layer, as in a dense one, though most are copies."""
        with torch.inference_mode(False):  # or torch would not count the writes
            for key, entry in stored.entries("weight", self.quantized).items():
                write_back = functools.partial(_write_back, weakref.ref(self), key, entry)
                is_copy = entry is not self._blocks and not self._blocks.is_meta
                destination[prefix + key] = watched(entry, write_back) if is_copy else entry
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
        state_dict = {name: unwatched(value) for name, value in state_dict.items()}
        weights = stored.read(state_dict, key, self.quantized) if key in state_dict else None
        if weights is None:
            missing_keys.append(key)
        elif isinstance(weights, str):
            error_msgs.append(weights)
            return
        assigns = local_metadata.get("assign_to_params_buffers", False)
        moves = weights and weights._form.blocking != self._form.blocking
        if moves and self._captured and not assigns:
            error_msgs.append(
                f"{key} has another block size or nesting than the layer, so a graph that "
                "holds the layer would miss it: load with assign=True, and capture anew"
            )
            return
        own, errors = stored.keys(key, self._form), len(error_msgs)
        rest = {name: value for name, value in state_dict.items() if name not in own}
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        if weights is None or len(error_msgs) > errors:
            return
        if assigns:  # torch then takes the stored type, but only a bias has one
            self._dtype = self._dtype if self.bias is None else self.bias.dtype
            self._awaits_input, self._captured = self.bias is None, False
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
        adapters.refuse_copy_for_training()
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        buffers = {**self._buffers, "_blocks": self.quantized._portable()}
        portable = {"_buffers": buffers, "_prepared": False, "_form": self._form.key}
        return state | portable | {"_captured": False, "_stored_version": stored.VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state.pop("_stored_version")) != stored.VERSION:
            raise ValueError(
                f"{_NAME}: the layer was pickled in version {version} of the format, but this "
                f"kernelsteps reads version {stored.VERSION}: upgrade it"
            )
        state["_form"] = encodings.from_key(state["_form"])
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._awaits_repacking = is_filled_late()
        if not self._awaits_repacking:
            self._take(self.quantized)


def _write_back(owner: "weakref.ref[QuantizedLinear]", key: str, entry: Tensor) -> None:
    """Load one entry of a state_dict into the layer that it came from, if that still exists."""
    layer = owner()
    if layer is None or layer._blocks.is_meta:
        return
    with _writing_back:
        entries = stored.entries("weight", layer.quantized) | {key: entry}
        layer.load_state_dict(entries, strict=False)


def _is_capturing(input: Tensor) -> bool:
    """Whether `torch.jit.trace` or a CUDA graph records this call."""
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return True
    return input.is_cuda and torch.cuda.is_current_stream_capturing()
