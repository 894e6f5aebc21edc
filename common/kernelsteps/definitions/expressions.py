"""The arithmetic of shapes and constraints. It is parsed and walked here, and never run as code."""

import ast
import operator
import unicodedata
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from kernelsteps.definitions import elements
from kernelsteps.definitions.faults import choices, shown

Number = int | Fraction
Sizes = Mapping[str, int]
_Compiled = Callable[[Sizes], Any]

MOST_CHARACTERS, _MOST_BITS = 300, 4096


class Beyond(Exception):
    """Valid Python, but more than plain arithmetic on axes."""


def _power(base: Number, exponent: Number) -> Number:
    bits = max(base.numerator.bit_length(), base.denominator.bit_length())
    if exponent.denominator != 1 or bits * abs(int(exponent)) > _MOST_BITS:
        raise OverflowError("its power is not whole, or is far too large")
    return Fraction(base) ** int(exponent)


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: Fraction,  # exact, so that K / 32 tells whether 32 divides K
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda value, listed: value in listed,
    ast.NotIn: lambda value, listed: value not in listed,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"min": min, "max": max}


@dataclass(frozen=True)
class Expression:
    """Call it with the axes' sizes. It may raise ArithmeticError, as for a division by zero."""

    text: str
    names: frozenset[str]  # of the axes in it
    compiled: _Compiled = field(compare=False)
    numbers: tuple[int, ...] = ()  # written in it
    sides: tuple["Expression", ...] = ()  # of a comparison

    def __call__(self, sizes: Sizes) -> Number:
        return self.compiled(sizes)  # type: ignore[no-any-return]


def tree(text: str) -> ast.expr:
    """Raises ValueError, with the cure."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ValueError(
            f"{shown(text)} is no expression: write it as in Python, such as K / 32 or K % 32 == 0"
        ) from None


def parse(text: str, axes: Collection[str], tensors: Collection[str] = ()) -> Expression:
    """Raises ValueError for bad syntax or an unknown name, and Beyond for more than arithmetic."""
    if text in axes:  # whatever it is called
        return Expression(text, frozenset([text]), operator.itemgetter(text))
    if len(text) > MOST_CHARACTERS:
        raise ValueError(f"{shown(text)} has over {MOST_CHARACTERS} characters: divide it")
    return _expression(text, tree(text), axes, tensors)


def _expression(
    text: str, node: ast.expr, axes: Collection[str], tensors: Collection[str]
) -> Expression:
    walk = _Walk(axes, tensors)
    compiled = walk.compile(node)
    if walk.unknown:
        cure = choices(walk.unknown[0], axes) if axes else "there are none yet"
        raise ValueError(f"{' and '.join(walk.unknown)} is no axis: declare it, or {cure}")
    parts = [node.left, *node.comparators] if isinstance(node, ast.Compare) else []
    plain = (part for part in parts if not isinstance(part, ast.List | ast.Tuple | ast.Set))
    sides = tuple(_expression(ast.unparse(part), part, axes, tensors) for part in plain)
    return Expression(text, frozenset(walk.names), compiled, tuple(walk.numbers), sides)


class _Walk:
    """Turns a tree into nested functions, and notes what it meets."""

    def __init__(self, axes: Collection[str], tensors: Collection[str]) -> None:
        self._axes, self._tensors = axes, tensors
        self.names: set[str] = set()
        self.numbers: list[int] = []
        self.unknown: list[str] = []

    def _axis(self, name: str) -> _Compiled:
        if name not in self._axes:  # Python's parser has folded letters such as µ
            folded = (one for one in self._axes if unicodedata.normalize("NFKC", one) == name)
            name = next(folded, name)
        if name in self._axes:
            self.names.add(name)
        elif name in self._tensors:
            raise Beyond
        elif name not in self.unknown:
            self.unknown.append(name)
        return operator.itemgetter(name)

    def _constant(self, value: Number) -> _Compiled:
        self.numbers.append(int(value))
        return lambda _: value

    def _applied(self, function: Callable[..., Any], *operands: ast.expr) -> _Compiled:
        parts = list(map(self.compile, operands))
        return lambda sizes: function(*[part(sizes) for part in parts])

    def _comparison(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> _Compiled:
        if isinstance(op, ast.In | ast.NotIn):
            if not isinstance(right, ast.List | ast.Tuple | ast.Set):
                raise Beyond
            test = _OPERATORS[type(op)]
            return self._applied(lambda value, *listed: test(value, listed), left, *right.elts)
        if type(op) not in _OPERATORS:
            raise Beyond
        return self._applied(_OPERATORS[type(op)], left, right)

    def compile(self, node: ast.expr) -> _Compiled:
        match node:
            case ast.Name(name):
                return self._axis(name)
            case ast.Constant(int(whole)):
                return self._constant(whole)
            case ast.Constant(float(real)) if real < 2**64:
                return self._constant(Fraction(repr(real)))
            case ast.Call(ast.Name("sizeof"), [ast.Name(name)], []) if name in elements.NAMES:
                return self._constant(elements.named(name).size)
            case ast.Call(ast.Name(name), [_, _, *_] as operands, []) if name in _FUNCTIONS:
                return self._applied(_FUNCTIONS[name], *operands)
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return self._applied(_OPERATORS[type(op)], left, right)
            case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
                return self._applied(_OPERATORS[type(sign)], operand)
            case ast.BoolOp(joint, values):
                parts = list(map(self.compile, values))
                combine = all if isinstance(joint, ast.And) else any
                return lambda sizes: combine(part(sizes) for part in parts)
            case ast.Compare(left, ops, others):
                tests = list(map(self._comparison, [left, *others], ops, others))
                return lambda sizes: all(test(sizes) for test in tests)
        raise Beyond
