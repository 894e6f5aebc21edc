"""Hold results against a reference's, which has rounding errors of its own."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kernelsteps.definitions import blocks
from kernelsteps.definitions.slots import Slot
from kernelsteps.measure.checker import Expectation, Verdict

_LEAST_TOLERANCE = 1e-4  # float32's: room for two long sums, but not for TF32
_MASK = -9900  # the mildest in use is -10,000, which bfloat16 rounds to -9,984
_TIES = 1000  # one code in so many may be off by one, since quantizers break ties differently


class Comparison(NamedTuple):
    """Of all the outputs."""

    verdict: Verdict
    absolute: float  # the largest error
    relative: float  # the largest beside its own element, as flashinfer-bench has it


def _usual_size(expected: Tensor) -> Tensor:
    """The root mean square. A mask's -1e9, like its -inf, would excuse any error elsewhere."""
    finite = expected.nan_to_num(0, 0, 0)
    if finite.numel() and (lowest := finite.min()) <= _MASK:
        finite = finite.masked_fill(finite == lowest, 0)
    return finite.square().mean().sqrt()


def _floats(result: Tensor, expected: Tensor, tolerance: float, size: Tensor) -> Verdict:
    # An infinity is right only where the reference has the same one.
    settled = expected.isinf() & (result == expected)
    result, expected = (x.masked_fill(settled, 0) for x in (result, expected))
    return Expectation(expected, tolerance * (expected.abs() + size)).judge(result)


def _blocks(result: Tensor, expected: Tensor, form: str) -> Verdict:
    if not blocks.has_fields(form):
        exact = Expectation(expected.long(), torch.zeros((), device=result.device))
        verdict = exact.judge(result.long())
        return Verdict(verdict.wrong, verdict.worst, f"of the bytes, {verdict.detail}")
    (floats, codes), (right_floats, right_codes) = (
        blocks.fields(x, form) for x in (result, expected)
    )
    step = torch.finfo(torch.float16).eps
    verdict = _floats(floats.double(), right_floats.double(), step, right_floats[..., :1].abs())
    if not verdict.passed:
        return Verdict(verdict.wrong, verdict.worst, f"of the blocks' floats, {verdict.detail}")
    few = int((codes != right_codes).sum()) <= codes.numel() // _TIES
    verdict = Expectation(right_codes, right_codes.new_tensor(float(few))).judge(codes)
    return Verdict(verdict.wrong, verdict.worst, f"of the codes, {verdict.detail}")


def _one(result: Tensor, expected: Tensor, slot: Slot, several: bool) -> Comparison:
    result, name = result.to(expected.device), slot.element.name
    if slot.element.is_block:
        verdict = _blocks(result, expected, name)
        result, expected = (blocks.dequantize(x, name) for x in (result, expected))
    elif result.is_floating_point():
        limits = torch.finfo(result.dtype)
        result, expected = result.double(), expected.double()
        tolerance, size = max(3 * limits.eps, _LEAST_TOLERANCE), _usual_size(expected)
        if limits.bits == 8:  # three of its steps would let zeros pass
            tolerance, size = limits.eps, size / 8
        verdict = _floats(result, expected, tolerance, size + limits.smallest_normal)
    else:
        result, expected = result.long(), expected.long()
        verdict = Expectation(expected, torch.zeros((), device=result.device)).judge(result)
    error = torch.where(result == expected, 0, result - expected).abs().double()
    errors = error, torch.where(error == 0, 0, error / (expected.abs() + 1e-8))
    absolute, relative = (float(x.max()) if x.numel() else 0.0 for x in errors)
    detail = "" if verdict.passed else f"in {slot.name}, " * several + verdict.detail
    return Comparison(Verdict(verdict.wrong, verdict.worst, detail), absolute, relative)


def compare(
    results: Sequence[Tensor], expected: Sequence[Tensor], outputs: Sequence[Slot]
) -> Comparison:
    """The verdict is that on the first output that is wrong."""
    triples = zip(results, expected, outputs, strict=True)
    verdicts, *errors = zip(*(_one(*own, len(outputs) > 1) for own in triples), strict=True)
    verdict = max(verdicts, key=lambda one: math.inf if one.wrong else min(one.worst, 1))
    return Comparison(
        verdict, *(float(torch.tensor(own, dtype=torch.float64).max()) for own in errors)
    )
