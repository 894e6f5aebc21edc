"""Find sizes for a definition's axes that meet its constraints, and make its shapes whole."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kernelsteps.definitions import faults
from kernelsteps.definitions.expressions import Expression, Sizes
from kernelsteps.definitions.faults import FileFault, shown

MOST_SIZE = 2**63 - 1
_NEARBY = 260  # sizes on from the wanted one: enough to meet any remainder of a small number
_MOST_TRIES = 100_000
# Unlike each other, so that a swapped axis shows, and no multiples of a tile.
_USUAL = (19, 37, 67, 11, 23, 43, 7, 29)


class GaveUp(Exception):
    """The search has taken too long to say whether there are such sizes."""


@dataclass(frozen=True)
class Condition:
    """A constraint, or with `is_size` an entry of a shape, which must come to a whole number."""

    path: faults.Path
    expression: Expression
    is_size: bool = False

    def holds(self, sizes: Sizes) -> bool:
        """For sizes that include all its axes."""
        try:
            value = self.expression(sizes)
        except ArithmeticError:
            return False
        return value.denominator == 1 and 0 <= value <= MOST_SIZE if self.is_size else bool(value)

    def fault(self, sizes: Sizes) -> FileFault:
        """For sizes with which it does not hold."""
        own = ", ".join(f"{name} = {sizes[name]}" for name in sorted(self.expression.names))
        try:
            value = self.expression(sizes)
            size = f"{float(value):g}, which is no whole size"
            verdict = f"comes to {size}" if self.is_size else "is false"
        except ZeroDivisionError:
            verdict = "divides by zero"
        except OverflowError:
            verdict = "is too large, or takes a root"
        given = f"with {own}, " if own else ""
        cure = "change it, or the axes" if own else "change it"
        return faults.at(self.path, f"{given}{shown(self.expression.text)} {verdict}: {cure}")


def usual(names: Sequence[str]) -> dict[str, int]:
    """For axes of which nothing is known."""
    return dict(zip(names, itertools.cycle(_USUAL)))


def solve(
    conditions: Sequence[Condition], fixed: Sizes, wanted: Sizes
) -> tuple[dict[str, int], list[FileFault]]:
    """Every axis's size, near the `wanted` one where that will not do; and what cannot be met."""
    sizes, found = {**wanted, **fixed}, []
    for names, own in _groups(conditions, [name for name in wanted if name not in fixed]):
        if not names:
            found += [one.fault(sizes) for one in own if not one.holds(sizes)]
        elif (chosen := _search(names, own, fixed, wanted)) is not None:
            sizes |= chosen
        else:
            found.append(_unmet(names, own, fixed, wanted))
    return sizes, found


def _unmet(
    names: Sequence[str], own: Sequence[Condition], fixed: Sizes, wanted: Sizes
) -> FileFault:
    """The first condition that cannot be met together with those before it."""
    firsts = (own[:count] for count in range(1, len(own) + 1))
    *others, culprit = next(some for some in firsts if _search(names, some, fixed, wanted) is None)
    texts = dict.fromkeys(shown(one.expression.text) for one in others)
    beside = f", beside {' and '.join(list(texts)[:4])}" if texts else ""
    what = "a whole size" if culprit.is_size else "true"
    message = (
        f"no {' and '.join(names)} could be found to make {shown(culprit.expression.text)} "
        f"{what}{beside}: change or remove it"
    )
    return faults.at(culprit.path, message)


def _groups(
    conditions: Sequence[Condition], free: Sequence[str]
) -> list[tuple[list[str], list[Condition]]]:
    """Conditions that share free axes, with those axes. The first group has none."""
    linked: dict[str, frozenset[str]] = {name: frozenset([name]) for name in free}
    for one in conditions:
        joined = frozenset().union(*(linked.get(name, ()) for name in one.expression.names))
        linked |= dict.fromkeys(joined, joined)
    groups: dict[frozenset[str], list[Condition]] = {frozenset(): []}
    for one in conditions:
        key = next((linked[name] for name in one.expression.names if name in linked), frozenset())
        groups.setdefault(key, []).append(one)
    return [([name for name in free if name in key], own) for key, own in groups.items()]


def _candidates(own: Sequence[Condition], known: Sizes, wanted: int) -> Iterator[int]:
    """The wanted size, those near it, and those that the conditions' own numbers suggest."""
    yield wanted
    yield from range(wanted + 1, wanted + _NEARBY)
    yield from range(wanted - 1, max(wanted - _NEARBY, 0), -1)
    hints = set()
    for expression in (one.expression for one in own):
        hints |= {*expression.numbers, *(known.get(other, 0) for other in expression.names)}
        for side in (side for side in expression.sides if side.names <= known.keys()):
            if Condition((), side, is_size=True).holds(known):
                hints.add(int(side(known)))
    units = sorted(hint for hint in hints if 0 < hint <= MOST_SIZE)[-12:]
    suggested = {unit + step for unit in units for step in (-1, 0, 1)}
    suggested |= {2**power for power in range(9, 21)}  # for K % 2**10 == 0
    for one, other in itertools.product(units, repeat=2):
        suggested |= {one * other, one + other, (one // other + 1) * other, one // other}
        suggested.add(math.lcm(one, other))
    yield from sorted(size for size in suggested if 0 < size <= MOST_SIZE)
    yield 0


def _followers(expression: Expression) -> Iterator[str]:
    """Axes that have a side to themselves, opposite one of several axes."""
    if any(len(side.names) > 1 for side in expression.sides):
        yield from (
            name for side in expression.sides if len(side.names) == 1 for name in side.names
        )


def _search(
    names: Sequence[str], own: Sequence[Condition], fixed: Sizes, wanted: Sizes
) -> dict[str, int] | None:
    """Axis by axis, going back when one has no size left."""
    tries = itertools.count()

    def extend(known: dict[str, int], left: Sequence[str]) -> dict[str, int] | None:
        if not left:
            return {name: known[name] for name in names}
        name, *rest = left
        about = [one for one in own if name in one.expression.names]
        ready = [one for one in about if one.expression.names <= {*known, name}]
        for size in _candidates(about, known, wanted[name]) if about else [wanted[name]]:
            if next(tries) > _MOST_TRIES:
                raise GaveUp
            sizes = {**known, name: size}
            if all(one.holds(sizes) for one in ready) and (whole := extend(sizes, rest)):
                return whole
        return None

    # An axis that fails by itself need not be tried with every size of the others.
    for name in names if len(names) > 1 else ():
        alone = [one for one in own if one.expression.names - fixed.keys() == {name}]
        if alone and _search([name], alone, fixed, wanted) is None:
            return None
    # M follows from the others in `M == 2 * K + N`, so it comes last.
    follow = {name for one in own for name in _followers(one.expression)}
    return extend(dict(fixed), sorted(names, key=follow.__contains__))
