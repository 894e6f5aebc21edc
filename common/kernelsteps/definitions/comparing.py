"""Hold results against a reference's, which has rounding errors of its own."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kernelsteps.definitions import blocks
from kernelsteps.definitions.slots import Slot
from kernelsteps.measure import unwritten
from kernelsteps.measure.checker import Expectation, Verdict

_TIES = 1000  # one code in so many may be off by one, since quantizers break ties differently


class Comparison(NamedTuple):
    """Of all the outputs."""

    verdict: Verdict
    absolute: float  # the largest error
    relative: float  # the largest beside its own element, as flashinfer-bench has it


def _floats(result: Tensor, expected: Tensor, bound: Tensor) -> Verdict:
    # An infinity is right only where the reference has the same one.
    settled = expected.isinf() & (result == expected)
    result, expected = (x.masked_fill(settled, 0) for x in (result, expected))
    return Expectation(expected, bound).judge(result)


def _blocks(result: Tensor, expected: Tensor, form: str) -> Verdict:
    if not blocks.has_fields(form):
        exact = Expectation(expected.long(), torch.zeros((), device=result.device))
        verdict = exact.judge(result.long())
        return Verdict(verdict.wrong, verdict.worst, f"of the bytes, {verdict.detail}")
    (floats, codes), (right_floats, right_codes) = (
        blocks.fields(x, form) for x in (result, expected)
    )
    # Quantizers disagree on the scale of a block of zeros, and any scale gives them back.
    values = (blocks.dequantize(x[..., None, :], form) for x in (result, expected))
    zeros = torch.logical_and(*((x == 0).all(-1) for x in values))
    floats[..., 0] = torch.where(zeros, right_floats[..., 0], floats[..., 0])
    step = torch.finfo(torch.float16).eps
    bound = step * (right_floats.abs() + right_floats[..., :1].abs())
    verdict = _floats(floats.double(), right_floats.double(), bound)
    if not verdict.passed:
        return Verdict(verdict.wrong, verdict.worst, f"of the blocks' floats, {verdict.detail}")
    few = int((codes != right_codes).sum()) <= max(codes.numel() // _TIES, 1)
    verdict = Expectation(right_codes, right_codes.new_tensor(float(few))).judge(codes)
    return Verdict(verdict.wrong, verdict.worst, f"of the codes, {verdict.detail}")


def _one(
    result: Tensor, expected: Tensor, slot: Slot, bound: Tensor | None, several: bool
) -> Comparison:
    result, name = result.to(expected.device), slot.element.name
    if slot.element.is_block:
        verdict = _blocks(result, expected, name)
        result, expected = (blocks.dequantize(x, name) for x in (result, expected))
    elif bound is not None:
        verdict = unwritten.explained(_floats(result.double(), expected.double(), bound), result)
        result, expected = result.double(), expected.double()
    else:
        exact = Expectation(expected.long(), torch.zeros((), device=result.device))
        verdict = unwritten.explained(exact.judge(result.long()), result)
        result, expected = result.long(), exact.exact
    error = torch.where(result == expected, 0, result - expected).abs().double()
    errors = error, torch.where(error == 0, 0, error / (expected.abs() + 1e-8))
    absolute, relative = (float(x.max()) if x.numel() else 0.0 for x in errors)
    detail = "" if verdict.passed else f"in {slot.name}, " * several + verdict.detail
    return Comparison(Verdict(verdict.wrong, verdict.worst, detail), absolute, relative)


def compare(
    results: Sequence[Tensor],
    expected: Sequence[Tensor],
    outputs: Sequence[Slot],
    bounds: Sequence[Tensor | None],
) -> Comparison:
    """The verdict is that on the first output that is wrong. Each output of floats has a bound."""
    each = zip(results, expected, outputs, bounds, strict=True)
    verdicts, *errors = zip(*(_one(*own, len(outputs) > 1) for own in each), strict=True)
    verdict = max(verdicts, key=lambda one: math.inf if one.wrong else min(one.worst, 1))
    return Comparison(
        verdict, *(float(torch.tensor(own, dtype=torch.float64).max()) for own in errors)
    )
