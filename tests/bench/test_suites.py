"""Every suite's case goes through the runner, at a small size and with made-up times."""

from dataclasses import replace

import pytest
import torch

import kernelsteps as ks
from kernelsteps.bench import stored, studies, work
from kernelsteps.bench.report.model_report import FileSpeeds
from kernelsteps.bench.report.study_report import StudyReport
from kernelsteps.bench.suites import (
    ablation,
    attention,
    attention_studies,
    bandwidth,
    bitsandbytes_family,
    gemm,
    ggml_formats,
    host,
    humming_peer,
    model_files,
    model_parts,
    operators,
    optimizers,
    scaled,
    small,
    small_backward,
    w4a8,
    w4a16,
    whole_model,
)
from kernelsteps.measure import runner
from kernelsteps.measure.checker import Verdict
from kernelsteps.measure.problem import Problem
from kernelsteps.measure.results import Timing
from kernelsteps.measure.trials import seeded
from kernelsteps.model import shapes, toy
from kernelsteps.runtime.dtypes import FLOAT16, FLOAT32, INT8
from kernelsteps.tune import gemm as tuning
from tests.bench.pretence import SECONDS
from tests.model.mixed import WIDE

pytestmark = pytest.mark.usefixtures("races")

OF_CARD = bandwidth.of_card


@pytest.fixture
def edges(monkeypatch):
    """The rungs that were sent to the ragged shapes, which they all pass unseen."""
    sent = []
    monkeypatch.setattr(Problem, "check", lambda _, kernel: sent.append(kernel) or Verdict(0, 0.0))
    return sent


def names(race):
    """Without Humming, which a race has only where it is installed."""
    return [e.kernel for e in (*race.entries, race.peer) if e.kernel != humming_peer.HUMMING]


@pytest.mark.parametrize(
    ("problem", "rung", "turns"),
    [
        (gemm.GemmProblem((8, 8, 8), FLOAT32, "NN"), "gemm_naive", ["gemm_naive", "cuBLAS"]),
        (w4a8.W4A8Problem((1, 8, 32), FLOAT16), "w4a8_naive", ["cuBLAS", "w4a8_naive"]),
        (
            w4a16.W4A16Problem((1, 8, 32), FLOAT16),
            "w4a16_naive",
            ["w4a16_naive", w4a16.READING, "cuBLAS"],
        ),
        (
            scaled.ScaledProblem((1, 8, 32), INT8),
            "gemm_few_rows",
            ["float16 cuBLAS", "gemm_few_rows"],
        ),
        (
            attention.AttentionProblem((1, 1, 1, 4, 4, 8), FLOAT32),
            "attention_naive",
            ["attention_naive"],
        ),
    ],
)
def test_a_named_rung_is_checked_on_ragged_shapes_and_timed(races, edges, problem, rung, turns):
    race = problem.race([rung])
    assert (races, edges) == ([turns], [rung])
    assert (race.ladder, race.kind, race.layout) == (problem.ladder, "rungs", problem.layout)
    assert race.rate(race.entries[0]) == pytest.approx(problem.flops / SECONDS / 1e12)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "problem",
    [
        gemm.GemmProblem((32, 32, 32), INT8, "NT"),
        w4a16.W4A16Problem((2, 8, 32), FLOAT16),
        w4a8.W4A8Problem((2, 8, 32), FLOAT16),
        scaled.ScaledProblem((2, 8, 32), FLOAT16),
        attention.AttentionProblem((1, 1, 1, 4, 4, 64), FLOAT16, "causal"),
        attention.Training((1, 1, 1, 4, 4, 64), FLOAT16),
    ],
    ids=lambda problem: problem.ladder,
)
def test_the_librarys_choice_has_the_entries_of_the_stored_run(edges, problem):
    race = problem.race()
    old = next(r for r in stored.whole().races if (r.ladder, r.kind) == (race.ladder, "dispatch"))
    assert race.entries[0].seconds and not edges and race.kind == "dispatch"
    assert names(race)[1:-1] == names(old)[1:-1] or problem.ladder.startswith("attention")
    assert len(names(race)) == len(names(old))


def test_a_layers_rung_meets_the_ragged_shapes_only_on_one_token(edges):
    assert w4a16.W4A16Problem((2, 8, 32), FLOAT16).race(["w4a16_naive"]).entries[0].seconds
    assert not edges


@pytest.mark.thorough
def test_depths_and_the_ablation_have_their_own_entries(edges):
    problem = gemm.GemmProblem((16, 16, 64), FLOAT16, "NT")
    race = replace(problem, depths=(2, 3)).race(["gemm_cp_async"])
    assert names(race) == ["gemm_cp_async, 2 stages", "gemm_cp_async, 3 stages", "cuBLAS"]
    race = ablation.race(problem)
    assert names(race) == [ablation.BEFORE, *ablation.CHANGES, "cuBLAS"]
    assert all(entry.seconds for entry in race.entries)


def test_the_overlaps_race_compiles_the_rung_with_and_without_it():
    problem = attention.AttentionProblem((1, 1, 1, 64, 256, 64), FLOAT16)
    off, on = (
        work.launches_of(problem, name)["attention_overlap"] for name in ablation.OVERLAP[1:]
    )
    assert (off.grid, off.block) == (on.grid, on.block)
    assert "wgmma.wait_group.sync.aligned 1" in on.kernel.ptx
    assert "wgmma.wait_group.sync.aligned 1" not in off.kernel.ptx
    assert problem.attempt(attention.NO_OVERLAP).passed


STUDIES = {
    "few_rows": (operators.product, (8, 8, 16)),
    "epilogues": (operators.epilogues, (8, 8, 16)),
    "grouped": (operators.grouped, 2, (1, 8), 8, 16),
    "channels_last": (operators.convolution, 1, 8, 3, 2, True),
    "tuning": (tuning.case, (8, 8, 16)),
    "nf4": (bitsandbytes_family.nf4_layer, (3, 32, 128)),
    "blockwise": (bitsandbytes_family.conversion, "nf4", torch.float16, (3, 128), True),
    "llm_int8": (bitsandbytes_family.int8_layer, (3, 32, 128)),
    "adam32": (optimizers.case, 32, torch.bfloat16, (8, 8)),
    "small_backward": (small_backward.case, small_backward.OPERATORS[0], torch.float32, 2),
    "host": (host.product, 8),
    "llama": (whole_model.formats_case, 1),
    "llama_fusions": (model_files.fusions_case,),
    "ggml_formats": (ggml_formats.case, "q6_k", 3, (32, 256)),
    "attention_paged": (attention_studies.paged_case, (1, 2, 1, 1, 40, 16)),
    "llama_parts": (model_parts.case,),
    "llama_stages": (whole_model.stages_case, 2),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", STUDIES)
def test_a_studys_case_has_the_entries_of_its_stored_run(monkeypatch, name):
    monkeypatch.setitem(shapes.CONFIGS, shapes.SMALL, replace(toy.TINY, layers=1))
    monkeypatch.setattr(shapes, "LARGE", shapes.SMALL)
    monkeypatch.setattr(whole_model, "CONTEXT", 2)
    monkeypatch.setattr(tuning.candidates, "tiles_and_splits", lambda *_: [])
    monkeypatch.setattr(tuning.candidates, "refinements", lambda *_: [])
    if name == "llama_fusions":  # K-quants need widths that are multiples of 256
        monkeypatch.setitem(shapes.CONFIGS, shapes.SMALL, WIDE)
    make, *arguments = STUDIES[name]
    race, results = runner.race(make(seeded(), *arguments), name), stored.study(name)
    assert name in studies.STUDIES and names(race) == names(results.races[0])
    assert all(race.ratio(entry) for entry in race.entries)
    assert (race.layout, bool(race.model)) == (results.races[0].layout, "llama" in name)
    assert StudyReport(results.model_copy(update={"races": (race,)})).table().rows


@pytest.mark.thorough
def test_a_files_speeds(monkeypatch):
    monkeypatch.setitem(shapes.CONFIGS, shapes.SMALL, WIDE)
    monkeypatch.setattr(whole_model, "CONTEXT", 2)
    monkeypatch.setattr(model_files, "DECODED", 1)
    race = runner.race(model_files.file_case(seeded(), shapes.SMALL, "Q4_K_M"), "llama_files")
    assert [entry.status for entry in race.entries] == ["ok", "ok"]
    assert 1.0 < race.entries[1].counts["held"] / race.entries[1].counts["file"] < 1.12
    first, answer, reading = (
        entry.model_copy(update={"seconds": Timing(median=time, low=time, high=time)})
        for entry, time in zip((*race.entries, race.peer), (0.5, 0.75, 0.125), strict=True)
    )
    speeds = FileSpeeds.of(race.model_copy(update={"entries": (first, answer), "peer": reading}))
    assert speeds[:4] == ("Llama-3.2-1B, Q4_K_M", 4, 8, 4)


@pytest.mark.thorough
def test_the_bandwidths_have_the_names_of_the_stored_ones(monkeypatch):
    monkeypatch.setattr(bandwidth, "SHAPE", (16, 1024))
    monkeypatch.setattr(bandwidth.timer, "read", lambda data, times: None)
    rates = OF_CARD()
    assert list(rates) == list(stored.bandwidths()[0])
    assert rates["multiply"] == pytest.approx(3 * 4 * 16 * 1024 / SECONDS)
    old = list(stored.whole().bandwidths)
    assert [name for name in bandwidth.of_conversions() if name in old] == old


@pytest.mark.thorough
def test_the_small_operators_are_checked_and_rated(monkeypatch):
    monkeypatch.setattr(small, "ARRAY_BYTES", 4096)
    monkeypatch.setattr(small, "HEADS", (1, 4, 64))
    monkeypatch.setattr(small, "VOCABULARY", 101)
    for lengths in ("ROW_LENGTHS", "LADDER_LENGTHS"):
        monkeypatch.setattr(small, lengths, (64,))
    rates = small.bandwidths()
    assert rates["float16 RMSNorm, rows of 64"] == rates["copy of float16"] == 8192 / SECONDS
    assert {name for name in stored.whole().operators if "rows" not in name} <= set(rates)
    assert list(small.softmax_rates(["softmax_warp"]))[1:] == ["float32 softmax_warp, 64"]
    monkeypatch.setattr(small, "softmax", lambda x, kernel: x)
    with pytest.raises(ks.KernelError, match="softmax_warp, 64 is wrong"):
        small.softmax_rates(["softmax_warp"])
