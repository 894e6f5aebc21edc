"""The shapes, types and strides of products, for torch's tracers."""

from collections.abc import Sequence
from typing import Any

from kernelsteps.ops.enums import Layout
from kernelsteps.primitives.fakes import broadcast, require, torch_type


def result_type(element: Any, asked: Any) -> Any:
    """The torch type of a product of such elements."""
    if not element.is_floating_point:
        return asked or torch_type("int32")
    return asked or (element if element.itemsize > 1 else torch_type("bfloat16"))


def matrices(like: Any, shape: Sequence[int], dtype: Any, layout: str | None) -> Any:
    """An empty tensor in this layout, on the device of `like`."""
    if layout == Layout.COLUMN_MAJOR:
        return like.new_empty((*shape[:-2], shape[-1], shape[-2]), dtype=dtype).mT
    return like.new_empty(shape, dtype=dtype)


def product(A: Any, B: Any, trans_a: bool, trans_b: bool, **given: Any) -> Any:
    """The fake of `gemm` and its kin."""
    require(A.ndim >= 2 and B.ndim >= 2)
    left, right = (A.mT if trans_a else A).shape, (B.mT if trans_b else B).shape
    require(left[-1] == right[-2])
    shape = *broadcast(left[:-2], right[:-2]), left[-2], right[-1]
    return matrices(A, shape, result_type(A.dtype, given["dtype"]), given.get("layout_c"))
