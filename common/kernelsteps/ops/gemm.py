"""ks.gemm and ks.matmul: their arguments, and the plain reference that they must agree with."""

import math
import numbers
from typing import TYPE_CHECKING, Any

import numpy as np

from kernelsteps.ops import gemm_ladder, gemm_launch
from kernelsteps.ops.gemm_ladder import DEPTHS, SUM_TYPES, GemmRung
from kernelsteps.ops.scalars import number
from kernelsteps.runtime import backends, dtypes, simulator
from kernelsteps.runtime.arrays import Array, describe, require_output, require_together
from kernelsteps.runtime.call import calling
from kernelsteps.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, INT32, DType

if TYPE_CHECKING:
    from torch import Tensor


def gemm(
    A: Any,
    B: Any,
    C: Any = None,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    trans_a: bool = False,
    trans_b: bool = False,
    dtype: object = None,
    kernel: str | None = None,
    stages: int | None = None,
    stream: object = None,
) -> Any:
    """alpha * op(A) @ op(B) + beta * C, written into C if it is given, and returned.

    op(A) is (..., M, K) and op(B) is (..., K, N), where op swaps the last two axes if `trans_a` or
    `trans_b` says so. Leading axes broadcast. The arrays are NumPy, torch or CuPy, with any
    strides, and the result is of the same kind, on the same device. As in BLAS, C is not read
    if beta is 0, and neither are A and B if alpha is 0.

    A and B are both float32, float16, bfloat16 or int8. Floats are summed in float32 and rounded
    once, to their own type unless `dtype` or a float32 C says otherwise. int8 gives exact int32,
    and its alpha and beta must be whole numbers.

    `kernel` forces one of `rungs("gemm")`, and `stages` (2, 3 or 4) sets a pipeline's depth. Work
    goes on `stream`, or on the current stream of the arrays' library.

    >>> import numpy as np, kernelsteps as ks
    >>> A, C = np.float32([[1, 2], [3, 4]]), np.ones((2, 2), np.float32)
    >>> ks.gemm(A, A, C, alpha=2.0, beta=1.0).tolist()
    [[15.0, 21.0], [31.0, 45.0]]
    """
    return _gemm("gemm", A, B, C, alpha, beta, trans_a, trans_b, dtype, kernel, stages, stream)


def matmul(
    A: Any,
    B: Any,
    *,
    trans_a: bool = False,
    trans_b: bool = False,
    dtype: object = None,
    kernel: str | None = None,
    stages: int | None = None,
    stream: object = None,
) -> Any:
    """op(A) @ op(B) as a new array. Shapes, types and options are those of `gemm`.

    >>> import numpy as np, kernelsteps as ks
    >>> x, weights = np.ones((3, 8), np.float16), np.ones((5, 8), np.float16)
    >>> ks.matmul(x, weights, trans_b=True).shape
    (3, 5)
    """
    return _gemm("matmul", A, B, None, 1, 0, trans_a, trans_b, dtype, kernel, stages, stream)


def reference(
    A: "Tensor", B: "Tensor", C: "Tensor | None" = None, alpha: float = 1.0, beta: float = 0.0
) -> "Tensor":
    """The same in plain PyTorch, in float64. Nothing but the checker calls it."""
    product = alpha * (A.double() @ B.double())
    return product if C is None or beta == 0 else product + beta * C.double()


def _gemm(
    operator: str,
    A: Any,
    B: Any,
    C: Any,
    alpha: float,
    beta: float,
    trans_a: bool,
    trans_b: bool,
    dtype: object,
    kernel: str | None,
    stages: int | None,
    stream: object,
) -> Any:
    a, b = describe(operator, "A", A), describe(operator, "B", B)
    given = [] if C is None else [describe(operator, "C", C)]
    require_together(operator, a, b, *given)
    element = _element_type(operator, a, b)
    result_type = _result_type(operator, element, dtype, given[0].view.dtype if given else None)
    shape = _result_shape(operator, a, b, trans_a, trans_b)
    alpha = number(operator, "alpha", alpha, SUM_TYPES[element])
    beta = number(operator, "beta", beta, SUM_TYPES[element])
    forced = _forced_rung(operator, kernel, stages, element)
    if given:
        if given[0].view.shape != shape:
            raise ValueError(f"{operator}: C is {given[0].view.shape}, but the product is {shape}")
        require_output(operator, given[0], a, b)
    elif beta != 0:
        raise ValueError(f"{operator}: beta is {beta}, but there is no C for it to scale: pass one")
    if alpha != 0 and backends.backend() == "sim":
        require_simulable(operator, element, shape, a.view.shape[-2 if trans_a else -1])

    with calling(operator, [a, b, *given], given, stream) as call:
        rung = gemm_ladder.choose(operator, element, call.card, forced, stages is not None)
        c = given[0] if given else call.new(shape, result_type)
        left = call.view(a).transposed() if trans_a else call.view(a)
        right = call.view(b) if trans_b else call.view(b).transposed()
        left, right = (view.broadcast((*shape[:-2], *view.shape[-2:])) for view in (left, right))
        product = gemm_launch.Product(left, right, call.view(c), alpha, beta)
        gemm_launch.run(call, rung, product, stages)
    return c.owner


def require_simulable(operator: str, element: DType, shape: tuple[int, ...], k: int) -> None:
    """Refuse, before anything is copied, a product that no computer would simulate in time."""
    per_second = 5e8 if element == FLOAT32 else 1e10  # multiply-adds, a few times what one does
    settings, seconds = backends.settings(), math.prod(shape) * k / per_second
    if seconds > settings.max_seconds and not settings.rehearsal:
        what = f"{operator}: a {element} result of {shape} with K = {k}"
        raise simulator.too_slow(what, seconds, settings, "sizes of 512 or less")


def _element_type(operator: str, a: Array, b: Array) -> DType:
    element = a.view.dtype
    if b.view.dtype != element:
        raise TypeError(
            f"{operator}: A is {element} and B is {b.view.dtype}, but they must have one type: "
            "convert one of them"
        )
    if element not in SUM_TYPES:
        raise TypeError(
            f"{operator}: A and B are {element}, but must be {dtypes.listed(list(SUM_TYPES))}: "
            "convert them"
        )
    return element


def _result_type(operator: str, element: DType, dtype: object, of_c: DType | None) -> DType:
    usual = INT32 if element == INT8 else element
    if dtype is None:
        natural = list(dict.fromkeys([usual, SUM_TYPES[element]]))
        if of_c and of_c not in natural:
            raise TypeError(
                f"{operator}: C is {of_c}, but for {element} inputs it must be "
                f"{dtypes.listed(natural)}"
            )
        return of_c or usual

    asked = dtypes.parse(operator, dtype)
    possible = [INT32] if element == INT8 else [FLOAT32, FLOAT16, BFLOAT16]
    if asked not in possible:
        raise TypeError(
            f"{operator}: dtype is {asked}, but {element} inputs give {dtypes.listed(possible)}"
        )
    if of_c and of_c != asked:
        raise TypeError(f"{operator}: dtype is {asked} and C is {of_c}, but they must agree")
    return asked


def _result_shape(
    operator: str, a: Array, b: Array, trans_a: bool, trans_b: bool
) -> tuple[int, ...]:
    for array, name, flag in ((a, "trans_a", trans_a), (b, "trans_b", trans_b)):
        if not isinstance(flag, bool | np.bool_):  # BLAS's "N" would count as true
            raise TypeError(f"{operator}: {name} is {flag!r}, but must be True or False")
        if len(array.view.shape) < 2:
            raise ValueError(
                f"{operator}: {array.name} is {array.view.shape}, but must have at least two axes: "
                "write a vector as x[None, :] or x[:, None]"
            )
        if max(array.view.shape[-2:]) > gemm_launch.MAX_EXTENT:
            raise ValueError(
                f"{operator}: {array.name} is {array.view.shape}, but a matrix has at most "
                f"{gemm_launch.MAX_EXTENT} rows or columns: split it"
            )
    left = (a.view.transposed() if trans_a else a.view).shape
    right = (b.view.transposed() if trans_b else b.view).shape
    both = f"{operator}: A is {a.view.shape} and B is {b.view.shape}"
    if left[-1] != right[-2]:
        a_axis = "rows (trans_a=True)" if trans_a else "columns"
        b_axis = "columns (trans_b=True)" if trans_b else "rows"
        raise ValueError(f"{both}, but A's {a_axis} must equal B's {b_axis}")
    try:
        return (*np.broadcast_shapes(left[:-2], right[:-2]), left[-2], right[-1])
    except ValueError:
        raise ValueError(f"{both}, but their leading axes must be equal, or broadcast") from None


def _forced_rung(
    operator: str, kernel: str | None, stages: int | None, element: DType
) -> GemmRung | None:
    if stages is not None and (not isinstance(stages, numbers.Integral) or stages not in DEPTHS):
        raise ValueError(f"{operator}: stages is {stages!r}, but must be 2, 3 or 4")
    if kernel is None:
        return None
    rung = gemm_ladder.named(operator, kernel)
    if reason := rung.refuses_type(element):
        raise TypeError(f"{operator}: {reason}. Convert the arrays, or leave `kernel` out")
    if stages is not None and not rung.pipelined:
        raise ValueError(
            f"{operator}: stages is {stages}, but {kernel} has no pipeline: leave it out"
        )
    return rung
