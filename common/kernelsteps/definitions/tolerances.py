"""How far each float of a result may be from the reference's, which has errors of its own."""

import contextlib
from collections.abc import Sequence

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


def _by_operator(case: DefinitionCase, rule: Rule) -> Tensor | None:
    """For the first output, if the reference computes what the matching operator does."""
    name, expected = case.outputs[0].element.name, case.expected(rule).results[0]
    if not (case.match and name in elements.FLOATS and expected.numel()):
        return None
    # A solution is judged without a rule, so any of them may be the reference's.
    for meaning in (rule, *(other for other in case.rules() if other.name != rule.name)):
        known = case.match.form.expect(case.given(rule)._replace(options=meaning.options))
        if known and (bound := _tight(known, expected, getattr(torch, name))) is not None:
            return bound
    return None


def _sensitivities(case: DefinitionCase, rule: Rule) -> Sequence[Tensor | None]:
    """For each output, the most that rounding the inputs afresh moves an element of each row."""
    with contextlib.suppress(DefinitionError):
        pairs = zip(case.expected(rule).results, case.nudged().expected(rule).results, strict=True)
        moves = [(a.double() - b.to(a.device).double()).nan_to_num(0, 0, 0).abs() for a, b in pairs]
        return [x.amax(-1, keepdim=True) if x.ndim and x.numel() else x for x in moves]
    return [None] * len(case.outputs)


def bounds(case: DefinitionCase, rule: Rule) -> list[Tensor | None]:
    """For each output of floats, and None for the others."""
    found = [
        general(expected, getattr(torch, slot.element.name))
        if "float" in slot.element.name
        else None
        for slot, expected in zip(case.outputs, case.expected(rule).results, strict=True)
    ]
    tight = _by_operator(case, rule)
    loose = [index for index, bound in enumerate(found) if bound is not None]
    if tight is not None:
        found[0], loose = tight, loose[1:]
    if loose and case.values is not Values.ORDINARY:  # hard values may magnify a sound rounding
        for index, move in enumerate(_sensitivities(case, rule)):
            if index in loose and move is not None:
                found[index] = _NUDGES * move + found[index]
    return found
