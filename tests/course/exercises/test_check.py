"""`kernelsteps check`, and the same from a notebook, on a reader's copy of the course."""

from unittest.mock import Mock

import pytest
from IPython.utils.capture import capture_output

from kernelsteps.cli.copy_out import copy_out
from kernelsteps.course import exercises
from kernelsteps.course.exercises import catalogue, files, judge, notebook
from kernelsteps.runtime import sources
from tests.cli.test_commands import kernelsteps
from tests.course.exercises.attempts import attempt

ADD_BIAS = catalogue.named("add_bias")
STORE = "y[row * cols + col] = x[row * cols + col] + bias[col];"


@pytest.fixture
def course(tmp_path, monkeypatch):
    copy_out(tmp_path)
    monkeypatch.chdir(tmp_path / ADD_BIAS.stage)
    sources.use_nearest(tmp_path)
    return tmp_path


def shown(checked):
    with capture_output() as captured:
        checked._ipython_display_()
    return [output.data for output in captured.outputs]


@pytest.mark.parametrize(
    ("body", "reason", "text"),
    [
        ("y[row * cols + col] = ;", "does not compile", "add_bias.cu:12: error"),
        ("while (cols) atomicAdd(y, 1);", "endless loop", "add_bias.cu:12"),
        (
            'for (int i = 1; i != 0; i += cols) printf("%d\\n", i);',
            "endless loop",
            "add_bias.cu:12",
        ),
        ("y[row * cols + col + 1] = 0;", "access out of bounds", "element 2048 of `y`"),
        (f"{STORE} const_cast<float*>(x)[row * cols + col] += 1;", "changes an input", "changed x"),
        (
            f"if (col != 40) {STORE}",
            "wrong output",
            "32 never written.\nThe first, y[0][40], is as",
        ),
        ("volatile float a[1 << 18]; a[cols] = 1; y[0] = a[rows];", "bad launch", "local arrays"),
        (f"{STORE}  // \0", "does not compile", "add_bias.cu:12: there is a NUL"),
        ("y[row * cols + col] = sqrtf(-1 - x[0] * x[0]);", "wrong output", "2,048 NaN"),
        ("y[row * cols + col] = expf(99 + x[0] * x[0]);", "wrong output", "2,048 infinite"),
    ],
)
def test_a_broken_kernel_gets_a_reason(body, reason, text):
    outcome = attempt("add_bias", (STORE, body))
    assert (outcome.state, outcome.reason) == ("wrong", reason)
    assert text in outcome.evidence
    assert "max_steps" not in outcome.evidence
    assert len(outcome.printed.splitlines()) <= 21


@pytest.mark.parametrize(
    ("old", "new", "text"),
    [
        ("void add_bias", "void mine", "no kernel named 'add_bias'"),
        ("kTile", "kSide", "worked out from kTile"),
        ("kTile = 32", "kTile = 0", "kTile is 0"),
        ("kTile = 32", "kTile = -4", "kTile is"),
        ("kTile = 32", "kTile = 64", "a block has at most 1024"),
        ("int cols)", "int cols, int more)", "is given x, bias, y, rows, cols"),
    ],
)
def test_a_changed_frame_is_explained(old, new, text):
    outcome = attempt("add_bias", (old, new))
    assert (outcome.state, text in outcome.evidence) == ("wrong", True), outcome.evidence


def test_a_pass_lists_its_cases():
    evidence = attempt("add_bias").evidence
    assert "right on all 5 cases" in evidence and "rows, cols = 35, 79" in evidence


def test_the_cases_share_one_limit_of_time(monkeypatch):
    monkeypatch.setattr(judge, "MAX_STEPS", 10**9)
    monkeypatch.setattr(judge, "MAX_SECONDS", 0.1)
    outcome = attempt("add_bias", (STORE, "for (float i = 0; i >= 0; ++i) atomicAdd(y, i);"))
    assert outcome.reason == "endless loop"
    assert "time was up" in outcome.evidence and "add_bias.cu:12" in outcome.evidence


def test_arrays_that_no_computer_holds(monkeypatch):
    monkeypatch.setattr(judge, "_launch", Mock(side_effect=MemoryError))
    assert "more memory than" in attempt("add_bias").evidence


def test_a_shuffle_of_an_absent_lane_is_named():
    outcome = attempt("column_sums", ("sums[col] = sum;", "sums[col] = warp_sum(sum);"))
    assert (outcome.reason, "shuffle" in outcome.evidence) == ("use of an unset value", True)
    assert "shuffle" not in attempt("add_bias", (STORE, "y[0] = sqrtf(-rows);")).evidence


def test_the_map_shows_where():
    marks = attempt("add_bias", (STORE, f"if (col < 60 || row < 30) {STORE}")).marks
    assert marks.map().splitlines()[-3:-1] == [f"   27  {'.' * 64}", f"   30  {'.' * 60}????"]
    drawn = notebook.where_wrong(marks).figure.axes[0].collections[0].get_array()
    assert (drawn != 0).nonzero()[1].tolist() == [60, 61, 62, 63] * 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_from_any_editor(course, encoding):
    for code, state in ((files.original, "not started"), (files.solution, "passed")):
        text = f"// größer × café\n{code(ADD_BIAS)}".replace("\n", "\r\n")
        (course / ADD_BIAS.file).write_bytes(text.encode(encoding))
        assert exercises.check("add_bias").state == state


@pytest.mark.thorough
def test_the_command(course):
    status, output = kernelsteps("check", "add_bias", cwd=course)
    assert (status, output.splitlines()[0]) == (1, "add_bias: not started")
    (course / ADD_BIAS.file).write_text(files.solution(ADD_BIAS))
    status, output = kernelsteps("check", "exercises/add_bias.cu", cwd=course / ADD_BIAS.stage)
    assert (status, output.splitlines()[0]) == (0, "add_bias: passed")

    (course / catalogue.named("saxpy").file).write_text("nonsense")
    status, output = kernelsteps("check", cwd=course)
    states = [line.split("  ")[-1].strip() for line in output.splitlines()[1:4]]
    assert (status, states) == (0, ["passed", "not started", "wrong"])
    assert f"1 of {len(catalogue.ALL)} passed. Next: kernelsteps check gemm_nt" in output

    status, output = kernelsteps("check", "add_bias", "--hint", "2", cwd=course)
    assert (status, output.count("Hint "), "solution" in output) == (0, 2, False)
    status, output = kernelsteps("check", "1", cwd=course)
    assert (status, "column_sums: not started" in output) == (1, True)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["add_bais"], "did you mean add_bias?"),
        (["9"], "there is no stage '9'"),
        (["--hint", "1"], "goes with one exercise"),
        (["step1_fp32_gemm/solutions/add_bias.cu"], "is not the exercise's file"),
    ],
)
def test_the_command_refuses(course, arguments, text):
    status, output = kernelsteps("check", *arguments, cwd=course)
    assert (status, text in output) == (2, True)


def test_a_terminal_that_has_only_ascii(course):
    status, output = kernelsteps("check", "add_bias", cwd=course, PYTHONIOENCODING="ascii")
    assert (status, "`kTile` ? `kTile`" in output) == (1, True)


def test_a_missing_file_is_not_started_and_init_brings_it_back(course, shell):
    (course / ADD_BIAS.file).unlink()
    assert "kernelsteps init" in shown(exercises.check("add_bias"))[0]["text/markdown"]
    assert copy_out(course).added == [ADD_BIAS.file]


def test_a_notebook_shows_the_readers_text_as_text(course, shell):
    body = 'printf("<script>\\n"); y[rows * cols] = 0;  // </pre><img src=x>'
    (course / ADD_BIAS.file).write_text(files.solution(ADD_BIAS).replace(STORE, body))
    task, panel, hints = shown(exercises.check("add_bias"))
    assert "(exercises/add_bias.cu)" in task["text/markdown"]
    assert "&lt;/pre&gt;&lt;img" in panel["text/html"]
    assert "&lt;script&gt;" in panel["text/html"]
    assert "<img" not in panel["text/html"]
    assert hints["text/markdown"].endswith("</details>\n" * 3 + "</details>")


@pytest.mark.thorough
@pytest.mark.parametrize("exercise", catalogue.ALL, ids=lambda one: one.name)
def test_what_is_too_slow_or_has_wrong_numbers_is_drawn(course, shell, exercise):
    outputs = shown(exercises.check(exercise.name))
    drawn = exercise.kind != "fill in" and exercise.fails in ("wrong output", "too slow")
    assert len(outputs) == 3 + drawn


def test_a_cell_is_saved_only_over_an_untouched_file(course, shell):
    def run(code):
        return shell.run_cell_magic("cuda", "--exercise add_bias", code)

    path, solution = course / ADD_BIAS.file, files.solution(ADD_BIAS)
    assert "cell:13: error" in run(solution.replace(STORE, "oops"))._outcome.evidence
    assert path.read_text(encoding="utf-8") == files.original(ADD_BIAS)
    assert run(solution).state == "passed"
    assert path.read_text() == solution

    notes = f"// my notes\n{files.original(ADD_BIAS)}"
    path.write_text(notes, encoding="utf-8")
    assert "is left as it is" in run(solution)._note
    assert path.read_text(encoding="utf-8") == notes

    exercises.edit("add_bias")
    assert shell.rl_next_input == f"%%cuda --exercise add_bias\n{notes.rstrip()}"
    exercises.edit("add_bias", original=True)
    assert "my notes" not in shell.rl_next_input


def test_a_cell_that_cannot_be_saved_has_still_passed(course, shell):
    (course / ADD_BIAS.file).unlink()
    (course / ADD_BIAS.file).mkdir()
    checked = shell.run_cell_magic("cuda", "--exercise add_bias", files.solution(ADD_BIAS))
    assert (checked.state, "could not be saved" in checked._note) == ("passed", True)
