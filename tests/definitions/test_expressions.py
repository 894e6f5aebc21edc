"""The parser against Python's own arithmetic, and the search for sizes."""

import contextlib
import itertools
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelsteps.definitions import expressions, sizes
from kernelsteps.definitions.expressions import Beyond, parse
from kernelsteps.definitions.sizes import Condition

AXES = ("M", "K")


def trees(operators):
    """Pairs of an expression, and the same for Python with exact numbers."""
    leaves = st.sampled_from(AXES).map(lambda name: (name, name))
    leaves |= st.integers(0, 70).map(lambda n: (str(n), f"Fraction({n})"))

    def joined(parts):
        triples = st.tuples(parts, st.sampled_from(operators), parts)
        return triples.map(
            lambda t: tuple(f"({a} {t[1]} {b})" for a, b in zip(t[0], t[2], strict=True))
        )

    return st.recursive(leaves, joined, max_leaves=8)


@settings(max_examples=300)
@given(trees(["+", "-", "*", "/", "//", "%"]), st.integers(0, 99), st.integers(0, 99))
def test_arithmetic_is_pythons_but_exact(pair, m, k):
    names = {"M": Fraction(m), "K": Fraction(k), "Fraction": Fraction}
    try:
        expected = eval(pair[1], names)
    except ZeroDivisionError:
        with pytest.raises(ZeroDivisionError):
            parse(pair[0], AXES)({"M": m, "K": k})
    else:
        assert float(parse(pair[0], AXES)({"M": m, "K": k})) == pytest.approx(float(expected))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1 < M <= K != 5", True),
        ("K < M < 100", False),
        ("M == 3 or K / 0 > 1", True),
        ("not K % 32 and M in (1, 3)", True),
        ("K not in [64]", False),
        ("min(M, K, 7) * max(M, K) - -2 ** 2", 196),
        ("sizeof(block_q4_0) + sizeof(q8_1) + sizeof(float16)", 56),
        ("K * 0.1", Fraction(32, 5)),
        ("  K/32 ", 2),
    ],
)
def test_values(text, value):
    assert parse(text, AXES)({"M": 3, "K": 64}) == value


def test_an_axis_may_have_any_name():
    names = {"batch size": 2, "µ": 3, "長さ": 5}
    assert [parse(text, names)(names) for text in ("batch size", "µ * 長さ")] == [2, 15]


@settings(max_examples=500)
@given(st.text(st.sampled_from("MKx 019.+-*/%()<=!,[]'\\\0\né") | st.characters(), max_size=14))
def test_any_text_gives_a_number_or_one_of_our_errors(text):
    with contextlib.suppress(ValueError, Beyond, ArithmeticError):
        assert isinstance(parse(text, AXES)({"M": 3, "K": 64}), int | Fraction)


def test_nothing_is_run(tmp_path):
    for text in (f"open({str(tmp_path / 'x')!r}, 'w')", "K.bit_length()", "x[-1] == K", "x > 0"):
        with pytest.raises(Beyond):
            parse(text, AXES, ["x"])
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(OverflowError):
        parse("9 ** 9 ** 9 ** 9", AXES)({})
    with pytest.raises(ValueError, match="over 300 characters"):
        parse("-" * expressions.MOST_CHARACTERS + "1", AXES)
    assert parse("-" * 298 + "1", AXES)({}) == 1


def solved(texts, **fixed):
    conditions = [Condition((), parse(text, "MNK")) for text in texts]
    return conditions, *sizes.solve(conditions, fixed, sizes.usual("MNK"))


@pytest.mark.parametrize(
    "texts",
    [
        ["K % 4096 == 0"],
        ["K % 1024 == 0", "K > 5000", "M == N + 1"],
        ["M == 2 * K + N", "K >= 1000"],
        ["M * N == 4096", "M < N"],
        ["M % 384 == 0", "M % 1000 == 0"],
        ["M in (512, 1024)", "K % M == 0"],
        ["M < 1"],
    ],
)
def test_sizes_are_found(texts):
    conditions, found, faults = solved(texts)
    assert faults == []
    assert all(one.holds(found) for one in conditions)


@pytest.mark.thorough
@settings(max_examples=60)
@given(st.lists(st.tuples(trees(["+", "%"]), st.sampled_from(["==", "<", ">"])), max_size=2))
def test_what_is_found_holds_and_small_sizes_are_never_missed(parts):
    conditions = [Condition((), parse(f"{tree[0]} {sign} M", AXES)) for tree, sign in parts]
    with contextlib.suppress(sizes.GaveUp):
        found, faults = sizes.solve(conditions, {}, sizes.usual(AXES))
        small = (dict(zip(AXES, two, strict=True)) for two in itertools.product(range(9), repeat=2))
        tried = small if faults else [found]
        assert any(all(one.holds(own) for one in conditions) for own in tried) == (not faults)


def test_the_constraint_that_cannot_be_met_is_named():
    (fault,) = solved(["M > N", "K % 32 == 0", "K % 2 == 1"])[2]
    assert 'no K could be found to make "K % 2 == 1" true, beside "K % 32 == 0"' in fault.message
    (fault,) = solved(["K % 32 == 0"], K=48)[2]
    assert 'with K = 48, "K % 32 == 0" is false' in fault.message
