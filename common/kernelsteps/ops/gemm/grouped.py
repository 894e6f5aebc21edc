"""ks.grouped_gemm: its arguments."""

import contextlib
from collections.abc import Sequence
from typing import Any

from kernelsteps.ops.enums import Layout
from kernelsteps.ops.gemm import blocked, grouped_launch
from kernelsteps.ops.gemm import request as gemm_request
from kernelsteps.ops.gemm.blocked import Operand
from kernelsteps.ops.gemm.call import require_simulable
from kernelsteps.ops.gemm.product import Product
from kernelsteps.primitives.public import public_operator
from kernelsteps.primitives.rung import find
from kernelsteps.primitives.scalars import is_whole
from kernelsteps.runtime import backends, devices
from kernelsteps.runtime.arrays import Array, overlaps, require_output, require_together
from kernelsteps.runtime.call import calling
from kernelsteps.runtime.views import MAX_EXTENT

_ME = "grouped_gemm"


@public_operator()
def grouped_gemm(
    problem_shapes: Sequence[Sequence[int]],
    A_list: Sequence[Any],
    B_list: Sequence[Any],
    C_list: Sequence[Any] | None = None,
    *,
    layout_a: Layout | None = None,
    layout_b: Layout | None = None,
    layout_c: Layout | None = None,
    dtype: object = None,
    device_id: int | None = None,
    stream: object = None,
    kernel: str | None = None,
) -> list[Any]:
    """A @ B for each pair, in one launch. `problem_shapes` has each product's (M, N, K).

    All have one type, and results go into `C_list` if it is given. Types and layouts are those of
    `gemm`. `kernel` forces one of `rungs("grouped_gemm")`.

    >>> import numpy as np, kernelsteps as ks
    >>> A, B = [np.ones((m, 3), np.float16) for m in (1, 2)], [np.ones((3, 1), np.float16)] * 2
    >>> [C.tolist() for C in ks.grouped_gemm([(1, 1, 3), (2, 1, 3)], A, B)]
    [[[3.0]], [[3.0], [3.0]]]
    """
    shapes = [_shape(i, shape) for i, shape in enumerate(_listed("problem_shapes", problem_shapes))]
    a_list = _operands("A_list", A_list, [(m, k) for m, _, k in shapes])
    b_list = _operands("B_list", B_list, [(k, n) for _, n, k in shapes])
    c_list = [] if C_list is None else _operands("C_list", C_list, [s[:2] for s in shapes])
    layouts = gemm_request.checked_layouts(_ME, (layout_a, layout_b, layout_c))
    forced = None if kernel is None else find(_ME, kernel, grouped_launch.LADDER)
    if not shapes:
        devices.chosen(_ME, device_id)
        return []

    read, written = [x.array for x in a_list + b_list], [c.array for c in c_list]
    require_together(_ME, *read, *written)
    for other in a_list + b_list:
        element = gemm_request.element_type(_ME, a_list[0], other)
    output = gemm_request.result_type(_ME, element, dtype, None)
    for c, (m, n, _) in zip(c_list, shapes, strict=False):
        output = gemm_request.result_type(_ME, element, dtype, c.dtype, c.array.name)
        if output != c_list[0].dtype:
            raise TypeError(
                f"{_ME}: C_list[0] is {c_list[0].dtype} and {c.array.name} is {output}, but they "
                "must have one type"
            )
        blocked.require_result(_ME, c, (m, n), layouts[2])
    _require_apart(written, read)
    if backends.backend() == "sim":
        require_simulable(_ME, element, (sum(m * n * k for m, n, k in shapes),), 1)

    with calling(_ME, read + written, written, stream, device_id=device_id) as call:
        results = c_list or [blocked.new_result(call, s[:2], output, layouts[2]) for s in shapes]
        with contextlib.ExitStack() as stack:
            products = [
                Product(
                    a.read(call, layouts[0]),
                    b.read(call, layouts[1]).transposed(),
                    stack.enter_context(c.writing(call)),
                )
                for a, b, c in zip(a_list, b_list, results, strict=True)
            ]
            grouped_launch.run(call, products, forced)
    return [c.value for c in results] if C_list is None else list(C_list)


def _listed(name: str, given: Any) -> list[Any]:
    try:
        return list(given) if len(given) else []
    except TypeError:
        raise TypeError(
            f"{_ME}: {name} is of type {type(given).__name__}, but must be a list"
        ) from None


def _shape(index: int, given: Any) -> tuple[int, ...]:
    sizes = _listed(f"problem_shapes[{index}]", given)
    if len(sizes) == 3 and all(is_whole(n) and 0 <= n <= MAX_EXTENT for n in sizes):
        return tuple(map(int, sizes))
    raise ValueError(f"{_ME}: problem_shapes[{index}] is {given!r}, but must be (M, N, K)")


def _operands(name: str, given: Any, shapes: Sequence[tuple[int, ...]]) -> list[Operand]:
    values = _listed(name, given)
    if len(values) != len(shapes):
        raise ValueError(
            f"{_ME}: {name} has length {len(values)} and problem_shapes {len(shapes)}, but they "
            "must be equal"
        )
    operands = [blocked.operand(_ME, f"{name}[{i}]", value) for i, value in enumerate(values)]
    for index, (one, shape) in enumerate(zip(operands, shapes, strict=True)):
        if one.shape != shape:
            raise ValueError(
                f"{_ME}: {one.array.name} is {one.shape}, but problem_shapes[{index}] makes it "
                f"{shape}"
            )
    return operands


def _require_apart(written: Sequence[Array], read: Sequence[Array]) -> None:
    """No result may overlap another, or any input. Only neighbours in memory are compared."""
    outputs = set(written)
    for group in overlaps([*written, *read]) if written else ():
        for output in filter(outputs.__contains__, group.arrays):
            require_output(_ME, output, *(other for other in group.arrays if other is not output))
