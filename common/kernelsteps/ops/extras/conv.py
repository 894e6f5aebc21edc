"""ks.conv2d: its arguments, and its launches."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from kernelsteps.ops.gemm import fakes, other_kernels
from kernelsteps.ops.gemm import request as gemm_request
from kernelsteps.ops.gemm import tilings as gemm_tilings
from kernelsteps.ops.gemm.blocked import Operand
from kernelsteps.ops.gemm.call import require_simulable
from kernelsteps.ops.gemm.ladder import SUM_TYPES
from kernelsteps.ops.gemm.other_kernels import EVERY_TYPE
from kernelsteps.ops.gemm.tilings import TilingProblem
from kernelsteps.primitives.copy import converted, copy
from kernelsteps.primitives.fakes import require
from kernelsteps.primitives.public import public_operator
from kernelsteps.primitives.rung import Rung, find
from kernelsteps.primitives.scalars import whole
from kernelsteps.runtime import backends
from kernelsteps.runtime.arrays import describe, require_output, require_together
from kernelsteps.runtime.call import MAX_GRID, Call, calling
from kernelsteps.runtime.structs import Struct
from kernelsteps.runtime.views import MAX_EXTENT, View, collapse

_ME, _EXTRAS = "conv2d", "step3_tensor_core/extras"
_MOST_STEP = 2**15  # for a stride, a padding or a dilation, so that coordinates fit an int


class ConvAxis(NamedTuple):
    """As in the kernel."""

    inputs: int
    outputs: int
    taps: int
    stride: int
    padding: int
    dilation: int


_AXIS = Struct("Axis", dict.fromkeys(ConvAxis._fields, "int32"))
_IMAGES = Struct(
    "Images",
    {
        "data": "pointer",
        "image_stride channel_stride row_stride col_stride": "int64",
        "images groups channels rows cols": "uint32",
    },
)
_CONVOLUTION = Struct(
    "Convolution",
    {
        "input weights bias result": "pointer",
        "image_stride filter_stride pixel_stride": "int64",
        "images groups filters chunks": "int32",
        "down across": _AXIS,
    },
)
CHANNELS_LAST = Rung(
    f"{_EXTRAS}/2_channels_last.cu",
    "a pixel's channels side by side",
    types=EVERY_TYPE,
    structs=(_IMAGES,),
    dependent=True,
)
CONV2D = Rung(
    f"{_EXTRAS}/3_conv2d.cu",
    "an implicit GEMM",
    types=EVERY_TYPE,
    shared_bytes="sizeof(Shared)",
    structs=(_CONVOLUTION,),
    dependent=True,
)


def _fake(input: Any, weight: Any, **given: Any) -> Any:
    require(input.ndim == weight.ndim == 4 and input.shape[1] == weight.shape[1] * given["groups"])
    shape = [input.shape[0], weight.shape[0]]
    axes = input.shape[2:], weight.shape[2:], given["stride"], given["padding"], given["dilation"]
    for pixels, taps, stride, padding, dilation in zip(*axes, strict=True):
        room = pixels + 2 * padding - dilation * (taps - 1) - 1
        require(room >= 0 and stride >= 1)
        shape.append(room // stride + 1)
    return input.new_empty(shape, dtype=fakes.result_type(input.dtype, given["dtype"]))


@public_operator(_fake, output="output")
def conv2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    output: Any = None,
    *,
    stride: int | Sequence[int] = (1, 1),
    padding: int | Sequence[int] = (0, 0),
    dilation: int | Sequence[int] = (1, 1),
    groups: int = 1,
    dtype: object = None,
    device_id: int | None = None,
    stream: object = None,
    kernel: str | None = None,
) -> Any:
    """torch's conv2d, written into `output` if it is given, and returned.

    `input` is (N, C, H, W), `weight` is (filters, C / groups, rows, columns), and `bias` has an
    element for each filter. They may have any strides, and those of torch's channels_last save a
    copy. Types are those of `gemm`.

    >>> import numpy as np, kernelsteps as ks
    >>> image, box = np.ones((1, 1, 2, 3), np.float16), np.ones((1, 1, 3, 3), np.float16)
    >>> ks.conv2d(image, box, padding=1)[0, 0].tolist()
    [[4.0, 6.0, 4.0], [4.0, 6.0, 4.0]]
    """
    x, w = describe(_ME, "input", input), describe(_ME, "weight", weight)
    offsets = [] if bias is None else [describe(_ME, "bias", bias)]
    written = [] if output is None else [describe(_ME, "output", output)]
    require_together(_ME, x, w, *offsets, *written)
    element = gemm_request.element_type(_ME, *(Operand(one, one.view.shape) for one in (x, w)))
    of_output = written[0].view.dtype if written else None
    result_type = gemm_request.result_type(_ME, element, dtype, of_output, "output")
    groups = whole(_ME, "groups", groups, 1, MAX_GRID[2])
    _require_channels(x.view.shape, w.view.shape, groups)
    axes = _axes(x.view.shape, w.view.shape, stride, padding, dilation)
    shape = x.view.shape[0], w.view.shape[0], axes[0].outputs, axes[1].outputs
    _require_countable(x.view, w.view, axes, groups)
    for one in offsets:
        gemm_request.require_bias_type(_ME, one.view.dtype, element)
        if one.view.shape != shape[1:2]:
            raise ValueError(f"{_ME}: bias is {one.view.shape}, but must be {shape[1:2]}")
    for one in written:
        if one.view.shape != shape:
            raise ValueError(f"{_ME}: output is {one.view.shape}, but the result is {shape}")
        require_output(_ME, one, x, w, *offsets)
    if kernel is not None:
        find(_ME, kernel, [CONV2D])
    if backends.backend() == "sim":
        require_simulable(_ME, element, shape, math.prod(w.view.shape[1:]))

    with calling(_ME, [x, w, *offsets, *written], written, stream, device_id=device_id) as call:
        result = written[0] if written else call.new(shape, result_type)
        if result.view.size:
            added = call.view(offsets[0]) if offsets else None
            _run(call, call.view(x), call.view(w), added, call.view(result), axes, groups)
    return result.owner


def _require_channels(x: tuple[int, ...], w: tuple[int, ...], groups: int) -> None:
    both = f"{_ME}: input is {x} and weight is {w}"
    if len(x) != 4 or len(w) != 4:
        raise ValueError(f"{both}, but each must have four axes")
    if x[1] % groups or w[0] % groups:
        raise ValueError(
            f"{_ME}: groups is {groups}, but must divide the {x[1]} channels and the {w[0]} filters"
        )
    if w[1] * groups != x[1]:
        raise ValueError(f"{both}, but with groups={groups} weight needs {x[1] // groups} channels")
    if not all(w[1:]):
        raise ValueError(f"{both}, but a filter may not be empty")


def _pair(name: str, given: object, least: int) -> list[int]:
    values = list(given) if isinstance(given, tuple | list) else [given, given]
    if len(values) != 2:
        raise ValueError(f"{_ME}: {name} is {given!r}, but must be one number, or two")
    return [whole(_ME, name, value, least, _MOST_STEP) for value in values]


def _axes(
    x: tuple[int, ...], w: tuple[int, ...], stride: object, padding: object, dilation: object
) -> list[ConvAxis]:
    steps = _pair("stride", stride, 1), _pair("padding", padding, 0), _pair("dilation", dilation, 1)
    axes = []
    for inputs, taps, step, margin, spread in zip(x[2:], w[2:], *steps, strict=True):
        reach, room = spread * (taps - 1) + 1, inputs + 2 * margin
        if reach > room:
            raise ValueError(
                f"{_ME}: input is {x} and weight is {w}, but a filter reaches over {reach} pixels, "
                f"and with its padding the image has {room}"
            )
        axes.append(ConvAxis(inputs, (room - reach) // step + 1, taps, step, margin, spread))
    return axes


def _padded(channels: int, view: View) -> int:
    unit = 16 // view.dtype.size
    return -(-channels // unit) * unit


def _require_countable(x: View, w: View, axes: Sequence[ConvAxis], groups: int) -> None:
    """The kernels count pixels, chunks and K in 32 bits."""
    pixels = x.shape[0] * math.prod(axis.inputs + 2 * axis.padding for axis in axes)
    channels = _padded(w.shape[1], w)
    chunks = pixels * groups * (channels * w.dtype.size // 16 + 1)
    if max(chunks, w.shape[0] * channels * math.prod(w.shape[2:])) > MAX_EXTENT:
        raise ValueError(
            f"{_ME}: input is {x.shape} and weight is {w.shape}, which is too large: split it"
        )


def _channels_last(call: Call, x: View, groups: int) -> View:
    """As images x rows x cols x groups x padded channels."""
    images, all_channels, rows, cols = x.shape
    channels, order = all_channels // groups, (0, 2, 3, 1)
    turned = x._replace(
        shape=tuple(x.shape[i] for i in order), strides=tuple(x.strides[i] for i in order)
    )
    if channels == _padded(channels, x) and turned.is_contiguous and x.pointer % 16 == 0:
        return turned
    result = call.scratch((images, rows, cols, groups, _padded(channels, x)), x.dtype)
    source = _IMAGES.pack(x.pointer, *x.strides, images, groups, channels, rows, cols)
    pairs = -(-result.shape[-1] * x.dtype.size // 32)
    chunks = 2 * pairs * math.prod(result.shape[:-1])
    call.kernel(CHANNELS_LAST, ELEMENT=x.dtype).launch_over(chunks, source, result)
    return result


def _run(
    call: Call, x: View, w: View, bias: View | None, y: View, axes: Sequence[ConvAxis], groups: int
) -> None:
    dtype, images, filters = x.dtype, y.shape[0], y.shape[1] // groups
    pixel_steps = collapse(View(0, y.shape[2:], y.strides[2:], y.dtype))[0].strides or (1,)
    result = y if len(pixel_steps) == 1 else call.scratch(y.shape, y.dtype)
    pixel_stride = pixel_steps[0] if result is y else 1
    if bias:
        bias = converted(call, bias, y.dtype if bias.dtype == y.dtype else SUM_TYPES[dtype])
    weights, pixels = _channels_last(call, w, 1), _channels_last(call, x, groups)

    count = images * math.prod(y.shape[2:])
    rung = other_kernels.tunable(dtype, call.card)
    hopper = call.card.sm == 90 and other_kernels.has_mma(dtype, call.card)
    tilings = gemm_tilings.WGMMA if hopper else rung.tilings
    tiling = gemm_tilings.best(tilings, TilingProblem(groups, filters, count, 0, True), call.card)
    options = rung.options(dtype, y.dtype, tiling=tiling)
    kernel = call.kernel(CONV2D, *options, OFFSET=(bias or y).dtype)
    pointers = pixels.pointer, weights.pointer, bias.pointer if bias else 0, result.pointer
    sizes = images, groups, filters, _padded(w.shape[1], w) * dtype.size // 16
    down, across = (_AXIS.pack(*axis) for axis in axes)
    problem = _CONVOLUTION.pack(*pointers, *result.strides[:2], pixel_stride, *sizes, down, across)
    kernel.launch((-(-count // tiling.n), -(-filters // tiling.m), groups), problem)
    if result is not y:
        copy(call, result, y)
