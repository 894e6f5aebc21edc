"""What a GEMM function was asked, besides its arrays, and the checks that all of them share."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from kernelsteps.ops import enums
from kernelsteps.ops.enums import Layout
from kernelsteps.ops.gemm import blocked
from kernelsteps.ops.gemm import dispatch as gemm_dispatch
from kernelsteps.ops.gemm.blocked import Operand
from kernelsteps.ops.gemm.config import GemmConfig
from kernelsteps.ops.gemm.dispatch import USUAL, DispatchOptions, KernelChoice
from kernelsteps.ops.gemm.ladder import DEPTHS, SUM_TYPES, usual_result
from kernelsteps.ops.gemm.other_kernels import ANY_SHAPE, FORCEABLE
from kernelsteps.ops.gemm.product import ACTIVATIONS, Product
from kernelsteps.primitives.rung import find
from kernelsteps.primitives.scalars import flag, number, whole
from kernelsteps.runtime import dtypes
from kernelsteps.runtime.arrays import Array
from kernelsteps.runtime.call import Call
from kernelsteps.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FP8, INT32, DType
from kernelsteps.runtime.views import View


class GemmRequest(NamedTuple):
    """The arguments as they came, unchecked. A pickled GemmOperation holds one."""

    operator: str
    alpha: Any = 1.0
    beta: Any = 0.0
    trans_a: Any = False
    trans_b: Any = False
    layouts: tuple[Any, Any, Any] = (None, None, None)
    dtype: Any = None
    kernel: Any = None
    device_id: Any = None
    stages: Any = None
    arch: Any = None
    config: Any = None
    activation: Any = "none"
    bias_axis: Any = 1
    names: tuple[str, str, str] = ("A", "B", "C")  # for messages


@dataclass(frozen=True)
class CheckedGemm:
    """A request that suits its arrays."""

    request: GemmRequest
    a: Operand
    b: Operand
    bias: Array | None
    shape: tuple[int, ...]  # of the result
    result_type: DType
    alpha: float
    beta: float
    layouts: Sequence[Layout | None]
    options: DispatchOptions

    def run(self, call: Call, result: View) -> KernelChoice:
        """Into strided matrices on the device, which hold C if beta is not 0."""
        request, batch = self.request, self.shape[:-2]
        a, b = self.a.read(call, self.layouts[0]), self.b.read(call, self.layouts[1])
        a, b = a.transposed() if request.trans_a else a, b if request.trans_b else b.transposed()
        a, b = (view.broadcast((*batch, *view.shape[-2:])) for view in (a, b))
        bias = None
        if self.bias:
            bias = _as_matrix(call.view(self.bias), request.bias_axis).broadcast(self.shape)
        product = Product(a, b, result, self.alpha, self.beta, None, bias, request.activation)
        return gemm_dispatch.run(request.operator, call, product, self.options)

    def run_into(self, call: Call, c: Operand) -> KernelChoice:
        """The same for an operand, in any layout."""
        with c.writing(call, read=self.beta != 0) as result:
            return self.run(call, result)


def check(
    request: GemmRequest, a: Operand, b: Operand, c: Operand | None, bias: Array | None
) -> CheckedGemm:
    """Raises ValueError or TypeError. It looks at shapes and types alone."""
    operator, name = request.operator, request.names[2]
    element = element_type(operator, a, b)
    output = result_type(operator, element, request.dtype, c.dtype if c else None, name)
    shape = _result_shape(request, a, b)
    alpha = number(operator, "alpha", request.alpha, SUM_TYPES[element])
    beta = number(operator, "beta", request.beta, SUM_TYPES[element])
    layouts = checked_layouts(operator, request.layouts)
    options = _options(request, element)
    _require_activation(request, element)
    if bias:
        _require_bias(request, bias.view, element, shape)
    if c:
        blocked.require_result(operator, c, shape, layouts[2])
    elif beta != 0:
        raise ValueError(
            f"{operator}: beta is {beta}, but there is no {name} for it to scale: pass one"
        )
    return CheckedGemm(request, a, b, bias, shape, output, alpha, beta, layouts, options)


def checked_layouts(operator: str, given: Sequence[object]) -> list[Layout | None]:
    """Of A, B and C. Any of them may be None."""
    named = zip(("layout_a", "layout_b", "layout_c"), given, strict=True)
    return [None if one is None else enums.layout(operator, name, one) for name, one in named]


def element_type(operator: str, a: Operand, b: Operand) -> DType:
    first, second = a.array.name, b.array.name
    if b.dtype != a.dtype:
        raise TypeError(
            f"{operator}: {first} is {a.dtype} and {second} is {b.dtype}, but they must have one "
            "type: convert one of them"
        )
    if a.dtype not in SUM_TYPES:
        raise TypeError(
            f"{operator}: {first} and {second} are {a.dtype}, but must be "
            f"{dtypes.listed(list(SUM_TYPES))}: convert them"
        )
    return a.dtype


def result_type(
    operator: str,
    element: DType,
    dtype: object,
    of_c: DType | None,
    name: str = "C",
    option: str = "dtype",
) -> DType:
    """From `dtype`, or else from the result that was passed in, or else the usual one."""
    usual, sums = usual_result(element), SUM_TYPES[element]
    possible = [FLOAT32, FLOAT16, BFLOAT16] if sums == FLOAT32 else [sums]
    if dtype is None:
        natural = possible if element in FP8 else list(dict.fromkeys([usual, sums]))
        if of_c and of_c not in natural:
            raise TypeError(
                f"{operator}: {name} is {of_c}, but for {element} inputs it must be "
                f"{dtypes.listed(natural)}"
            )
        return of_c or usual

    asked = dtypes.parse(operator, dtype)
    if asked not in possible:
        raise TypeError(
            f"{operator}: {option} is {asked}, but {element} inputs give {dtypes.listed(possible)}"
        )
    if of_c and of_c != asked:
        raise TypeError(f"{operator}: dtype is {asked} and {name} is {of_c}, but they must agree")
    return asked


def _result_shape(request: GemmRequest, a: Operand, b: Operand) -> tuple[int, ...]:
    operator = request.operator
    trans_a = flag(operator, "trans_a", request.trans_a)
    trans_b = flag(operator, "trans_b", request.trans_b)
    for matrices in (a, b):
        blocked.require_matrices(operator, matrices)
    m, k = reversed(a.shape[-2:]) if trans_a else a.shape[-2:]
    depth, n = reversed(b.shape[-2:]) if trans_b else b.shape[-2:]
    both = f"{operator}: A is {a.shape} and B is {b.shape}"
    if k != depth:
        a_axis = "rows (trans_a=True)" if trans_a else "columns"
        b_axis = "columns (trans_b=True)" if trans_b else "rows"
        raise ValueError(f"{both}, but A's {a_axis} must equal B's {b_axis}")
    try:
        return (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), m, n)
    except ValueError:
        raise ValueError(f"{both}, but their leading axes must be equal, or broadcast") from None


def _options(request: GemmRequest, element: DType) -> DispatchOptions:
    operator, stages, config = request.operator, request.stages, request.config
    if not isinstance(config, GemmConfig | None):
        raise TypeError(f"{operator}: config is {config!r}, but must be a ks.GemmConfig")
    if stages is not None:
        if not isinstance(stages, numbers.Integral) or int(stages) not in DEPTHS:
            raise ValueError(f"{operator}: stages is {stages!r}, but must be 2, 3 or 4")
        config = replace(config or USUAL, stages=int(stages))
    arch = enums.architecture(operator, request.arch)
    if request.kernel is None:
        return DispatchOptions(None, config, arch)

    rung = find(operator, request.kernel, FORCEABLE)
    if reason := rung.refuses_type(element):
        raise TypeError(f"{operator}: {reason}. Convert the arrays, or leave `kernel` out")
    if stages is not None and not rung.pipelined:
        reason = "chooses its own" if rung is ANY_SHAPE else "has no pipeline"
        raise ValueError(f"{operator}: stages is {stages}, but {rung.name} {reason}: leave it out")
    if config and replace(config, stages=None, split_k=None) != USUAL:
        raise ValueError(
            f"{operator}: kernel is {rung.name}, but enable_padding and enable_preload choose the "
            "kernel too: leave one or the other out"
        )
    return DispatchOptions(rung, config, arch)


def _require_activation(request: GemmRequest, element: DType) -> None:
    operator, activation = request.operator, request.activation
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise ValueError(
            f"{operator}: activation is {activation!r}, but must be one of {', '.join(ACTIVATIONS)}"
        )
    if SUM_TYPES[element] == INT32 and activation not in ("none", "relu"):
        raise TypeError(
            f"{operator}: activation is {activation!r}, but {element} inputs give integers: use "
            "'relu', or convert them"
        )


def _as_matrix(bias: View, axis: int) -> View:
    if len(bias.shape) == 1 and axis == 0:
        return bias._replace(shape=(*bias.shape, 1), strides=(*bias.strides, 0))
    return bias


def require_bias_type(operator: str, bias: DType, element: DType) -> None:
    """A float for floats, and for integers one that int32 holds."""
    integers = [dtype for dtype, sums in SUM_TYPES.items() if sums == INT32]
    possible = integers if element in integers else [FLOAT64, FLOAT32, FLOAT16, BFLOAT16]
    if bias not in possible:
        raise TypeError(
            f"{operator}: bias is {bias}, but for {element} inputs it must be "
            f"{dtypes.listed(possible)}"
        )


def _require_bias(request: GemmRequest, bias: View, element: DType, shape: tuple[int, ...]) -> None:
    operator = request.operator
    axis = whole(operator, "bias_axis", request.bias_axis, 0, 1)
    require_bias_type(operator, bias.dtype, element)
    if len(bias.shape) == 1 and bias.size != shape[axis - 2]:
        raise ValueError(
            f"{operator}: bias is {bias.shape} and the product is {shape}, but it must have "
            f"{shape[-1]} elements with bias_axis=1, or {shape[-2]} with bias_axis=0"
        )
    own = _as_matrix(bias, axis).shape
    pairs = zip(reversed(own), reversed(shape), strict=False)
    if len(own) > len(shape) or any(length not in (1, full) for length, full in pairs):
        raise ValueError(f"{operator}: bias is {bias.shape}, which does not broadcast to {shape}")
