"""The PTX parser reads back what is written, however it is spaced, and refuses the rest."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelsteps.sim.faults import Unsupported
from kernelsteps.sim.ptx import operands, parser
from kernelsteps.sim.ptx.operands import Address, Name, Pair

many = settings(max_examples=200)
gaps = st.sampled_from(["", " ", "\t", "\n  ", " /* ; { */ ", " // a; b }\n"])
blanks = st.sampled_from(["", " ", "\t\n"])
words = st.from_regex(r"[%$_a-z][a-z0-9_$]{1,6}", fullmatch=True)

# Each draws an operand's text, and what it must be read as.
names = words.map(lambda word: (word, Name(word)))
integers = st.tuples(st.integers(-(2**63), 2**64), st.sampled_from(["{}", "{:#x}", "{}U"])).map(
    lambda pair: (pair[1].format(pair[0]), pair[0])
)
floats = (
    st.floats(allow_nan=False, width=32).map(np.float32).map(lambda x: (f"0f{x.view('u4'):08X}", x))
)
places = st.tuples(words, st.integers(-999, 999), blanks).map(
    lambda one: (f"[{one[0]}{one[2]}+{one[1]}]", Address(Name(one[0], one[1])))
)
pairs = st.tuples(words, words).map(lambda two: ("|".join(two), Pair(*map(Name, two))))
negations = words.map(lambda word: (f"!{word}", Name(word, negated=True)))
vectors = st.lists(names | integers, min_size=1, max_size=4).map(
    lambda items: ("{" + ", ".join(text for text, _ in items) + "}", tuple(x for _, x in items))
)
any_operands = st.lists(
    names | integers | floats | places | pairs | negations | vectors, max_size=4
)
opcodes = st.lists(
    st.sampled_from(["u32", "shared::cta", "L2::128B", "local", "loc", "3d", "m16n8k8"]), max_size=4
).map(lambda modifiers: ".".join(["op", *modifiers]))


def function(body):
    return parser.parse(f".version 8.0\n.visible .entry f()\n{{\n{body}\n}}").functions["f"]


@many
@given(
    st.lists(st.tuples(st.sampled_from(["", "%p1", "!p"]), opcodes, any_operands, gaps), max_size=5)
)
def test_instructions_are_read_back(drawn):
    def text(guard, opcode, items, gap):
        listed = f"{gap},{gap}".join(text for text, _ in items)
        return f"{gap}{'@' * bool(guard)}{guard} {opcode} {gap}{listed}{gap};"

    found = function("".join(text(*one) for one in drawn)).instructions
    assert [(one.guard, one.opcode, operands.parse(one.operands)) for one in found] == [
        (guard, opcode, tuple(value for _, value in items)) for guard, opcode, items, _ in drawn
    ]


@many
@given(st.lists(st.integers(0, 3), min_size=1, max_size=5), gaps)
def test_each_pair_of_braces_has_its_own_names(lengths, gap):
    body = "".join(f"{{{gap}.reg .pred p; bra done;{' op;' * n} done:{gap}}}" for n in lengths)
    branches = [one for one in function(body).instructions if one.opcode == "bra"]
    assert [one.scope.find("done") for one in branches] == np.cumsum(np.add(lengths, 1)).tolist()
    assert len({one.scope.find("p") for one in branches}) == len(lengths)


@many
@given(
    st.sampled_from([8, 16, 32, 64]), st.lists(st.integers(1, 99), max_size=3), st.integers(0, 10)
)
def test_a_variables_size_and_alignment(bits, lengths, power):
    axes = "".join(f"[{length}]" for length in lengths)
    (variable,) = function(f".local .align {2**power} .b{bits} v{axes};").variables
    assert (variable.size, variable.alignment) == (bits // 8 * np.prod(lengths), 2**power)


SAMPLE = """.reg .b32 %r<3>; .shared .align 4 .b8 tile[64];
.loc 1 7 3
L: @!%p1 ld.shared::cta.v2.u32 {%r1, %r2}, [tile+8]; mov.f32 %f, 0f3F800000; call (r), g, (a, b);"""


@settings(max_examples=1000)
@given(
    st.integers(0, len(SAMPLE)),
    st.integers(0, 6),
    st.text('{}[]();:,.@!|+-<>0x%e \n"é', max_size=4),
)
def test_damaged_text_is_read_or_refused_but_never_crashes(start, length, noise):
    with contextlib.suppress(Unsupported):
        for instruction in function(SAMPLE[:start] + noise + SAMPLE[start + length :]).instructions:
            assert isinstance(operands.parse(instruction.operands), tuple)


def test_lines_follow_inlining_and_skip_line_zero():
    body = ".loc 1 9 3\n.loc 2 4 1, function_name $L, inlined_at 1 9 3\nop;\n.loc 1 0 0\nop;"
    assert [one.positions for one in function(body).instructions] == [((2, 4), (1, 9))] * 2


@pytest.mark.parametrize(
    ("symbol", "name"),
    [("_ZZ4gemmE6a_tile", "a_tile"), ("_ZZ1fE2s2_0", "s2"), ("_ZN2ns5tableE", "table"), ("x", "x")],
)
def test_plain_names(symbol, name):
    assert parser.plain_name(symbol) == name
