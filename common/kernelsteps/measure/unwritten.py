"""Outputs in which an element that was never written can be told from a wrong one."""

import math

import torch
from torch import Tensor

from kernelsteps.measure import checker
from kernelsteps.measure.checker import Verdict

# Signalling NaNs. No arithmetic gives one, not even arithmetic on one.
_FILLINGS = {
    torch.float32: 0x7F81_5A5A,
    torch.float16: 0x7C5A,
    torch.bfloat16: 0x7F9A,
    torch.int32: -(2**31),
    torch.int64: -(2**63),
}
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(x: Tensor) -> Tensor:
    """A view as integers, in which a NaN equals itself. For elements of two bytes or more."""
    return x.view(_BITS[x.itemsize])


def blank(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """An output that fails the check wherever it is not written."""
    if dtype not in _FILLINGS:
        return checker.poisoned(shape, dtype, device)
    filled = torch.full(shape, _FILLINGS[dtype], dtype=_BITS[dtype.itemsize], device=device)
    return filled.view(dtype)


def explained(verdict: Verdict, result: Tensor) -> Verdict:
    """The verdict on what was once `blank`. If it fails and some is still blank, it says that."""
    if verdict.passed or result.dtype not in _FILLINGS:
        return verdict
    untouched = bits(result) == _FILLINGS[result.dtype]
    if not (count := int(untouched.sum())):
        return verdict
    first = untouched.flatten().byte().argmax()
    where = tuple(map(int, torch.unravel_index(first, result.shape)))
    detail = f"{count} of {result.numel()} elements were never written; the first is at {where}"
    return Verdict(verdict.wrong, math.inf, detail)
