"""A project in a reader's copy: its progress, its place in the races, and in a model."""

import dataclasses
import json
import shutil

import pytest
import torch

import kernelsteps as ks
from kernelsteps.bench import readers_race
from kernelsteps.bench.suites.gemm import GemmProblem
from kernelsteps.cli.copy_out import copy_out
from kernelsteps.course import exercises, lesson, magic, project_races, projects
from kernelsteps.course.exercises import catalogue, files
from kernelsteps.course.exercises.project_kernel import ProjectKernel
from kernelsteps.model import toy
from kernelsteps.runtime import backends, dtypes, simulator, sources
from kernelsteps.runtime.call import watching
from tests.bench.pretence import pretend_gpu
from tests.cli.test_commands import kernelsteps
from tests.course.exercises.test_check import shown
from tests.course.exercises.test_projects import REFERENCES
from tests.support import T4

PROJECT = catalogue.named("my_mma_gemm")
YOURS = "my_mma_gemm (yours)"
VERSIONS = {int(path.name[0]): path for path in REFERENCES if path.parent.name == PROJECT.name}


@pytest.fixture
def course(tmp_path, monkeypatch):
    copy_out(tmp_path)
    monkeypatch.chdir(tmp_path / PROJECT.stage)
    sources.use_nearest(tmp_path)
    return tmp_path


@pytest.fixture(scope="module")
def toy_model(tmp_path_factory):
    return toy.write(tmp_path_factory.mktemp("toy"))


def reach(course, milestones):
    shutil.copy(VERSIONS[milestones], course / PROJECT.file)


def names(standings):
    return [entry.kernel for entry in (standings.estimated or standings.race).entries]


def test_the_verdict_and_the_hints_follow_the_readers_progress(course, capsys, shell):
    assert (course / PROJECT.file).read_text(encoding="utf-8") == files.original(PROJECT)
    assert repr(exercises.check(PROJECT.name)) == "my_mma_gemm: not started"
    reach(course, 1)
    report = exercises.check(PROJECT.name)
    assert repr(report) == "my_mma_gemm: 1 of 4 milestones (wrong: access out of bounds)"
    _, panel, hints = shown(report)
    assert "[x] 1. Right on whole" in panel["text/html"] and "[ ] 2." in panel["text/html"]
    assert PROJECT.milestones[1].hints[0] in hints["text/markdown"]
    exercises.progress()
    assert "my_mma_gemm           project        1 of 4 milestones" in capsys.readouterr().out
    assert projects.estimate(PROJECT.name) is None
    assert "is not right yet: 1 of 4 milestones" in capsys.readouterr().out


@pytest.mark.thorough
def test_the_command_checks_a_project_and_init_keeps_it(course):
    reach(course, 1)
    status, output = kernelsteps("check", PROJECT.name, cwd=course)
    assert (status, "Milestone 2 is not met." in output) == (1, True)
    status, output = kernelsteps("check", PROJECT.name, "--hint", "1", cwd=course)
    assert (status, output.startswith("Milestone 2. Right on any shape")) == (0, True)
    assert PROJECT.file in copy_out(course).kept
    assert (course / PROJECT.file).read_bytes() == VERSIONS[1].read_bytes()


@pytest.mark.thorough
def test_a_right_cell_says_that_the_races_read_the_file(course, shell):
    def panel():
        cell = VERSIONS[2].read_text(encoding="utf-8")
        return shown(shell.run_cell_magic("cuda", f"--exercise {PROJECT.name}", cell))[0][
            "text/html"
        ]

    magic.register(shell)
    assert "copy this code there" in panel()
    assert (course / PROJECT.file).read_text(encoding="utf-8") == files.original(PROJECT)
    reach(course, 2)
    assert "copy this code there" not in panel()


def test_an_exercise_is_no_project():
    with pytest.raises(ValueError, match="saxpy is an exercise, and the projects are my_tiled"):
        projects.race("saxpy")


@pytest.mark.thorough
def test_a_kernel_joins_the_races_of_its_stage_once_it_is_right(course):
    reach(course, 1)
    assert names(lesson.race("gemm_swizzled")) == ["gemm_swizzled"]
    reach(course, 3)
    assert names(lesson.race("gemm_swizzled")) == ["gemm_swizzled", YOURS]
    assert names(lesson.race("gemm_mma")) == ["gemm_mma"]
    assert names(lesson.race("gemm_swizzled", shape=(64, 64, 60))) == ["gemm_swizzled"]
    standings = projects.race(PROJECT.name)
    assert names(standings) == [*PROJECT.rungs, "my_mma_gemm (solution)", YOURS]
    *_, solution, yours = (standings.estimated or standings.race).entries
    assert solution.seconds and yours.seconds
    assert YOURS in standings.plot().alt
    assert projects.estimate(PROJECT.name).advice[0].topic == "bank conflicts"


@pytest.mark.thorough
def test_run_reports_the_readers_kernel(course):
    reach(course, 3)
    assert kernelsteps("run", "3", "--dtype", "float16", "--out", "out", cwd=course)[0] == 0
    results = json.loads((course / "out/results.json").read_bytes())
    [race] = results["estimates"] or results["races"]
    assert race["entries"][-1]["kernel"] == YOURS and race["entries"][-1]["seconds"]
    assert YOURS in (course / "out/index.html").read_text(encoding="utf-8")


@pytest.mark.thorough
def test_on_a_gpu_only_a_kernel_that_runs_and_is_right_is_timed(monkeypatch):
    problem, code = GemmProblem((40, 24, 32), dtypes.FLOAT16, "NT"), VERSIONS[2].read_text()
    versions = {"right": code, "wrong": code.replace("c[i]", "c[0]"), "unfit": f"{code}\n#error"}
    others = {
        name: project_races.on_problem(ProjectKernel(PROJECT, text, "mine.cu"), problem)
        for name, text in versions.items()
    }
    with ks.use_backend("sim"):
        timed = pretend_gpu(monkeypatch)
        race = readers_race.measured(problem, [], others)
    assert [entry.status for entry in race.entries] == ["ok", "wrong", "unavailable"]
    assert timed == [["cuBLAS", "right"]]


@pytest.mark.thorough
@pytest.mark.parametrize("project", catalogue.PROJECTS, ids=lambda one: one.name)
def test_every_solution_can_stand_in_a_model(project, toy_model, course):
    too_old = project.stage == "step7_pipeline" and not 90 <= backends.card().sm < 100
    with ks.use_backend("sim" if too_old else ks.backend()):
        model = ks.Llama.load(toy_model, weights="q4_0" if project.ladder == "w4a16" else None)
        swapped, tokens = projects.stand_in(project.name, model), [5, 17, 200]
        ours, theirs = model.logits(tokens).float(), swapped.logits(tokens).float()
        assert torch.linalg.norm(theirs - ours) < 0.005 * torch.linalg.norm(ours)
        layers = model.config.layers
        expected = [4 * layers + 1, layers][:: -1 if project.ladder == "attention" else 1]
        columns = zip(*(row[1:] for row in swapped.calls().rows), strict=True)
        assert [sum(int(cell or 0) for cell in column) for column in columns] == expected
        assert len(list(swapped.model.stream(tokens, max_tokens=2))) <= 2


@pytest.mark.thorough
def test_a_sliding_layers_attention_stays_with_ours_beyond_its_window(tmp_path, course):
    layers = {"gemma": True, "qk_norm": True, "sliding_layers": (0,), "window": 2}
    folder = toy.write(tmp_path / "gemma", dataclasses.replace(toy.TINY, **layers))
    with ks.use_backend("sim"):
        model, tokens = ks.Llama.load(folder, activations="float16"), [5, 17, 200]
        swapped = projects.stand_in("my_flash_attention", model)
        ours, theirs = model.logits(tokens).float(), swapped.logits(tokens).float()
    assert torch.linalg.norm(theirs - ours) < 0.005 * torch.linalg.norm(ours)
    assert ["attention in prefill", "1", "1"] in swapped.calls().rows


@pytest.mark.thorough
def test_it_is_the_readers_kernel_that_stands_in(toy_model, course, capsys):
    reach(course, 2)
    with ks.use_backend("sim"):
        swapped = projects.stand_in(PROJECT.name, ks.Llama.load(toy_model))
        with watching() as launches:
            swapped.logits([1, 2])
        assert capsys.readouterr().out == "Your my_mma_gemm stands in.\n"
        blocks = [one.block for one in launches if one.kernel.name == PROJECT.name]
        assert blocks == [(32, 1, 1)] * 9  # the solution's have 128 threads
        assert swapped.calls().header[1] == YOURS
        quantized = projects.stand_in(PROJECT.name, ks.Llama.load(toy_model, weights="q4_0"))
        with pytest.raises(ValueError, match=r"none of this model's calls .* weights='float16'"):
            quantized.logits([1, 2])


@pytest.mark.thorough
def test_the_solution_stands_in_where_the_card_lacks_the_readers_instructions(
    toy_model, course, capsys
):
    reach(course, 2)  # which has only m16n8k16
    with ks.use_backend("sim"):
        model = ks.Llama.load(toy_model)
        assert exercises.check(PROJECT.name).state == "too slow"
        with simulator.dispatching_as(T4):
            swapped = projects.stand_in(PROJECT.name, model)
    assert "does not compile for this card, so the solution stands in" in capsys.readouterr().out
    assert swapped.calls().header[1] == "my_mma_gemm (solution)"
