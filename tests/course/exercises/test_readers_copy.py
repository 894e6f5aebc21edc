"""A notebook finds the reader's files without `lesson.start()`, and keeps a pass in them."""

import inspect
import os
import shutil

import nbformat
import pytest

import kernelsteps as ks
from kernelsteps.course import exercises, lesson, traced
from kernelsteps.course.exercises import catalogue, files
from kernelsteps.runtime import sources
from tests.course.exercises.test_check import shown

SAXPY = catalogue.named("saxpy")
ORIGINAL, SOLUTION = files.original(SAXPY), files.solution(SAXPY)


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A clone from which the package is installed, so that no test can write to the real one."""
    clone = tmp_path / "clone"
    for folder in (sources.INCLUDE_DIR, f"{SAXPY.stage}/solutions"):
        shutil.copytree(sources.BUNDLED / folder, clone / folder)
    shutil.copy(sources.BUNDLED / sources.MARKER, clone)
    monkeypatch.setattr(sources, "BUNDLED", clone)
    monkeypatch.setattr(sources, "_roots", (clone,))
    return clone


@pytest.fixture
def file(tmp_path, monkeypatch):
    """The exercise's file in a copy, in which the notebook runs and which nothing has chosen."""
    (path := tmp_path / "copy" / SAXPY.file).parent.mkdir(parents=True)
    shutil.copy(sources.BUNDLED / sources.MARKER, tmp_path / "copy")
    path.write_text(ORIGINAL)
    monkeypatch.chdir(path.parents[1])
    return path


def solve(shell):
    checked = shell.run_cell_magic("cuda", "--exercise saxpy", SOLUTION)
    assert checked.state == "passed"
    return checked._note


def test_check(file):
    file.write_text(SOLUTION)
    assert exercises.check("saxpy").state == "passed"


def test_edit(file, shell):
    file.write_text("// mine")
    exercises.edit("saxpy")
    assert shell.rl_next_input == "%%cuda --exercise saxpy\n// mine"


def next_input(shell, cell):
    """The text that running this cell asks the notebook for, and whether it replaces the cell."""
    asked = []
    shell.set_next_input = lambda text, replace=False: asked.append((text, replace))
    shell.user_ns["exercises"] = exercises
    shell.run_cell(cell, store_history=True).raise_error()
    return asked


def test_edit_replaces_a_cell_that_holds_only_the_call(file, shell):
    file.write_text("// mine")
    for _ in range(2):
        asked = next_input(shell, 'exercises.edit("saxpy")\n')
        assert asked == [("%%cuda --exercise saxpy\n// mine", True)]


@pytest.mark.parametrize(
    "cell",
    [
        'x = 1\nexercises.edit("saxpy")',
        'exercises.edit("saxpy")  # a note',
        '[exercises.edit("saxpy"), 1]',
    ],
)
def test_edit_keeps_a_cell_that_holds_more_and_adds_one_only_once(file, shell, cell, capsys):
    assert [replace for _, replace in next_input(shell, cell)] == [False]
    assert next_input(shell, cell) == []
    assert "saxpy has its cell already" in capsys.readouterr().out


def test_after_a_restart_edit_finds_its_cell_in_the_saved_notebook(file, shell, monkeypatch):
    notebook, cell = (
        file.with_name("mine.ipynb"),
        nbformat.v4.new_code_cell("%%cuda --exercise saxpy\n;"),
    )
    nbformat.write(nbformat.v4.new_notebook(cells=[cell]), notebook)
    monkeypatch.setenv("JPY_SESSION_NAME", str(notebook))
    assert next_input(shell, 'x = 1\nexercises.edit("saxpy")') == []
    assert len(next_input(shell, 'x = 1\nexercises.edit("add_bias")')) == 1


def test_progress(file, capsys):
    file.write_text(SOLUTION)
    exercises.progress()
    assert f"1 of {len(catalogue.ALL)} passed" in capsys.readouterr().out


def test_a_cell_includes_the_readers_headers(file, shell):
    (folder := file.parents[2] / sources.INCLUDE_DIR).mkdir(parents=True)
    (folder / "basics.cuh").write_text("#error my edit")
    with pytest.raises(ks.CompileError, match="my edit"):
        shell.run_cell_magic("cuda", "", "#include <basics.cuh>")


def test_a_lesson_uses_the_readers_rung(file):
    rung = "step1_fp32_gemm/4_gemm_naive.cu"
    text = sources.read_text(sources.BUNDLED / rung).replace("size_t k = 0", "size_t k = 1")
    (file.parents[2] / rung).write_text(text)
    with pytest.raises(AssertionError, match="gemm_naive is wrong"):
        lesson.check("gemm_naive")


def test_a_picture_uses_the_readers_rung(file):
    rung = "step1_fp32_gemm/4_gemm_naive.cu"
    text = sources.read_text(sources.BUNDLED / rung).replace("sum = 0.0f;", "sum = 0.0f;  // mine")
    (file.parents[2] / rung).write_text(text)
    assert "// mine" in repr(traced.source("gemm_naive"))


def test_no_function_of_a_lesson_is_forgotten():
    own = {
        name: function
        for name, function in inspect.getmembers(lesson, inspect.isfunction)
        if function.__module__ == lesson.__name__ or name in ("ptx", "sass")
    }
    plain = {name for name, one in own.items() if name[0] != "_" and inspect.unwrap(one) is one}
    assert plain == {"start", "attention_results", "ladders"}  # the last two show stored results


def test_a_pass_goes_to_the_copy_and_not_to_the_package(package, file, shell):
    assert "Saved as saxpy.cu" in solve(shell)
    assert (file.read_text(), (package / SAXPY.file).exists()) == (SOLUTION, False)


def test_a_clone_is_written_only_by_a_reader_who_works_in_it(package, shell, monkeypatch):
    monkeypatch.chdir(package.parent)
    assert "not saved. This is no copy of the course" in solve(shell)
    assert not (package / SAXPY.file).exists()
    monkeypatch.chdir(package / SAXPY.stage)
    solve(shell)
    assert (package / SAXPY.file).read_text() == SOLUTION


def test_a_link_to_a_folder_whose_name_is_not_utf_8(package, shell, monkeypatch):
    sources.use_nearest(package.rename(package.with_name(os.fsdecode(b"caf\xe9"))))
    monkeypatch.setattr(sources, "BUNDLED", sources.roots()[0])
    monkeypatch.chdir(package.parent)
    assert "(caf%E9/step1" in shown(exercises.check("saxpy"))[-1]["text/markdown"]


def test_a_file_that_is_a_link_stays_one(file, shell, tmp_path):
    file.symlink_to(kept := file.rename(tmp_path / "kept.cu"))
    solve(shell)
    assert (file.is_symlink(), kept.read_text()) == (True, SOLUTION)


UNTOUCHED = {
    "a blank line at the end": f"{ORIGINAL}\n".encode(),
    "blank lines within": ORIGINAL.replace("\n", "\n\n").encode(),
    "no last newline": ORIGINAL.rstrip().encode(),
    "trailing spaces": ORIGINAL.replace("\n", " \t\n").encode(),
    "tabs": ORIGINAL.replace("\n  ", "\n\t").encode(),
    "CRLF and a mark": f"\n{ORIGINAL}".replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": ORIGINAL.encode("utf-16"),
    "emptied": b"\n",
}


@pytest.mark.parametrize("content", UNTOUCHED.values(), ids=UNTOUCHED)
def test_a_pass_is_kept_if_only_spacing_has_changed(file, shell, content):
    file.write_bytes(content)
    assert ("Saved as" in solve(shell), file.read_text()) == (True, SOLUTION)


@pytest.mark.parametrize(
    "text",
    [
        f"{ORIGINAL}// a note\n",
        ORIGINAL.replace("// ", "// so: ", 1),
        ORIGINAL.replace("int n", "long n"),
        ORIGINAL.replace("\n\n", " ", 1),  # which makes a comment of a line of code
    ],
    ids=range(4),
)
def test_anything_that_the_reader_wrote_stays(file, shell, text):
    file.write_text(text)
    assert ("is left as it is" in solve(shell), file.read_text()) == (True, text)
