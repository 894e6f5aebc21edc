"""Judge a product against float64, element by element, with a bound that follows from the types."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from kernelsteps.ops.gemm.api import reference

_FP32_ROUNDING = 2.0**-24
_FP8_ROUNDINGS = 2.0**15  # within 128 terms the tensor cores keep 14 bits, of each term
# Of one float64 array that a check makes on its way: 64 MiB, so that a small card has room.
ELEMENTS_AT_ONCE = 2**23


@dataclass(frozen=True)
class Verdict:
    """How a result compares with the right one."""

    wrong: int  # elements
    worst: float  # the largest error as a share of its bound; infinite for NaN or a wrong integer
    detail: str = ""  # where it is wrong

    @property
    def passed(self) -> bool:
        """Whether every element is within its bound."""
        return self.wrong == 0


@dataclass(frozen=True)
class Expectation:
    """The right answer, and how far from it each element may be."""

    exact: Tensor
    bound: Tensor

    def through(self, activation: Callable[[Tensor], Tensor], dtype: torch.dtype) -> "Expectation":
        """After an activation in float32, and a rounding to this type. None is steeper than 1.2."""
        exact, limits = activation(self.exact), torch.finfo(dtype)
        own = 16 * _FP32_ROUNDING * self.exact.abs() + limits.smallest_normal * limits.eps
        return Expectation(exact, 1.2 * self.bound + own + limits.eps / 2 * exact.abs())

    def judge(self, result: Tensor) -> Verdict:
        """One element out of bounds fails the result, and so does one NaN."""
        if result.shape != self.exact.shape:
            shapes = f"the shape is {tuple(result.shape)}, not {tuple(self.exact.shape)}"
            return Verdict(max(1, self.exact.numel()), math.inf, shapes)
        if not result.numel():
            return Verdict(0, 0.0)
        wrong, worst = 0, 0.0
        bound = self.bound.to(self.exact.device).expand(result.shape)
        for start, (given, exact, allowed) in _pieces(result, self.exact, bound):
            error = (given.to(exact) - exact).abs_()
            share = torch.where(error == 0, 0.0, error / allowed).nan_to_num_(math.inf, math.inf)
            wrong += int((share > 1).sum())
            if (largest := float(share.max())) > worst:
                worst, place = largest, start + share.argmax()
        if not wrong:
            return Verdict(0, worst)
        where = tuple(map(int, torch.unravel_index(place, result.shape)))
        return Verdict(
            wrong,
            worst,
            f"{wrong} of {result.numel()} elements are wrong; at {where} it gave "
            f"{result[where].item():.7g} instead of {self.exact[where].item():.7g}",
        )


def _pieces(*arrays: Tensor, start: int = 0) -> Iterator[tuple[int, tuple[Tensor, ...]]]:
    """Matching views of arrays of one shape, each with the flat index at which it starts."""
    size = arrays[0].numel()
    if size <= ELEMENTS_AT_ONCE:
        yield start, arrays
    elif len(arrays[0]) == 1:
        yield from _pieces(*(x[0] for x in arrays), start=start)
    else:
        row_size = size // len(arrays[0])
        for rows in slices(len(arrays[0]), row_size):
            yield from _pieces(*(x[rows] for x in arrays), start=start + rows.start * row_size)


def slices(count: int, elements_each: int) -> list[slice]:
    """Divide rows into runs of at most ELEMENTS_AT_ONCE elements, or else of a single row."""
    step = max(ELEMENTS_AT_ONCE // max(elements_each, 1), 1)
    return [slice(first, first + step) for first in range(0, count, step)]


def in_tiles(
    shape: tuple[int, ...],
    k: int,
    tile: Callable[[slice, slice], Expectation],
    device: torch.device,
) -> Expectation:
    """A product's expectation, from `tile(rows, columns)`, so that no operand is widened whole."""
    exact, bound = (torch.empty(shape, dtype=torch.float64, device=device) for _ in range(2))
    longest = max(k, math.isqrt(ELEMENTS_AT_ONCE))
    for rows, cols in itertools.product(*(slices(size, longest) for size in shape[-2:])):
        part = tile(rows, cols)
        exact[..., rows, cols], bound[..., rows, cols] = part.exact, part.bound
    return Expectation(exact, bound)


def expect(
    a: Tensor,
    b: Tensor,
    result_type: torch.dtype,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
) -> Expectation:
    """What alpha * a @ b + beta * c must come to, when stored as `result_type`.

    Integers must be exact. A float32 sum of K terms is rounded K times, by at most 2^-24 of the
    sum of their sizes. On varied data those errors have either sign and grow as sqrt(K), which is
    tight enough to tell float32 from TF32. Tensor cores truncate instead, once for 16 terms, so
    their errors can all point one way. Last, the result is rounded to its own type.
    """
    shape = *torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]

    def tile(rows: slice, cols: slice) -> Expectation:
        addend = None if c is None else c.expand(shape)[..., rows, cols]
        return expect_tile(a[..., rows, :], b[..., cols], result_type, addend, alpha, beta)

    return in_tiles(shape, a.shape[-1], tile, a.device)


def expect_tile(
    a: Tensor,
    b: Tensor,
    result_type: torch.dtype,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
) -> Expectation:
    """What `expect` gives, computed at once: for operands that are small enough to be widened."""
    exact = reference(a, b, c, alpha, beta)
    if not result_type.is_floating_point:
        return Expectation(exact, exact.new_zeros(()))
    k = a.shape[-1]
    roundings = 2 * math.sqrt(k) + 8 + (0 if a.dtype == torch.float32 else k / 8)
    if a.itemsize == 1:
        roundings += _FP8_ROUNDINGS
    elif result_type == torch.float64:  # float64 inputs alone may stand for quantized ones
        roundings *= 2.0**-28  # the reference is rounded as well
    sizes = reference(
        a.double().abs_() if a.itemsize == 1 else a.abs(),
        b.double().abs_() if b.itemsize == 1 else b.abs(),
        None if c is None else c.abs(),
        abs(alpha),
        abs(beta),
    )
    limits = torch.finfo(result_type)
    bound = sizes.mul_(roundings * _FP32_ROUNDING).add_(exact.abs(), alpha=limits.eps / 2)
    return Expectation(exact, bound.add_(limits.smallest_normal * limits.eps))


def expect_rounded(
    a: Tensor, b: Tensor, result_type: torch.dtype, c: Tensor | None = None
) -> Expectation:
    """For a @ b plus a row `c`, where each term may be rounded to `result_type`, either way."""

    def tile(rows: slice, cols: slice) -> Expectation:
        left, right = a[rows], b[:, cols]
        product = expect_tile(left, right, result_type, None if c is None else c[cols], 1, 1)
        spread = (left.double().square() @ right.double().square()).sqrt_()
        product.bound.add_(spread, alpha=2 * torch.finfo(result_type).eps)
        return product

    return in_tiles((len(a), b.shape[1]), a.shape[1], tile, a.device)


def poisoned(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """An output in which an element that was never written fails the check."""
    value = math.nan if dtype.is_floating_point else torch.iinfo(dtype).min
    return torch.full(shape, value, dtype=dtype, device=device)


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Make torch's float32 products real ones."""
    settings = torch.backends.cuda.matmul
    name, off = ("fp32_precision", "ieee") if torch.__version__ >= "2.9" else ("allow_tf32", False)
    before = getattr(settings, name)
    setattr(settings, name, off)
    try:
        yield
    finally:
        setattr(settings, name, before)
