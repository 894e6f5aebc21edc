"""The other GEMM functions. Each only describes a product, for the one dispatcher to run."""

from typing import Any

from kernelsteps.ops.enums import Architecture, Layout
from kernelsteps.ops.gemm import blocked, fakes
from kernelsteps.ops.gemm.call import compute
from kernelsteps.ops.gemm.config import GemmConfig
from kernelsteps.ops.gemm.request import GemmRequest
from kernelsteps.primitives.fakes import require
from kernelsteps.primitives.public import public_operator
from kernelsteps.primitives.scalars import flag, whole


@public_operator(fakes.product, output="C")
def optimized_gemm(
    A: Any,
    B: Any,
    C: Any = None,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    trans_a: bool = False,
    trans_b: bool = False,
    layout_a: Layout | None = None,
    layout_b: Layout | None = None,
    layout_c: Layout | None = None,
    arch: Architecture | None = None,
    enable_padding: bool = True,
    enable_preload: bool = True,
    dtype: object = None,
    device_id: int | None = None,
    stream: object = None,
    kernel: str | None = None,
) -> Any:
    """`gemm`, with a say in the kernel. With nothing said, it is `gemm`.

    `arch` keeps to the rungs of that generation of cards. Without `enable_padding`, an array whose
    rows are not aligned is read where it lies, by a slower kernel, and not copied for a fast one.
    Without `enable_preload`, the rung has no pipeline.

    >>> import numpy as np, kernelsteps as ks
    >>> A = np.ones((3, 5), np.float16)
    >>> ks.optimized_gemm(A, A.T, arch=ks.Architecture.SM75, enable_padding=False)[0].tolist()
    [5.0, 5.0, 5.0]
    """
    me = "optimized_gemm"
    pads = flag(me, "enable_padding", enable_padding)
    preloads = flag(me, "enable_preload", enable_preload)
    config = None if pads and preloads else GemmConfig(enable_padding=pads, enable_preload=preloads)
    layouts = layout_a, layout_b, layout_c
    options = alpha, beta, trans_a, trans_b, layouts, dtype, kernel, device_id
    return compute(GemmRequest(me, *options, arch=arch, config=config), (A, B), C, stream)


@public_operator(fakes.product, output="C")
def splitk_gemm(
    A: Any,
    B: Any,
    C: Any = None,
    *,
    split_k: int = 1,
    alpha: float = 1.0,
    beta: float = 0.0,
    trans_a: bool = False,
    trans_b: bool = False,
    layout_a: Layout | None = None,
    layout_b: Layout | None = None,
    layout_c: Layout | None = None,
    dtype: object = None,
    device_id: int | None = None,
    stream: object = None,
    kernel: str | None = None,
) -> Any:
    """`gemm`, with K divided among up to `split_k` blocks for each tile of C.

    The parts' sums are kept as float32 or int32, and added in order, so every run gives the same
    bits. `gemm` splits K by itself where it pays.

    >>> import numpy as np, kernelsteps as ks
    >>> A = np.ones((2, 1024), np.float16)
    >>> ks.splitk_gemm(A, A.T, split_k=4).tolist()
    [[1024.0, 1024.0], [1024.0, 1024.0]]
    """
    config = GemmConfig(split_k=whole("splitk_gemm", "split_k", split_k, 1, 65535))
    layouts = layout_a, layout_b, layout_c
    options = alpha, beta, trans_a, trans_b, layouts, dtype, kernel, device_id
    return compute(GemmRequest("splitk_gemm", *options, config=config), (A, B), C, stream)


@public_operator(fakes.product, output="C")
def gemm_with_bias(
    A: Any,
    B: Any,
    bias: Any,
    C: Any = None,
    *,
    bias_axis: int = 1,
    activation: str = "none",
    alpha: float = 1.0,
    beta: float = 0.0,
    trans_a: bool = False,
    trans_b: bool = False,
    layout_a: Layout | None = None,
    layout_b: Layout | None = None,
    layout_c: Layout | None = None,
    dtype: object = None,
    device_id: int | None = None,
    stream: object = None,
    kernel: str | None = None,
) -> Any:
    """`gemm` plus `bias`, which is added before the sums are rounded, and then any `activation`.

    A bias of one axis has N elements, or M with `bias_axis=0`. Any other broadcasts to the result.

    >>> import numpy as np, kernelsteps as ks
    >>> A = np.ones((2, 8), np.float16)
    >>> ks.gemm_with_bias(A, A.T, np.float16([0, 10])).tolist()
    [[8.0, 18.0], [8.0, 18.0]]
    """
    layouts = layout_a, layout_b, layout_c
    options = alpha, beta, trans_a, trans_b, layouts, dtype, kernel, device_id
    request = GemmRequest("gemm_with_bias", *options, activation=activation, bias_axis=bias_axis)
    return compute(request, (A, B, bias), C, stream)


@public_operator(fakes.product, output="C")
def gemm_with_activation(
    A: Any,
    B: Any,
    C: Any = None,
    *,
    activation: str = "none",
    alpha: float = 1.0,
    beta: float = 0.0,
    trans_a: bool = False,
    trans_b: bool = False,
    layout_a: Layout | None = None,
    layout_b: Layout | None = None,
    layout_c: Layout | None = None,
    dtype: object = None,
    device_id: int | None = None,
    stream: object = None,
    kernel: str | None = None,
) -> Any:
    """activation(alpha * op(A) @ op(B) + beta * C), before the sums are rounded.

    `activation` is "none", "relu", "gelu" (the exact one) or "swish", which is also called SiLU.

    >>> import numpy as np, kernelsteps as ks
    >>> A, B = np.float32([[1], [-1]]), np.float32([[3]])
    >>> ks.gemm_with_activation(A, B, activation="relu").tolist()
    [[3.0], [0.0]]
    """
    layouts = layout_a, layout_b, layout_c
    options = alpha, beta, trans_a, trans_b, layouts, dtype, kernel, device_id
    request = GemmRequest("gemm_with_activation", *options, activation=activation)
    return compute(request, (A, B), C, stream)


def _fake_gemv(A: Any, x: Any, trans: bool, **given: Any) -> Any:
    require(A.ndim == 2 and x.ndim == 1)
    rows, cols = (A.mT if trans else A).shape
    require(cols == x.shape[0])
    return A.new_empty(rows, dtype=fakes.result_type(A.dtype, given["dtype"]))


@public_operator(_fake_gemv, output="y")
def gemv(
    A: Any,
    x: Any,
    y: Any = None,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    trans: bool = False,
    layout_a: Layout | None = None,
    dtype: object = None,
    device_id: int | None = None,
    stream: object = None,
    kernel: str | None = None,
) -> Any:
    """alpha * op(A) @ x + beta * y, for a matrix and vectors, written into y if it is given.

    Types and options are those of `gemm`. `kernel` may also be one of `rungs("gemv")`.

    >>> import numpy as np, kernelsteps as ks
    >>> A, x = np.float32([[1, 2], [3, 4]]), np.float32([1, 10])
    >>> ks.gemv(A, x).tolist(), ks.gemv(A, x, trans=True).tolist()
    ([21.0, 43.0], [31.0, 42.0])
    """
    shape = tuple(getattr(A, "shape", ()))
    if len(shape) != 2:
        blocked.operand("gemv", "A", A)  # which may not be an array at all
        raise ValueError(f"gemv: A is {shape}, but must have two axes")
    rows, cols = reversed(shape) if flag("gemv", "trans", trans) else shape
    column = _column("x", x, cols, shape)
    result = None if y is None else _column("y", y, rows, shape)
    options = alpha, beta, trans, False, (layout_a, None, None), dtype, kernel, device_id
    request = GemmRequest("gemv", *options, names=("A", "x", "y"))
    product = compute(request, (A, column), result, stream)
    return product[:, 0] if y is None else y


def _column(name: str, vector: Any, length: int, matrix: tuple[int, ...]) -> Any:
    if getattr(vector, "shape", None) != (length,):
        shape = blocked.operand("gemv", name, vector).shape
        raise ValueError(f"gemv: {name} is {shape} and A is {matrix}, but it must be ({length},)")
    return vector[:, None]
