"""The studies' contests at small sizes, their tables, and the stored runs."""

from dataclasses import replace

import pytest
import torch

import kernelsteps as ks
from kernelsteps import cli
from kernelsteps.bench import stored, studies
from kernelsteps.bench.report.study_report import StudyReport
from kernelsteps.bench.suites import bitsandbytes_family, operators, small_backward
from kernelsteps.course import lesson
from kernelsteps.measure.results import Entry
from kernelsteps.measure.trials import seeded

CONTESTS = {
    "product": lambda: operators.product(seeded(), (24, 40, 256), splits=[2]),
    "fp8": lambda: operators.product(seeded(), (24, 48, 272), torch.float8_e4m3fn),
    "epilogues": lambda: operators.epilogues(seeded(), (24, 40, 64)),
    "grouped": lambda: operators.grouped(seeded(), 3, (1, 20), 24, 64),
    "convolution": lambda: operators.convolution(seeded(), 2, 8, 5, 2, last=True),
}


@pytest.mark.thorough
@pytest.mark.parametrize("make", CONTESTS.values(), ids=CONTESTS)
def test_a_contest_passes_ours_and_fails_what_is_slightly_off_or_unwritten(make):
    contest = make()
    assert {entry.status for entry in contest.entries()} == {"ok"}
    name, run = list(contest.ours.items())[-1]
    for broken in (lambda index, c: [run(index, c), c.mul_(1.05)], lambda index, c: None):
        assert replace(contest, ours={name: broken}).entries()[0].status == "wrong"


@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        (bitsandbytes_family.conversion, ("nf4", torch.float16, (3, 128), False)),
        (bitsandbytes_family.conversion, ("dynamic8", torch.bfloat16, (2, 4096), True)),
        (bitsandbytes_family.nf4_layer, ((3, 32, 128),)),
        (bitsandbytes_family.int8_layer, ((3, 32, 128),)),
    ],
)
def test_a_contest_judges_what_ours_return_and_its_rivals_run(make, arguments):
    contest = make(seeded(), *arguments)
    assert {entry.status for entry in contest.entries()} == {"ok"}
    off = replace(contest, returned=lambda own: contest.returned(own) * 1.02)
    assert off.entries()[0].status == "wrong"
    for rival in (contest.peer[1], *contest.others.values()):
        assert rival(0, contest.result) is not None


@pytest.mark.parametrize("name", ["add_rmsnorm", "mul by a row"])
def test_a_backward_pass_is_checked_before_it_is_timed(name):
    case = next(case for case in small_backward.CASES if case.name == name)
    backward = small_backward.Pass(case, torch.float32, batch=2)
    assert backward.entry().status == "ok"
    right = backward.run()
    for wrong in range(len(right)):
        backward.run = lambda wrong=wrong: [x * 1.001 ** (i == wrong) for i, x in enumerate(right)]
        assert backward.entry().status == "wrong"


@pytest.mark.parametrize("name", studies.STUDIES)
def test_every_study_is_stored_whole(name):
    with ks.use_backend("sim"):
        assert "(stored run)" in repr(lesson.study(name))
    races = stored.study(name).races
    assert len(races) == len(studies.STUDIES[name].jobs)
    assert all(race.ratio(entry) for race in races for entry in race.entries)


def test_a_table_says_what_a_card_lacks():
    results = stored.study("fp8")
    peer = Entry(kernel="torch._scaled_mm", status="unavailable", note="needs SM89")
    races = [race.model_copy(update={"peer": peer}) for race in results.races]
    table = StudyReport(results.model_copy(update={"races": races})).table()
    assert table.rows[0][1] == "unavailable"
    assert table.rows[0][2].endswith(" µs")
    assert table.notes == ["torch._scaled_mm is unavailable: needs SM89"]


@pytest.mark.thorough
@pytest.mark.parametrize("error", [torch.OutOfMemoryError, MemoryError, ks.ModelError])
def test_a_full_card_stops_the_command_and_not_the_lesson(error, monkeypatch, capsys, tmp_path):
    def job(name):
        raise error("full")

    monkeypatch.setattr(studies.backends, "backend", lambda: "gpu")
    monkeypatch.setitem(studies.STUDIES, "llama", replace(studies.STUDIES["llama"], jobs=[job]))
    assert "(stored run)" in repr(lesson.study("llama"))
    assert "stored run, since the card has too little free memory" in capsys.readouterr().out
    monkeypatch.setattr("sys.argv", ["kernelsteps", "study", "llama", "--out", str(tmp_path)])
    with pytest.raises(SystemExit, match="2"):
        cli.main()
    assert "too little free memory for the study llama" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_an_unknown_study():
    with pytest.raises(ValueError, match="no study 'gemm': choose from fp8, "):
        lesson.study("gemm")
