"""The summary compares each stage with a kernel that was timed on the same shape."""

import pytest

from kernelsteps.bench import stored
from kernelsteps.bench.report import page, summary, summary_plot
from kernelsteps.cli import measuring, terminal
from kernelsteps.course.exercises import catalogue
from kernelsteps.measure.results import Entry, EstimatedEntry, EstimatedRace, Race, Timing, load
from kernelsteps.ops.ladders import STAGES
from kernelsteps.runtime import sources

STORED = load(stored.FOLDER / stored.FILE)
SHAPE = (64, 64, 64)


def timed(kernel, seconds):
    if seconds is None:
        return Entry(kernel=kernel, status="unavailable")
    return Entry(
        kernel=kernel, status="ok", seconds=Timing(median=seconds, low=seconds, high=seconds)
    )


def race(times, dtype="float32", shape=SHAPE, peer=1.0):
    entries = tuple(timed(*pair) for pair in times.items())
    problem = {"ladder": "gemm", "dtype": dtype, "shape": shape}
    return Race(**problem, kind="rungs", peer=timed("cuBLAS", peer), entries=entries)


def rows(*races, estimated=()):
    return summary.rows(STORED.model_copy(update={"races": races}), estimated)


def figures(shown):
    return [(row.best.kernel, row.before_name, row.gain, row.of_peer) for row in shown]


def test_the_stored_run_has_every_stage_against_a_kernel_on_the_same_shape():
    shown = summary.rows(STORED)
    assert sorted({row.best.step for row in shown}) == list(range(1, len(STAGES) + 1))
    assert all(row.gain and row.of_peer for row in shown)
    assert all(row.before.work.shape == row.best.work.shape for row in shown)
    starred = [row.best.step for row in shown if row.before_name.endswith("*")]
    assert starred == [3, 5]
    assert len(page.stage_table(STORED).rows) == len(shown) <= 12


def test_a_stage_is_its_fastest_rung_and_not_its_last():
    times = {"gemm_naive": 64, "gemm_coalesced": 16, "gemm_vector_loads": 2, "gemm_warp_tiles": 4}
    assert figures(rows(race(times), race({"gemm_mma": 0.5}, "float16", peer=0.25))) == [
        ("gemm_coalesced", "first rung", 4, 1 / 16),
        ("gemm_vector_loads", "step 1", 8, 1 / 2),
        ("gemm_mma", "step 2*", 4, 1 / 2),
    ]


def test_another_shape_is_never_the_one_before():
    other = race({"gemm_warp_tiles": 2}, shape=(8, 8, 8))
    assert figures(rows(other, race({"gemm_mma": 1}, "float16")))[-1] == ("gemm_mma", "", None, 1)


def test_rungs_and_peers_without_a_time_leave_gaps():
    shown = rows(
        race({"gemm_naive": None, "gemm_coalesced": 2, "gemm_warp_tiles": None}, peer=None)
    )
    assert figures(shown) == [("gemm_coalesced", "", None, None)]
    assert summary_plot.plot(shown, "T4") is None


def test_each_shape_that_was_asked_for_has_a_row():
    races = (race({"gemm_naive": 1}, shape=(size,) * 3) for size in (8, 16))
    labels = [row[0] for row in summary.table(rows(*races), "T4").rows]
    assert labels == ["1: float32 GEMM, 8³", "1: float32 GEMM, 16³"]


def test_every_project_is_compared_with_its_own_step():
    steps = {project.name: STAGES.index(project.stage) + 1 for project in catalogue.PROJECTS}
    assert steps.items() <= summary.PROJECT_STEPS.items()
    shown = rows(race({"gemm_warp_tiles": 2, "gemm_fp32_pipelined": 1, "my_tiled_gemm (yours)": 1}))
    assert figures(shown) == [
        ("gemm_warp_tiles", "", None, 1 / 2),
        ("my_tiled_gemm (yours)", "step 2", 2, 1),
        ("gemm_fp32_pipelined", "step 2", 2, 1),
    ]
    assert "Yours: float32 GEMM" in summary_plot.plot(shown, "T4").alt


def test_estimates_have_their_own_columns_and_an_edit_is_marked_only_there():
    entries = (
        EstimatedEntry(kernel="gemm_naive", status="ok", seconds=30e-6),
        EstimatedEntry(kernel="gemm_coalesced", status="ok", seconds=10e-6, edited=True),
    )
    estimated = EstimatedRace(
        ladder="gemm", dtype="float32", shape=SHAPE, card="A", entries=entries
    )
    measured = race({"gemm_naive": 40e-6, "gemm_coalesced": 20e-6}, peer=5e-6)
    table = summary.table(rows(measured, estimated=[estimated]), "A (stored run)", "A")
    assert dict(zip(table.header[3:], table.rows[0][3:], strict=True)) == {
        "Estimated µs": "≈10.0†",
        "Estimated × before": "≈3.00†",
        "Measured µs": "20.0",
        "Measured × before": "2.00",
        "Measured × peer": "0.25",
    }
    assert "† This estimate includes your edits to gemm_coalesced." in table.notes


def test_a_row_without_an_estimate_is_explained():
    every = load(stored.FOLDER / "estimates" / stored.FILE).estimates
    one_token = [race for race in every if race.ladder == "w4a16" and race.shape[0] == 1]
    sweep = [race for race in every if race.ladder == "w4a16"]

    def is_explained(estimates):
        notes = page.stage_table(STORED.model_copy(update={"estimates": estimates})).notes
        return any("one token only" in note for note in notes)

    assert is_explained(one_token) and not is_explained(sweep) and not is_explained(())


def test_a_file_of_the_first_release_has_a_summary():
    released = load(sources.BUNDLED / "tests/measure/results_format_1.json")
    assert [row[1] for row in page.stage_table(released).rows][:2] == [
        "gemm_coalesced",
        "gemm_warp_tiles",
    ]


@pytest.mark.parametrize(
    "estimates", [(), load(stored.FOLDER / "estimates" / stored.FILE).estimates]
)
def test_each_row_fits_on_a_line_of_a_narrow_terminal(estimates, monkeypatch, capsys):
    narrow = terminal.PlainConsole(width=80, force_terminal=True, color_system=None)
    for module in (terminal, measuring):
        monkeypatch.setattr(module, "console", narrow)
    shapes = {race.shape for race in STORED.races if race.kind == "rungs"}
    own = [race for race in estimates if race.shape in shapes]  # the others are a lesson's
    races = [race for race in STORED.races if race.ladder != "gemm_draw"]  # it has its own table
    results = STORED.model_copy(update={"races": races, "seed": None, "estimates": own})
    measuring._print_results(results, every_table=False)
    lines = capsys.readouterr().out.splitlines()
    for row in page.stage_table(results).rows:
        assert any(row[0] in line and line.rstrip().endswith(row[-1]) for line in lines)
    assert len(lines) < 30
