"""GemmOperation: one product's sizes, types and layouts, planned once and run many times."""

import contextlib
from collections.abc import Iterable
from typing import Any

from kernelsteps.ops import enums
from kernelsteps.ops.enums import BLOCKED, Architecture, DataType, Layout
from kernelsteps.ops.gemm import blocked, tuned
from kernelsteps.ops.gemm import request as gemm_request
from kernelsteps.ops.gemm.call import compute, require_simulable
from kernelsteps.ops.gemm.config import GemmConfig
from kernelsteps.ops.gemm.dispatch import USUAL
from kernelsteps.ops.gemm.ladder import SUM_TYPES, usual_result
from kernelsteps.ops.gemm.product import Product
from kernelsteps.ops.gemm.request import GemmRequest
from kernelsteps.primitives.public import public_operator
from kernelsteps.primitives.scalars import whole
from kernelsteps.runtime import backends, devices, dtypes
from kernelsteps.runtime.arrays import Array, describe
from kernelsteps.runtime.call import Call, unwatched
from kernelsteps.runtime.plan import ALIGNMENT
from kernelsteps.runtime.recorder import Recorder
from kernelsteps.runtime.views import MAX_EXTENT

_ME = "GemmOperation"


class GemmOperation:
    """C = alpha * A @ B + beta * C, for A of (m, k) and B of (k, n).

    The constructor chooses the kernels for the current device and compiles them. It raises only for
    an argument that means nothing. If the product cannot be done as asked, `can_implement()` is
    false, and `refusal` says why. Unless told, `dtype_c` is the type that `gemm` would give.

    >>> import numpy as np, kernelsteps as ks
    >>> operation = ks.GemmOperation(2, 8, 64)
    >>> operation.run(np.ones((2, 64), np.float16), np.ones((64, 8), np.float16))[0, :2].tolist()
    [64.0, 64.0]
    >>> ks.GemmOperation(2, 8, 64, dtype_c=ks.DataType.I32).refusal
    'GemmOperation: dtype_c is int32, but float16 inputs give float32, float16 or bfloat16'
    """

    def __init__(
        self,
        m: int,
        n: int,
        k: int,
        *,
        dtype_a: object = DataType.F16,
        dtype_b: object = DataType.F16,
        dtype_c: object = None,
        layout_a: Layout | None = None,
        layout_b: Layout | None = None,
        layout_c: Layout | None = None,
        arch: Architecture | None = None,
        config: GemmConfig | None = None,
    ) -> None:
        sizes = zip("mnk", (m, n, k), strict=True)
        self.m, self.n, self.k = (whole(_ME, name, size, 0, MAX_EXTENT) for name, size in sizes)
        if dtype_c is None:
            element = dtypes.parse(_ME, dtype_a, "dtype_a")
            dtype_c = usual_result(element) if element in SUM_TYPES else element
        given = zip("abc", (dtype_a, dtype_b, dtype_c), strict=True)
        self._types = [dtypes.parse(_ME, dtype, f"dtype_{x}") for x, dtype in given]
        self._shapes = (self.m, self.k), (self.k, self.n), (self.m, self.n)
        a, b, c = gemm_request.checked_layouts(_ME, (layout_a, layout_b, layout_c))
        if not isinstance(config, GemmConfig | None):
            raise TypeError(f"{_ME}: config is {config!r}, but must be a ks.GemmConfig")
        arch = enums.architecture(_ME, arch)
        self._request = GemmRequest(
            _ME, layouts=(a, b, c), dtype=self._types[2], arch=arch, config=config
        )

        self.kernel: str | None = None  # the rung's name
        self.refusal: str | None = None
        self._workspace_bytes = 0
        self._error: type[Exception] = ValueError
        try:
            self._request, self.kernel, self._workspace_bytes = self._settled()
        except (TypeError, ValueError) as error:
            self.refusal = str(error)
            self._error = TypeError if isinstance(error, TypeError) else ValueError

    def _imagined(self, layouts: Iterable[Layout | None]) -> list[blocked.Operand]:
        """A, B and C without gaps, stored as these layouts say, or else row-major."""
        names = "dtype_a", "dtype_b", "dtype_c"
        forms = zip(names, self._shapes, self._types, layouts, strict=True)
        return [blocked.imagined(*form) for form in forms]

    def _settled(self) -> tuple[GemmRequest, str, int]:
        """The request with a config, so that later tuning changes nothing; its rung; its bytes."""
        request = self._request
        # Blocks are multiplied as row-major matrices.
        a, b, c = self._imagined(None if one in BLOCKED else one for one in request.layouts)
        element = gemm_request.element_type(_ME, a, b)
        gemm_request.result_type(_ME, element, c.dtype, None, option="dtype_c")
        if backends.backend() == "sim":
            require_simulable(_ME, element, c.shape, self.k)
        product = Product(a.array.view, b.array.view.transposed(), c.array.view)
        card = enums.capped(backends.card(), request.arch)
        if not request.config and (remembered := tuned.recall(card, product)):
            with contextlib.suppress(ValueError):  # as after an edit of the file
                return self._planned(request._replace(config=remembered))
        return self._planned(request._replace(config=request.config or USUAL))

    def _planned(self, request: GemmRequest) -> tuple[GemmRequest, str, int]:
        a, b, c = self._imagined(request.layouts)
        sizes = []
        for beta in (1.0, 0.0):  # which may lead to different plans
            checked = gemm_request.check(request._replace(beta=beta), a, b, c, None)
            device = Recorder(backends.card(), backends.compiler())
            with unwatched():
                choice = checked.run_into(Call("NumPy", None, device), c)
            sizes.append(device.scratch_bytes)
        return request, choice.rung.name, max(sizes)

    def _warm_form(self) -> tuple[object]:
        return (self,)

    def can_implement(self) -> bool:
        """Whether `run` will take arrays of these sizes, types and layouts."""
        return self.refusal is None

    def get_workspace_size(self) -> int:
        """The bytes of scratch memory that `run` needs, for arrays that lie as the layouts say."""
        return self._workspace_bytes

    @public_operator()
    def run(
        self,
        A: Any,
        B: Any,
        C: Any = None,
        *,
        alpha: float = 1.0,
        beta: float = 0.0,
        workspace: Any = None,
        stream: object = None,
    ) -> Any:
        """The product, in C if it is given.

        `workspace` is any contiguous array of at least `get_workspace_size()` bytes. Without one,
        the memory comes from the arrays' library, and so does any more that their strides call for.
        """
        lent = None if workspace is None else self._lent(workspace)
        if self.refusal:
            raise self._error(self.refusal)
        for name, value, shape, dtype in zip(
            "ABC", (A, B, C), self._shapes, self._types, strict=True
        ):
            if value is None and name == "C":
                continue
            given = blocked.operand(_ME, name, value)
            if (given.shape, given.dtype) != (shape, dtype):
                raise (ValueError if given.shape != shape else TypeError)(
                    f"{_ME}: {name} is {given.dtype} of {given.shape}, but the operation was made "
                    f"for {dtype} of {shape}"
                )
            if lent and not _serves(lent, given.array):
                raise ValueError(
                    f"{_ME}: workspace is {lent.place} and {name} is {given.array.place}, but they "
                    "must be on one device"
                )
        request = self._request._replace(alpha=alpha, beta=beta)
        return compute(request, (A, B), C, stream, lent)

    def _lent(self, workspace: Any) -> Array:
        array = describe(_ME, "workspace", workspace)
        view = array.view
        if (size := view.size * view.dtype.size) < self._workspace_bytes:
            raise ValueError(
                f"{_ME}: workspace has {size:,} bytes, but get_workspace_size() is "
                f"{self._workspace_bytes:,}"
            )
        if size and not (
            view.is_contiguous and (array.device is None or view.pointer % ALIGNMENT == 0)
        ):
            raise ValueError(
                f"{_ME}: workspace must be contiguous, and start on a boundary of {ALIGNMENT} bytes"
            )
        return array


def _serves(workspace: Array, array: Array) -> bool:
    """Host arrays go to the current device, so its memory serves them too."""
    return workspace.device == array.device or (
        array.device is None and workspace.device == devices.get_device()
    )
