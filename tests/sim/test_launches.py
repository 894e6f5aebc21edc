"""Counters, printf, the choice of backend, and the limits on time and memory."""

import _thread
import signal
import threading
import tracemalloc

import numpy as np
import pytest

import kernelsteps as ks
from kernelsteps.runtime import simulator
from tests.sim.support import diagnosis, kernel, zeros

LONG = kernel("for (int i = 0; i < n; ++i) x[t % 64] = n - 1;", "volatile int* x, int n")


def test_counters_in_total_and_by_line():
    body = """__shared__ int s[32][32];
              s[t][0] = x[8 * t];
              __syncthreads();
              if (t < 8) x[t] = s[t][0];"""
    report = kernel(body).simulate((1,), (32,), (zeros(256),))
    store, load = report.lines[4], report.lines[6]
    assert (store.global_load_sectors, store.shared_store_wavefronts) == (32, 32)
    assert (load["global_store_sectors"], load["shared_load_conflicts"]) == (1, 7)
    assert (report.lines[5].barrier_instructions, report.lines[5].active_lanes) == (1, 32)
    assert report.source[5] == "__syncthreads();"
    for name, total in report.counters.items():
        assert sum(line[name] for line in report.lines.values()) == total
    kinds = [count for name, count in report.counters.items() if name.endswith("_instructions")]
    assert sum(kinds) == report.counters.instructions
    assert "Counted on PTX" in str(report)
    with pytest.raises(AttributeError, match="no counter 'sectors'"):
        _ = report.counters.sectors


def test_a_divergent_warp_runs_both_sides_with_fewer_lanes():
    body = "if (t / split % 2)\natomicAdd(x, 1);\nelse\natomicOr(x + 1, 1);"
    choose = kernel(body, "int* x, int split")
    apart, together = (choose.simulate((1,), (64,), (zeros(), n)).lines[6] for n in (1, 32))
    assert (apart.global_atomic_requests, apart.active_lanes / apart.instructions) == (2, 16)
    assert (together.global_atomic_requests, together.active_lanes / together.instructions) == (
        1,
        32,
    )


def test_counts_grow_with_the_grid_and_memory_does_not():
    def measure(blocks):
        tracemalloc.start()
        report = LONG.simulate((blocks,), (256,), (zeros(), 2))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return report.counters, peak

    measure(1)
    (few, small), (many, large) = measure(256), measure(256 * 30)
    assert dict(many) == {name: 30 * count for name, count in few.items()}
    assert large < 1.5 * small


def test_an_empty_grid_has_a_report():
    assert not any(LONG.simulate((0,), (1,), (zeros(), 1)).counters.values())


def test_printf(capsys):
    body = r"""printf("%d|%5.2f|%-4s|%llu|%#x|%c|%e|%*d|%hd|100%%\n",
                 -t, t / 4.0f, t ? "{0}" : "%s", 1ull << 40, 255, 'a' + t, 1e10, 3, 7, 65535);"""
    kernel(body, "").simulate((2,), (1,), ())
    assert capsys.readouterr().out == (
        "0| 0.00|%s  |1099511627776|0xff|a|1.000000e+10|  7|-1|100%\n"
        "-1| 0.25|{0} |1099511627776|0xff|b|1.000000e+10|  7|-1|100%\n"
    )


def test_printf_where_python_differs_from_c(capsys):
    kernel('printf("%.*f|%#o|%+u|%#x", -1, 1.5, 8, 3, 0);', "").simulate((1,), (1,), ())
    assert capsys.readouterr().out == "1.500000|010|3|0"


def test_what_was_printed_before_a_fault_is_shown(capsys):
    diagnosis(kernel('printf("here"); x[99] = 1;').simulate, (1,), (1,), (zeros(),))
    assert capsys.readouterr().out == "here"


def test_the_step_limit_can_be_raised(monkeypatch):
    monkeypatch.setenv("KERNELSTEPS_MAX_STEPS", "1000")
    assert "max_steps" in str(diagnosis(LONG.simulate, (1,), (1,), (zeros(), 1000)))
    with ks.use_backend("sim", max_steps=100_000):
        LONG.simulate((1,), (1,), (x := zeros(), 1000))
    assert x[0] == 999


def test_a_launch_that_would_take_hours_is_refused():
    with pytest.raises(ValueError, match=r"Try about [\d,]+ blocks.*KERNELSTEPS_MAX_SECONDS"):
        LONG.simulate((10**9,), (256,), (x := zeros(), 2))
    assert not x.any()


def test_a_large_grid_in_an_endless_loop_is_told_so():
    with pytest.raises(ValueError, match=r"a loop may be endless:\n    kernel\.cu:3"):
        LONG.simulate((10**6,), (256,), (zeros(), 10**9))


def test_a_product_that_would_take_hours_is_refused_before_it_is_copied():
    huge = np.broadcast_to(np.float16(1), (10**6, 10**6))
    with ks.use_backend("sim"), pytest.raises(ValueError, match=r"sizes of 512.*max_seconds"):
        ks.matmul(huge, huge)


def test_progress_is_shown_and_wiped(monkeypatch, capsys):
    monkeypatch.setattr(simulator, "QUIET_SECONDS", 0)
    LONG.simulate((128,), (256,), (zeros(), 2))
    *_, shown, wiped, last = capsys.readouterr().err.split("\r")
    assert ("Simulating f: " in shown, wiped.strip(), last) == (True, "", "")


def test_ctrl_c_stops_a_launch_and_changes_nothing(request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    LONG.simulate((1,), (1,), (zeros(), 1))
    x = zeros()
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, _thread.interrupt_main).start()
        LONG.simulate((1,), (1,), (x, 10**9), max_steps=10**12)
    assert not x.any()


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"name": "cpu"}, "'gpu' or 'sim'"),
        ({"name": "sim", "max_steps": 0}, "max_steps is 0"),
        ({"name": "sim", "max_seconds": "9"}, "max_seconds is '9'"),
    ],
)
def test_a_bad_choice_is_refused(options, text):
    with pytest.raises(ValueError, match=text), ks.use_backend(**options):
        pass


@pytest.mark.parametrize("variable", ["BACKEND", "MAX_STEPS", "MAX_SECONDS"])
def test_a_bad_variable_is_named(monkeypatch, variable):
    monkeypatch.setenv("KERNELSTEPS_BACKEND", "sim")
    monkeypatch.setenv(f"KERNELSTEPS_{variable}", "lots")
    with pytest.raises(ks.SetupError, match=f"KERNELSTEPS_{variable} is 'lots'"):
        ks.arange(3)


def test_malloc_runs_out_and_free_makes_room():
    body = """
      void* volatile held[9];
      for (int i = 0; i < 9; ++i) x[i] = (held[i] = malloc(1 << 20)) != nullptr;
      free(held[0]);
      x[9] = (held[0] = malloc(1 << 20)) != nullptr;"""
    x = zeros(10)
    kernel(body).simulate((1,), (1,), (x,))
    assert x.tolist() == [1] * 8 + [0, 1]
