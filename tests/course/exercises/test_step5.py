"""Likely attempts at step 5's exercises."""

import pytest

from tests.course.exercises.attempts import attempt

OVERRUN, WRONG = "access out of bounds", "wrong output"
SUBTRACTED = "__vsub4(codes, 0x08080808)"


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "old", "new", "reason"),
    [
        ("zero_points", "if (m >= M || n >= N) return;", "", OVERRUN),
        ("zero_points", "m >= M || ", "", OVERRUN),
        ("zero_points", " || n >= N", "", OVERRUN),
        ("zero_points", "K * a.zero * w.zero", "0", WRONG),
        ("zero_points", "K * a.zero * w.zero", "a.zero * w.zero", WRONG),
        ("zero_points", "w.zero * a.sum", "w.zero * w.sum", WRONG),
        ("zero_points", "const int compensation", "const float compensation", WRONG),
        ("subtract_first", "if (row >= N) return;", "", OVERRUN),
        ("subtract_first", SUBTRACTED, "codes ^ 0x08080808", WRONG),
        ("subtract_first", SUBTRACTED, "(codes + 0x78787878) ^ 0x80808080", ""),
        ("loud_tokens", "if (row >= N) return;", "", OVERRUN),
        ("loud_tokens", "a.sum()", "float(a.s)", WRONG),
        ("loud_tokens", "a.sum()", "fminf(a.s, 65504)", WRONG),
        ("loud_tokens", "a.sum()", "float(a.d) * a.sum_of_codes()", ""),
        ("loud_tokens", "float(w.m)", "-8 * float(w.d)", WRONG),
        ("two_bit_dot", "a.sum()", "float(a.s)", WRONG),
        ("two_bit_dot", "if (row >= N) return;", "", OVERRUN),
        ("two_bit_dot", " - 2 * a.sum()", "", WRONG),
        ("two_bit_dot", "[i % 2] >> (i / 2 * 2)", "[i / 4] >> (i % 4 * 2)", WRONG),
        ("two_bit_dot", "a.sum()", "float(a.d) * a.sum_of_codes()", ""),
        (
            "two_bit_dot",
            "sumi = __dp4a(codes, a.word(i), sumi);",
            "for (int j = 4 * i; j < 4 * i + 4; ++j) sumi += w.code(j) * a.codes[j];",
            "too slow",
        ),
    ],
)
def test_an_attempt(name, old, new, reason):
    assert attempt(name, (old, new)).reason == reason


def test_two_bit_codes_may_be_centred_first():
    centred = "__dp4a(codes,", "__dp4a(int(__vsub4(codes, 0x02020202)),"
    assert attempt("two_bit_dot", centred, (" - 2 * a.sum()", "")).state == "passed"
