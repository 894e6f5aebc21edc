"""How far each float of a result may be from the reference's, which has errors of its own."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from kernelsteps.definitions import elements
from kernelsteps.definitions.case import DefinitionCase
from kernelsteps.definitions.faults import DefinitionError
from kernelsteps.definitions.forms import Rule
from kernelsteps.measure.checker import Expectation
from kernelsteps.measure.hard_cases import Values

_LEAST_TOLERANCE = 1e-4  # float32's: room for two long sums, but not for TF32
_LEAST_STEP = 2.0**-19  # float32's fast functions, such as __expf, are off by several of its steps
_MASK = -9900  # the mildest in use is -10,000, which bfloat16 rounds to -9,984
_ROUGHLY = 0.25  # of an element's size, and of the usual size
_NUDGES = 4  # how many roundings of its inputs a kernel's errors may amount to


def _usual_size(expected: Tensor) -> Tensor:
    """The root mean square. A mask's -1e9, like its -inf, would excuse any error elsewhere."""
    finite = expected.nan_to_num(0, 0, 0)
    if finite.numel() and (lowest := finite.min()) <= _MASK:
        finite = finite.masked_fill(finite == lowest, 0)
    return finite.square().mean().sqrt()


def general(expected: Tensor, dtype: torch.dtype) -> Tensor:
    """For arithmetic of which nothing is known, so that any element may be a sum that cancels."""
    limits, expected = torch.finfo(dtype), expected.double()
    tolerance, size = max(3 * limits.eps, _LEAST_TOLERANCE), _usual_size(expected)
    if limits.bits == 8:  # three of its steps would let zeros pass
        tolerance, size = limits.eps, size / 8
    return tolerance * (expected.nan_to_num(0, 0, 0).abs() + size + limits.smallest_normal)


def _tight(known: Expectation, expected: Tensor, dtype: torch.dtype) -> Tensor | None:
    """Twice what a sound kernel may be off, if the reference is as exact as one. Otherwise None."""
    limits = torch.finfo(dtype)
    flushed = torch.finfo(torch.float32).smallest_normal
    own = known.bound + max(limits.eps / 2, _LEAST_STEP) * known.exact.abs() + flushed
    if not Expectation(known.exact, own).judge(expected).passed:
        return None
    return 2 * own.to(expected.device)


def _expectations(case: DefinitionCase, rule: Rule) -> Iterator[Expectation]:
    """The operator's, for the first output, under each rule that the reference may follow."""
    is_float = case.outputs[0].element.name in elements.FLOATS
    if case.match and is_float and case.expected(rule).results[0].numel():
        for meaning in (rule, *(other for other in case.rules() if other.name != rule.name)):
            if known := case.match.form.expect(case.given(rule)._replace(options=meaning.options)):
                yield known


def _by_operator(case: DefinitionCase, rule: Rule) -> Tensor | None:
    """For the first output, if the reference computes what the matching operator does."""
    expected = case.expected(rule).results[0]
    for known in _expectations(case, rule):
        bound = _tight(known, expected, getattr(torch, case.outputs[0].element.name))
        if bound is not None:
            return bound
    return None


def resembles_operator(case: DefinitionCase, rule: Rule) -> bool:
    """Whether the reference gives roughly what the matching operator does in float64."""
    expected = case.expected(rule).results[0]
    return any(
        Expectation(known.exact, _ROUGHLY * (known.exact.abs() + _usual_size(known.exact)))
        .judge(expected)
        .passed
        for known in _expectations(case, rule)
    )


def _sensitivity(expected: Tensor, nudged: Tensor) -> Tensor:
    """For each row, the most that an element moves when the inputs are rounded another way."""
    moves = (expected.double() - nudged.to(expected.device).double()).nan_to_num(0, 0, 0).abs()
    return moves.amax(-1, keepdim=True) if moves.ndim and moves.numel() else moves


def bounds(case: DefinitionCase, rule: Rule) -> list[Tensor | None]:
    """For each output of floats, and None for the others."""
    results, tight = case.expected(rule).results, _by_operator(case, rule)
    loose = {
        index: general(results[index], getattr(torch, slot.element.name))
        for index, slot in enumerate(case.outputs)
        if "float" in slot.element.name and (index > 0 or tight is None)
    }
    if loose and case.values is not Values.ORDINARY:  # hard values may magnify a sound rounding
        with contextlib.suppress(DefinitionError):
            nudged = case.nudged().expected(rule).results
            for index in loose:
                loose[index] += _NUDGES * _sensitivity(results[index], nudged[index])
    return [loose.get(0, tight), *(loose.get(index) for index in range(1, len(results)))]
