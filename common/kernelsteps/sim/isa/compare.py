"""Comparisons and selections."""

from collections.abc import Callable

import numpy as np

from kernelsteps.sim.arrays import UNSIGNED, Array
from kernelsteps.sim.exec import rounding
from kernelsteps.sim.exec.batch import Batch
from kernelsteps.sim.exec.decoder import OpcodeDecoder, instruction
from kernelsteps.sim.exec.step import Action, Reader
from kernelsteps.sim.ptx.operands import Pair
from kernelsteps.sim.ptx.types import PRED, Type

_TESTS: dict[str, Callable[[Array, Array], Array]] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "lo": np.less,
    "ls": np.less_equal,
    "hi": np.greater,
    "hs": np.greater_equal,
}
# A test of floats fails on a NaN, unless its name ends in "u".
_FLOAT_TESTS: dict[str, Callable[[Array, Array], Array]] = _TESTS | {
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}
_JOINS: dict[str, np.ufunc] = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}


def _test(decoder: OpcodeDecoder, kind: Type) -> Reader:
    tests = _FLOAT_TESTS if kind.is_float else _TESTS
    test, (a, b) = (
        tests[decoder.need(*tests)],
        (decoder.read(x, kind) for x in decoder.expect(3, 4)[1:3]),
    )
    if decoder.take("ftz"):
        return lambda batch: test(rounding.flushed(a(batch)), rounding.flushed(b(batch)))
    return lambda batch: test(a(batch), b(batch))


def _joined(decoder: OpcodeDecoder) -> Callable[[Batch, Array], Array]:
    """Combines a result with the fourth operand, if there is one."""
    if not (name := decoder.take(*_JOINS)):
        return lambda batch, result: result
    other = decoder.read(decoder.expect(4)[3], PRED)
    return lambda batch, result: _JOINS[name](result.T, other(batch).T).T  # either half alike


@instruction("float", "setp")
@instruction("integer", "setp")
def _set_predicate(decoder: OpcodeDecoder) -> Action:
    kind = decoder.type()
    test, joined, target = _test(decoder, kind), _joined(decoder), decoder.operands[0]
    if not isinstance(target, Pair):
        write = decoder.write(target, PRED)
        return lambda batch: write(batch, joined(batch, test(batch)))
    writers = decoder.write(target.first, PRED), decoder.write(target.second, PRED)

    def both(batch: Batch) -> None:
        result = test(batch)
        pair = (result, ~result) if kind.count == 1 else (result[..., 0], result[..., 1])
        for write, value in zip(writers, [joined(batch, one) for one in pair], strict=True):
            write(batch, value)

    return both


@instruction("float", "set")
@instruction("integer", "set")
def _set(decoder: OpcodeDecoder) -> Action:
    """True is 1.0 in a float, and all ones in an integer."""
    result, kind = decoder.type(), decoder.type()
    if kind.count > result.count:
        result = Type(result.name, UNSIGNED[2], 2)
    test, joined = _test(decoder, kind), _joined(decoder)
    write, dtype = decoder.write(decoder.operands[0], result), result.element
    true, false = np.array(1 if result.is_float else -1).astype(dtype), np.zeros((), dtype)
    return lambda batch: write(batch, np.where(joined(batch, test(batch)), true, false))


@instruction("move", "selp")
def _select(decoder: OpcodeDecoder) -> Action:
    kind, (_, first, second, predicate) = decoder.type(), decoder.expect(4)
    decoder.note_choice(first, predicate, True)
    decoder.note_choice(second, predicate, False)

    def select(a: Array, b: Array, which: Array) -> Array:
        return np.where(which, a, b) if which.size > 1 else a if which.item() else b

    return decoder.compute(select, kind, kind, kind, PRED)


@instruction("move", "slct")
def _select_by_sign(decoder: OpcodeDecoder) -> Action:
    kind, sign = decoder.type(), decoder.type(("s32", "f32"))

    def select(a: Array, b: Array, c: Array) -> Array:
        return np.where(c >= 0, a, b)

    return decoder.compute(select, kind, kind, kind, sign)
