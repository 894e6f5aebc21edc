"""What the runner makes of each call, and in what order it checks, frees and times."""

import weakref

import pytest
import torch

from kernelsteps.measure import runner, timer
from kernelsteps.measure.case import (
    UNRECORDED,
    Baseline,
    BenchmarkCase,
    Candidate,
    Comparison,
    deferred,
    rotating,
)
from kernelsteps.measure.checker import Expectation, Verdict
from kernelsteps.measure.results import Entry, Timing
from kernelsteps.runtime.errors import CardLimitError, CompileError, KernelError
from tests.bench.pretence import SECONDS

pytestmark = pytest.mark.usefixtures("races")


def idle(index):
    pass


def right():
    return Verdict(0, 0.5)


def entered(trial, edges=None, **options):
    (entry,) = runner.check(
        BenchmarkCase(UNRECORDED, [Candidate("rung", idle, trial, edges)], **options)
    )
    return entry


def raising(error):
    def trial(*_):
        raise error

    return trial


@pytest.mark.parametrize(
    ("trial", "fields"),
    [
        (lambda: Verdict(0, 0.25), {"status": "ok", "error": 0.25}),
        (lambda: Verdict(3, 9.0, "3 are off"), {"status": "wrong", "note": "3 are off"}),
        (raising(CompileError("no such name")), {"status": "wrong", "note": "no such name"}),
        (
            raising(CardLimitError("gemm: it needs SM90. Leave `kernel` out")),
            {"status": "unavailable", "note": "it needs SM90"},
        ),
    ],
)
def test_a_trial_becomes_an_entry(trial, fields):
    assert entered(trial) == Entry(kernel="rung", **fields)


def test_a_fault_ends_the_race():
    with pytest.raises(KernelError, match="illegal address"):
        entered(raising(KernelError("illegal address")))


def test_ragged_shapes_are_tried_only_after_a_pass():
    assert entered(right, lambda: Verdict(0, 0.9)).error == 0.5
    assert entered(right, lambda: Verdict(1, 2.0, "at an edge")).note == "at an edge"
    assert entered(lambda: Verdict(1, 2.0, "inside"), pytest.fail).note == "inside"


def test_a_strict_case_raises():
    with pytest.raises(KernelError, match="rung is wrong: 3 are off"):
        entered(lambda: Verdict(3, 9.0, "3 are off"), strict=True)
    with pytest.raises(CompileError):
        entered(raising(CompileError("no such name")), strict=True)
    with pytest.raises(RuntimeError, match="refused"):
        refusing = Baseline("peer", raising(RuntimeError("refused")))
        runner.timed(BenchmarkCase(UNRECORDED, [refusing], strict=True))


def test_only_what_is_right_and_can_run_is_timed_and_in_its_order(races):
    calls = [
        Baseline("peer", idle, "a note"),
        Candidate("wrong", pytest.fail, lambda: Verdict(1, 2.0)),
        Baseline("missing", deferred(raising(RuntimeError("\nnot installed\nmore")))),
        Candidate("right", idle, right, counts={"bytes": 3}),
    ]
    race = runner.race(BenchmarkCase(UNRECORDED, calls, ["peer"]), "study")
    assert races == [["peer", "right"]]
    assert (race.ladder, race.peer.note, race.peer.seconds.median) == ("study", "a note", SECONDS)
    wrong, missing, timed = race.entries
    assert (wrong.status, wrong.seconds) == ("wrong", None)
    assert (missing.status, missing.note) == ("unavailable", "not installed")
    assert (race.ratio(timed), timed.counts) == (1, {"bytes": 3})


@pytest.mark.parametrize(
    ("peers", "fastest", "peer"),
    [
        ("32", False, "3"),
        ("32", True, "2"),
        ("03", False, "3"),
        ("03", True, "3"),
        ("0", True, "0"),
    ],
)
def test_the_choice_of_the_peer(monkeypatch, peers, fastest, peer):
    def as_named(runs, sets):
        return {name: Timing(median=int(name), low=1, high=9) for name in runs}

    monkeypatch.setattr(timer, "in_graphs", as_named)
    calls = [Baseline("0", raising(RuntimeError())), *(Baseline(name, idle) for name in "123")]
    race = runner.race(BenchmarkCase(UNRECORDED, calls, list(peers), fastest_peer=fastest), "study")
    assert race.peer.kernel == peer
    assert "".join(entry.kernel for entry in race.entries) == "0123".replace(peer, "")


def test_a_shared_reference_is_made_once_and_is_gone_before_the_baselines_run():
    made, output = [], torch.empty(3)

    def expect():
        expected = Expectation(torch.ones(3).double(), torch.zeros(()))
        made.append(weakref.ref(expected.exact))
        return expected

    def baseline(index):
        assert [reference() for reference in made] == [None]
        assert getattr(torch.backends.cuda.matmul, "fp32_precision", "ieee") == "ieee"

    comparison = Comparison(expect, output)
    calls = [
        Baseline("peer", baseline),
        Candidate("writes", lambda _: output.fill_(1), comparison),
        Candidate("leaves the last one's result", idle, comparison),
    ]
    entries = runner.timed(BenchmarkCase(UNRECORDED, calls))
    assert [entry.status for entry in entries.values()] == ["ok", "ok", "wrong"]


def test_outputs_rotate_from_the_given_one():
    out = rotating(output := torch.empty(3), sets=5)
    assert out(0) is out(2) is output and out(1) is not output
