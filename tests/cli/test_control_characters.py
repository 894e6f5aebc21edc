"""No source, output or name can steer the terminal, from a command or from Python."""

import json
import os
import sys
import warnings

import pytest

import kernelsteps as ks
from kernelsteps import cli
from kernelsteps.bench.report.tables import Table
from kernelsteps.cli import learning, terminal
from kernelsteps.cli.copy_out import copy_out
from kernelsteps.course import lesson, traced
from kernelsteps.course.exercises import catalogue, files
from kernelsteps.profiling import assembly
from kernelsteps.sim.printable import printable
from tests.definitions.examples import course
from tests.sim.support import diagnosis, kernel, zeros

RAW, SHOWN = "[/b]\x1b[2J\x07\x7f\x9b\u202e", r"[/b]\x1b[2J\x07\x7f\x9b\u202e"
NAME, NAME_SHOWN = RAW.replace("/", ""), SHOWN.replace("/", "")
SAXPY = catalogue.named("saxpy")


def assert_plain(text, shown=SHOWN):
    assert shown in text
    assert not set(text) & set("\x1b\x07\x7f\x9b\u202e\r")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """run(*arguments) is the command in this process. It gives the status, and all it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # both are put back afterwards
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)

    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["kernelsteps", *arguments])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, "".join(capsys.readouterr())

    return command


def test_what_is_spelled_out_and_what_stays():
    assert printable("größer × 日本\tx\\n\r\n") == "größer × 日本\tx\\n\n"
    assert printable(os.fsdecode(b"caf\xe9") + "\r\0\b\x85") == r"caf\xe9\r\x00\x08\x85"
    every = "".join(map(chr, (*range(0x20), *range(0x7F, 0xA0))))
    assert set(printable(every)) & set(every) == {"\t", "\n"}


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["init", NAME], 0),
        ([f"--{NAME}"], 2),
        (["init", f"--{NAME}"], 2),
        (["doctor", NAME], 2),
        (["check", NAME], 2),
        (["run", NAME], 2),
        (["study", NAME], 2),
        (["profile", NAME], 2),
        (["verify", NAME], 2),
        (["verify", ".", "--traces", NAME], 2),
        (["export", NAME, "--out", "set"], 2),
    ],
    ids=ascii,
)
def test_a_name_on_the_command_line(run, arguments, status):
    ended, output = run(*arguments)
    assert ended == status
    assert_plain(output, NAME_SHOWN)


def test_a_copys_name_its_source_and_what_that_prints(run, tmp_path, monkeypatch):
    copy_out(tmp_path / NAME)
    monkeypatch.chdir(tmp_path / NAME)
    assert_plain(run("doctor")[1], NAME_SHOWN)
    for code in (f"oops /* {RAW} */", f"/* {RAW} */", f'if (i == 0) printf("{RAW}"); if (i < n)'):
        (tmp_path / NAME / SAXPY.file).write_text(files.solution(SAXPY).replace("if (i < n)", code))
        assert_plain(run("check", "saxpy")[1])


def test_what_a_reference_prints_and_raises(run, tmp_path):
    for deed in ("print({!r})", "print({!r}, file=sys.stderr)", "raise OSError({!r})"):
        reference = f"import sys\ndef run(x):\n  {deed.format(RAW)}\n  return x"
        (tmp_path / "d.json").write_text(json.dumps(course("silu_fp16") | {"reference": reference}))
        assert_plain(run("verify", "d.json", "--axis", "rows=2")[1])


def test_a_warning_and_an_error_that_nobody_expected(run, monkeypatch):
    def findings():
        raise LookupError(RAW)

    monkeypatch.setattr(learning, "findings", findings)
    status, output = run("doctor")
    assert (status, "Traceback" in output) == (1, True)
    assert_plain(output)
    assert_plain(warnings.formatwarning(RAW, UserWarning, "file.py", 1))


@pytest.mark.parametrize("wrap", [False, True])
def test_a_table(capsys, wrap):
    terminal.print_table(Table(RAW, [RAW, "n"], [[RAW, "1"]], [RAW]), wrap)
    assert_plain(output := capsys.readouterr().out)
    assert output.count(SHOWN) == 4


def test_errors_in_python(tmp_path):
    with pytest.raises(ks.CompileError) as caught:
        kernel(f"oops;  // {RAW}").simulate((1,), (1,), (zeros(),))
    assert_plain(str(caught.value))
    for body in (f"x[99] = 1;  // {RAW}", f'assert(!"{RAW}");'):
        assert_plain(str(diagnosis(kernel(body).simulate, (1,), (1,), (zeros(),))))
    with pytest.raises(ks.DefinitionError) as caught:
        ks.Definition.load(tmp_path / NAME)
    assert_plain(str(caught.value), NAME_SHOWN)


def test_verifying_in_python(tmp_path, capsys):
    content = course("silu_fp16") | {"reference": f"def run(x):\n  print({RAW!r})\n  return x"}
    definition = ks.Definition.from_dict(content)
    ks.verify(definition, axes={"rows": 2})
    assert_plain(capsys.readouterr().err)
    (tmp_path / "raises.py").write_text(f"raise OSError({NAME!r})")
    (tmp_path / "empty.py").touch()
    for solution in (NAME, "raises.py", f"empty.py::{NAME}"):
        with pytest.raises(ValueError, match="the solution") as caught:
            ks.verify(definition, solution=f"{tmp_path}/{solution}")
        assert_plain(str(caught.value), NAME_SHOWN)


def test_a_lessons_tables_and_results(tmp_path):
    assert_plain(repr(Table("Launches", ["Case"], [[RAW]], [])))
    (tmp_path / NAME).write_text("[")
    with pytest.raises(ValueError, match="is not JSON") as caught:
        lesson.ladders(tmp_path / NAME)
    assert_plain(str(caught.value), NAME_SHOWN)


def test_printf_and_reports_in_python(capsys):
    talker = kernel(f'x[t] = printf("%s%c\\r\\n", "{RAW}", 27);')
    report = talker.simulate((1,), (1,), (zeros(),))
    assert capsys.readouterr().out == f"{SHOWN}\\x1b\n"
    for shown in (report, traced.source(report), assembly.ptx(talker)):
        assert_plain(repr(shown))


def test_a_lessons_listings(edit, monkeypatch):
    edit("step1_fp32_gemm/4_gemm_naive.cu", "float sum = 0.0f;", f"float sum = 0.0f;  // {RAW}")
    shown = []
    monkeypatch.setattr(lesson, "display", lambda one, raw=False: shown.append(one))
    lesson.show("gemm_naive")
    lesson.diff("gemm_naive", "gemm_coalesced")
    for text in (shown[0].data, *shown[1].values()):
        assert_plain(text)
