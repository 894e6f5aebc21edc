"""printf's limit, and its fields, against the C library's."""

import ctypes
import struct
import tracemalloc

import pytest

from kernelsteps.sim.exec import printf
from kernelsteps.sim.exec.printout import MOST_CHARACTERS
from tests.sim.support import kernel

STOP = "\n[printf stops after 100,000 characters: print from fewer threads]\n"
HUGE = 2_000_000_000


@pytest.mark.parametrize(
    ("arguments", "start", "filling"),
    [
        (f'"%{HUGE}d", 1', "", " "),
        (f'"%-{HUGE}s", "a"', "a", " "),
        (f'"%0{"9" * 5000}d", -1', "-", "0"),
        (f'"%*a", {HUGE}, 1.0', "", " "),
        ('"%*c", -2147483647 - 1, 65', "A", " "),
        (f'"%#.{HUGE}x", 1', "0x", "0"),
        (f'"%.*f", {HUGE}, 0.5', "0.5", "0"),
        (f'"%*.*e", {HUGE + 8}, {HUGE}, 1.0', "  1.", "0"),
        (f'"{"%90000d" * 1000}"', " " * 89999 + "0", " "),
    ],
    ids=range(9),
)
def test_the_limit_holds_for_any_width_or_precision(capsys, arguments, start, filling):
    talker = kernel(f"printf({arguments});", "")
    talker.simulate((0,), (1,), ())  # only compiles
    tracemalloc.start()
    try:
        talker.simulate((1,), (2,), ())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert capsys.readouterr().out == start.ljust(MOST_CHARACTERS, filling) + STOP
    assert peak < 50 << 20


def test_a_precision_that_adds_nothing_takes_no_room(capsys):
    kernel(f'printf("%.{HUGE}s|%4.{HUGE}g|%.{HUGE}f", "ab", 0.5, 1 / 0.0);', "").simulate(
        (1,), (1,), ()
    )
    assert capsys.readouterr().out == "ab| 0.5|inf"


@pytest.mark.parametrize("letter", "duXofeg")
@pytest.mark.parametrize("flags", ["", "-", "#", "+", " ", "0", "#0"])
def test_what_fits_is_how_the_whole_field_starts(letter, flags):
    code, c_type = ("i", ctypes.c_int) if letter in "duXo" else ("d", ctypes.c_double)
    whole, room = ctypes.create_string_buffer(10_000), 30
    for value in (7, -7, 0) if code == "i" else (-0.1, 1e300, 5e-324, 0.0):
        for sizes in ("", "9", "9.0", "9.3", "40", "5000", ".5000", "5010.5000", "5400.5000"):
            template = f"%{flags}{sizes}{letter}"
            ctypes.CDLL(None).snprintf(whole, len(whole), template.encode(), c_type(value))
            arguments = printf.PrintfArguments(struct.pack(code, value), str)
            assert printf.formatted(template, arguments, room) == whole.value.decode()[:room]
