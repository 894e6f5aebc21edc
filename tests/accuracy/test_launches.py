"""The benchmark's launches are many, distinct and safe to run on a card."""

from collections import Counter

import pytest

from kernelsteps.bench import work
from kernelsteps.bench.suites.attention import AttentionProblem
from kernelsteps.measure import timer
from kernelsteps.measure.results import Timing
from kernelsteps.ops.ladders import LADDERS, rungs
from kernelsteps.runtime import backends, raw, sources
from kernelsteps.runtime.call import Launch
from kernelsteps.runtime.dtypes import FLOAT16, FLOAT32
from tests.accuracy import edits, measure
from tests.accuracy.launches import LAUNCHES, held_out
from tests.accuracy.ordinary import ORDINARY
from tests.accuracy.rungs import RUNGS, edited, gemm
from tests.accuracy.trial import fingerprint

# Large enough to go round every pipeline's ring.
SMALL = {
    gemm(FLOAT32, 256, 256, 64): edits.FLOAT32_GEMM,
    gemm(FLOAT16, 256, 512, 384): edits.FLOAT16_GEMM,
    AttentionProblem((1, 2, 2, 128, 256, 128), FLOAT16): edits.ATTENTION,
}


def test_names_are_unique():
    assert not [name for name, count in Counter(t.name for t in LAUNCHES).items() if count > 1]


def test_there_are_enough_launches_and_kernels():
    own = {trial.kernel for trial in ORDINARY}
    assert len(LAUNCHES) >= 200
    assert len(own) >= 60
    assert own.isdisjoint(name for ladder in LADDERS for name in rungs(ladder))


@pytest.mark.parametrize("ladder", ["gemm", "w4a16", "w4a8", "attention", "softmax"])
def test_every_rung_is_launched(ladder):
    assert set(rungs(ladder)) <= {trial.kernel for trial in RUNGS}


def test_about_a_third_of_the_kernels_is_set_aside():
    kernels = {trial.kernel for trial in LAUNCHES}
    assert 0.2 < sum(map(held_out, kernels)) / len(kernels) < 0.45


def test_a_fingerprint_follows_the_code_and_the_grid_alone(tmp_path):
    code = "__global__ void f(int* x) { for (int i = 0; i < x[0]; ++i) x[i + 1] = 3; }"

    def of(file, text, grid=1):
        (tmp_path / file).write_text(text)
        kernel = raw.compiled(raw.RawKernel.from_file(tmp_path / file, "f"))
        return fingerprint([Launch(kernel, (grid, 1, 1), (1, 1, 1), 0)])

    first = of("a.cu", code)
    assert of("b.cu", f"// A comment.\n{code.replace(' f(', ' g(')}\n{code}") == first
    assert of("a.cu", code, grid=2) != first
    assert of("a.cu", code.replace("3", "4")) != first


def test_a_record_has_the_time_and_what_was_timed(monkeypatch):
    def in_graphs(runs, sets):
        for run in runs.values():
            run(sets - 1)
        return dict.fromkeys(runs, Timing(median=2.0, low=1.0, high=3.0))

    monkeypatch.setattr(timer, "in_graphs", in_graphs)
    trial = next(trial for trial in ORDINARY if trial.kernel == "shuffle_chain")
    with backends.dry_run():
        record = measure.timed(trial)
        assert record["fingerprint"] == fingerprint(trial.launches())
    assert (record["low"], record["median"], record["high"]) == (1, 2, 3)
    assert (record["sets"], record["cold"]) == (measure.WARM_SETS, False)


@pytest.mark.thorough
@pytest.mark.parametrize("trial", ORDINARY, ids=lambda trial: trial.name)
def test_an_ordinary_kernel_passes_a_dry_run(trial):
    with backends.dry_run():
        run = trial.prepare()
    assert len(work.dry_run(run)) == 1


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("problem", "edit"),
    [
        pytest.param(problem, edit, id=f"{edit.kernel}, {edit.variant}")
        for problem, some in SMALL.items()
        for edit in some
    ],
)
def test_an_edited_rung_is_another_kernel_and_still_right(problem, edit):
    with backends.use_backend("sim"):
        changed = fingerprint(edited(problem, edit).launches())
        assert sources.roots() == (sources.BUNDLED,)
        assert changed != fingerprint(work.launches_of(problem, edit.kernel).values())
        with edit.in_use():
            assert problem.attempt(edit.kernel).passed
