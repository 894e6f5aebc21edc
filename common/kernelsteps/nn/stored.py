"""How a quantized weight stands in a state_dict: ggml's bytes, and a header that describes them."""

import torch
from torch import Tensor

from kernelsteps.ops import formats
from kernelsteps.ops.formats import BLOCK_SIZE, Format

VERSION = 1
GGML_TYPES = {"q4_0": 2, "q4_1": 3, "q8_0": 8}  # the formats for weights, by ggml's numbers


def weight_format(operator: str, name: object) -> Format:
    """The format with this name."""
    if not isinstance(name, str) or name.lower() not in GGML_TYPES:
        raise ValueError(
            f"{operator}: format is {name!r}, but must be one of {', '.join(GGML_TYPES)}"
        )
    return formats.named(operator, name)


def data_shape(form: Format, n: int, k: int) -> tuple[int, int]:
    """Of the bytes of N x K weights."""
    return n, k // BLOCK_SIZE * form.block_bytes


def header(form: Format) -> Tensor:
    """The version and the format. It is a tensor, since safetensors stores nothing else."""
    return torch.tensor([VERSION, GGML_TYPES[form.name]], dtype=torch.int32, device="cpu")


def refusal(key: str, data: object, described: object, form: Format, n: int, k: int) -> str | None:
    """Why these bytes, with this header, are not N x K weights in this format, if they are not."""
    if not isinstance(data, Tensor) or data.dtype != torch.uint8:
        what = data.dtype if isinstance(data, Tensor) else f"of type {type(data).__name__}"
        return (
            f"{key} is {what}, but must be the torch.uint8 of {form.name}: load dense weights "
            "before the model is quantized"
        )
    if not isinstance(described, Tensor) or described.ndim != 1 or not len(described):
        return f"{key}_format is missing or damaged, so the format of {key} is unknown"
    version, *rest = described.tolist()
    if version != VERSION:
        return (
            f"{key} was stored in version {version} of the format, but this kernelsteps reads "
            f"version {VERSION}: upgrade it"
        )
    if rest != [GGML_TYPES[form.name]]:
        names = (name for name, number in GGML_TYPES.items() if rest == [number])
        return (
            f"{key} is in {next(names, 'an unknown format')}, but the layer is in {form.name}: "
            "quantize the model to the format that was stored"
        )
    if data.shape != (needed := data_shape(form, n, k)):
        return (
            f"{key} has {tuple(data.shape)} bytes, but the layer's {(n, k)} weights in "
            f"{form.name} take {needed}"
        )
    return None
