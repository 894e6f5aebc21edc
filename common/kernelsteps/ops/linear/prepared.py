"""ks.prepare_weights, and the weights that it gives."""

import math
from typing import Any

from kernelsteps.ops.gemm import blocked
from kernelsteps.ops.gemm.blocked import Operand
from kernelsteps.primitives.copy import copy_matrices
from kernelsteps.primitives.public import public_operator
from kernelsteps.quant import narrow
from kernelsteps.quant.narrow import QuantType
from kernelsteps.quant.tensor import require_matrix
from kernelsteps.runtime.arrays import describe
from kernelsteps.runtime.call import calling
from kernelsteps.runtime.dtypes import INT8, UINT8


class PreparedWeights:
    """The B of `quantized_gemm`, as its kernels read it. `prepare_weights` makes one."""

    def __init__(self, storage: Any, quant_type: QuantType, shape: tuple[int, ...]) -> None:
        self._storage, self._quant_type, self._shape = storage, quant_type, shape

    @property
    def quant_type(self) -> str:
        """Such as "w4a8"."""
        return str(self._quant_type)

    @property
    def shape(self) -> tuple[int, ...]:
        """(K, N)."""
        return self._shape

    @property
    def nbytes(self) -> int:
        """The memory that it takes."""
        return math.prod(self._storage.shape)

    @property
    def data(self) -> Any:
        """The int8 matrix that it was made from, rebuilt."""
        with calling("data", [stored := describe("data", "the weights", self._storage)]) as call:
            result = call.new(self._shape, INT8)
            rows = call.view(stored)._replace(dtype=INT8)
            if self._quant_type.weight_bits == 4:
                rows = call.scratch((rows.shape[0], 2 * rows.shape[1]), INT8, "the widened weights")
                narrow.widen(call, 4, call.view(stored), rows)
            copy_matrices(call, rows.narrowed(1, 0, self._shape[0]).transposed(), call.view(result))
        return result.owner

    def _warm_form(self) -> tuple[object, Any]:
        return (self._quant_type, self._shape), self._storage

    def __copy__(self) -> "PreparedWeights":
        return PreparedWeights(self._storage, self._quant_type, self._shape)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the plain matrix, which will outlive our layout."""
        return prepare_weights, (self.data, self.quant_type)

    def __repr__(self) -> str:
        return f"<PreparedWeights: {self._shape} for {self.quant_type}, {self.nbytes:,} bytes>"


def require_weights(operator: str, b: Operand, quant_type: QuantType) -> None:
    """Weights of any width come as a matrix of int8."""
    if b.dtype != INT8:
        raise TypeError(
            f"{operator}: B is {b.dtype}, but must be int8 for {quant_type}: divide each "
            "column by its scale, and round"
        )
    require_matrix(operator, b.shape, "B is", "(K, N)")


@public_operator()
def prepare_weights(
    B: Any,
    quant_type: str = "w8a16",
    *,
    check: bool = True,
    stream: object = None,
    device_id: int | None = None,
) -> PreparedWeights:
    """Copy int8 weights of (K, N) into the layout in which `quantized_gemm` is fastest.

    Weights of four bits must lie in -8 to 7, and then take half a byte each. That check waits for
    the GPU. It is left out with `check=False`, and while a graph is captured.

    >>> import numpy as np, kernelsteps as ks
    >>> ks.prepare_weights(np.ones((512, 10), np.int8), "w4a8")
    <PreparedWeights: (512, 10) for w4a8, 2,560 bytes>
    """
    me = "prepare_weights"
    kind, b = narrow.named(me, quant_type), blocked.operand(me, "B", B)
    require_weights(me, b, kind)
    with calling(me, [b.array], stream=stream, device_id=device_id) as call:
        plain = b.read(call)
        if check and kind.weight_bits == 4:
            narrow.require_four_bits(me, call, "B", plain, kind)
        weights = plain.transposed()
        result = call.new(narrow.stored_shape(kind.weight_bits, *weights.shape), UINT8)
        narrow.store(call, kind.weight_bits, weights, call.view(result))
    return PreparedWeights(result.owner, kind, b.shape)
