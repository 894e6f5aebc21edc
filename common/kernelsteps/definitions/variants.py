"""The hard cases of a definition: its other sizes, and its other kinds of values."""

import math
from collections.abc import Iterator, Sequence

import torch

from kernelsteps.definitions import elements, tolerances
from kernelsteps.definitions.case import DefinitionCase
from kernelsteps.definitions.expressions import Sizes
from kernelsteps.definitions.faults import DefinitionError
from kernelsteps.definitions.forms import Rule
from kernelsteps.measure import hard_cases
from kernelsteps.measure.hard_cases import Values

# Beyond these a further shape is left out, unless the first is as large.
_MOST_ELEMENTS = 2**22
_MOST_WORK = {"cpu": 2**27, "cuda": 2**33}  # multiply-adds of a product
_MOST_WORK_IN_PYTHON = 2**20  # for a reference that gets its blocks one by one
_MOST_LONG_AXES = 6
_MOST_MEMORY = 1 / 3  # for the first case, which is kept beside a variant and its nudged twin


def _elements(case: DefinitionCase, sizes: Sizes) -> int:
    return sum(math.prod(slot.values(sizes)) for slot in (*case.inputs, *case.outputs))


def _work(case: DefinitionCase, sizes: Sizes) -> int:
    own = case.match.sizes(sizes) if case.match else {}
    return math.prod(own.values()) if "M" in own else 0


def _is_affordable(case: DefinitionCase, sizes: Sizes) -> bool:
    in_python = any(slot.element.is_struct for slot in case.inputs)
    most_work = _MOST_WORK_IN_PYTHON if in_python else _MOST_WORK[case.device]
    most_elements = max(_MOST_ELEMENTS, 1.25 * _elements(case, case.sizes))
    cheap = _work(case, sizes) <= max(most_work, _work(case, case.sizes))
    return cheap and _elements(case, sizes) <= most_elements


def _wishes(case: DefinitionCase) -> Iterator[Sequence[Sizes]]:
    """For each further shape, the sizes that are wanted for it, and then more modest ones."""
    if case.match and case.match.form.shapes:
        for capitals in case.match.form.shapes:
            yield [case.match.wanted(case.unfixed, case.sizes, capitals)]
        return
    yield [dict.fromkeys(case.unfixed, 1)]
    short = dict(zip(case.unfixed, hard_cases.SHORT_AXES * len(case.unfixed), strict=False))
    # A sequence's queries may not outnumber its keys, so the totals grow together.
    totals = [name for name in case.unfixed if name in case.paging.totals]
    short |= dict.fromkeys(totals, hard_cases.TOKENS_PER_SEQUENCE)
    groups = [totals] if totals else [[name] for name in case.unfixed[:_MOST_LONG_AXES]]
    for group in groups:
        yield [short | dict.fromkeys(group, length) for length in hard_cases.LONG_AXIS]


def _other_sizes(case: DefinitionCase) -> list[Sizes]:
    """Those that the definition allows. A workload's stored tensors fit no others."""
    found: list[Sizes] = []
    for wishes in () if case.line else _wishes(case):
        allowed = (sizes for sizes in map(case.sizes_near, wishes) if sizes)
        sizes = next((sizes for sizes in allowed if _is_affordable(case, sizes)), None)
        if sizes and sizes != case.sizes and sizes not in found:
            found.append(sizes)
    return found


def _kinds(case: DefinitionCase) -> Sequence[Values]:
    first = next((slot for slot in case.inputs if slot.takes_hard_values), None)
    if first is None or not case.is_drawn(first):
        return ()
    if case.match:
        return case.match.form.hard_values
    # An integer may be the place of a maximum, and among equal values any of them is right.
    has_floats_only = all(slot.element.name in elements.FLOATS for slot in case.outputs)
    return hard_cases.FOR_ANYTHING if has_floats_only else ()


def _shape_for(values: Values, case: DefinitionCase, shapes: Sequence[Sizes]) -> Sizes:
    """Of an unknown operator, only the peaks leave the first shape, for the longest rows."""
    if case.match and (loop := case.match.form.loop):
        lengths = [case.match.sizes(one)[loop] for one in shapes]
    elif values is Values.PEAKS:
        first = next(slot for slot in case.inputs if slot.takes_hard_values)
        lengths = [math.prod(first.values(one)[-1:]) for one in shapes]
    else:
        return case.sizes
    return shapes[hard_cases.for_hard_values(values, lengths)]


def _all(case: DefinitionCase) -> Iterator[DefinitionCase]:
    """Each other shape with ordinary values, and then each kind of hard values at one shape."""
    others = _other_sizes(case)
    yield from (case.variant(sizes, Values.ORDINARY) for sizes in others)
    shapes = [case.sizes, *others]
    yield from (case.variant(_shape_for(values, case, shapes), values) for values in _kinds(case))


def _overflows(result: torch.Tensor, ordinary: torch.Tensor, element: str) -> bool:
    """Or nearly so. A -inf is a mask's, and meant, if ordinary values give one too."""
    limit = torch.finfo(getattr(torch, element)).max / 2
    has_mask = bool((ordinary.double() < -limit).any())
    return bool(((result.double() if has_mask else result.double().abs()) > limit).any())


def _has_an_answer(variant: DefinitionCase, first: DefinitionCase, rule: Rule) -> bool:
    """A reference may itself refuse a hard case, or overflow on it, with or without a trace."""
    try:
        results = variant.expected(rule).results
    except DefinitionError:
        return False
    if variant.values is Values.ORDINARY:
        return True
    ordinary = first.expected(rule).results
    for slot, result, usual in zip(variant.outputs, results, ordinary, strict=True):
        if "float" in slot.element.name and _overflows(result, usual, slot.element.name):
            return False
    resembles = tolerances.resembles_operator
    return resembles(variant, rule) or not resembles(first, rule)


def of(case: DefinitionCase, rule: Rule) -> Iterator[DefinitionCase]:
    """The variants that the reference can answer, and that the memory has room for."""
    if case.memory_share <= _MOST_MEMORY:
        yield from (one for one in _all(case) if _has_an_answer(one, case, rule))


def described(case: DefinitionCase, first: DefinitionCase) -> str:
    """How a variant differs from the first case, as the start of a sentence."""
    sizes = " ".join(f"{name}={case.sizes[name]}" for name in case.free)
    words = [f"at {sizes}"] if case.sizes != first.sizes else []
    words += [f"with {case.values.value}"] if case.values is not Values.ORDINARY else []
    return "".join(f"{word}, " for word in words)


def covered(tried: Sequence[tuple[Sizes, Values]], free: Sequence[str]) -> str:
    """Such as "6 shapes, with M from 1 to 259; ordinary values and large values"."""
    shapes = {tuple(sizes[name] for name in free) for sizes, _ in tried}
    spans = [
        f"{name} from {min(sizes)} to {max(sizes)}"
        for name, sizes in zip(free, zip(*shapes, strict=True), strict=True)
        if min(sizes) < max(sizes)
    ]
    count = f"{len(shapes)} shapes, with {hard_cases.listed(spans)}" if spans else "1 shape"
    kinds = dict.fromkeys(values.value for _, values in tried)
    return f"{count}; {hard_cases.listed(list(kinds))}"
