"""ks.gemm and ks.matmul, and the plain reference that they must agree with."""

from typing import TYPE_CHECKING, Any

from kernelsteps.ops.enums import Layout
from kernelsteps.ops.gemm import fakes
from kernelsteps.ops.gemm.call import compute
from kernelsteps.ops.gemm.request import GemmRequest
from kernelsteps.primitives.public import public_operator

if TYPE_CHECKING:
    from torch import Tensor


@public_operator(fakes.product, output="C")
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
    layout_a: Layout | None = None,
    layout_b: Layout | None = None,
    layout_c: Layout | None = None,
    device_id: int | None = None,
) -> Any:
    """alpha * op(A) @ op(B) + beta * C, written into C if it is given, and returned.

    op(A) is (..., M, K) and op(B) is (..., K, N), where op swaps the last two axes if `trans_a` or
    `trans_b` says so. Leading axes broadcast. The arrays are NumPy, torch or CuPy, with any
    strides, and the result is of the same kind, on the same device. As in BLAS, C is not read
    if beta is 0, and neither are A and B if alpha is 0.

    A and B have one type, any of `DataType`. Floats are summed in float32, or float64, and rounded
    once: to their own type, or from fp8 to bfloat16, unless `dtype` or C says otherwise. Integers
    give int32, and their alpha and beta must be whole numbers.

    `layout_a` and `layout_b` name the storage that the kernel is to read, and `layout_c` is that of
    the result. None of them changes a shape or a value.

    `kernel` forces one of `rungs("gemm")`, and `stages` (2, 3 or 4) sets a pipeline's depth. Work
    goes on `stream`, or on the current stream of the arrays' library. Host arrays go to the GPU
    `device_id`, or to the current one.

    >>> import numpy as np, kernelsteps as ks
    >>> A, C = np.float32([[1, 2], [3, 4]]), np.ones((2, 2), np.float32)
    >>> ks.gemm(A, A, C, alpha=2.0, beta=1.0).tolist()
    [[15.0, 21.0], [31.0, 45.0]]
    """
    layouts = layout_a, layout_b, layout_c
    options = alpha, beta, trans_a, trans_b, layouts, dtype, kernel, device_id, stages
    return compute(GemmRequest("gemm", *options), (A, B), C, stream)


@public_operator(fakes.product)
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
    layout_a: Layout | None = None,
    layout_b: Layout | None = None,
    layout_c: Layout | None = None,
    device_id: int | None = None,
) -> Any:
    """op(A) @ op(B) as a new array. Shapes, types and options are those of `gemm`.

    >>> import numpy as np, kernelsteps as ks
    >>> x, weights = np.ones((3, 8), np.float16), np.ones((5, 8), np.float16)
    >>> ks.matmul(x, weights, trans_b=True).shape
    (3, 5)
    """
    layouts = layout_a, layout_b, layout_c
    options = 1, 0, trans_a, trans_b, layouts, dtype, kernel, device_id, stages
    return compute(GemmRequest("matmul", *options), (A, B), None, stream)


def reference(
    A: "Tensor", B: "Tensor", C: "Tensor | None" = None, alpha: float = 1.0, beta: float = 0.0
) -> "Tensor":
    """The same in plain PyTorch, in float64. Nothing but the checker calls it."""
    product = alpha * (A.double() @ B.double())
    return product if C is None or beta == 0 else product + beta * C.double()
