"""A reader's copy from the first release works, and `init` upgrades it without losing their work.

The archive has the marker, the CUDA files, a page and a notebook that its `kernelsteps init` wrote.
Two exercises were then solved, and a third was left broken.
"""

import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import nbformat
import pytest
import torch

import kernelsteps as ks
from kernelsteps.cli import learning
from kernelsteps.cli.copy_out import copy_out, course_files
from kernelsteps.course import exercises, lesson
from kernelsteps.course.exercises import catalogue, judge, wording
from kernelsteps.ops.attention import backward
from kernelsteps.runtime import sources, warm
from kernelsteps.runtime.compiler import compile_source
from kernelsteps.runtime.copy_record import CopyRecord
from kernelsteps.runtime.dtypes import FLOAT16
from tests.cli.test_full_disk import contents, no_room_beyond
from tests.ops.attention.test_attention import inputs
from tests.ops.attention.test_backward import OnRung, assert_right
from tests.ops.linear.test_llm_int8 import assert_rounded_once, whole_layer
from tests.support import card, torch_device

PROGRESS = {"saxpy": "passed", "join_parts": "passed", "best_token": "wrong"}
WORKED_ON = {catalogue.named(name).file for name in PROGRESS}
PAGE, NOTEBOOK = "docs/course.md", "step6_flash_attention/extras/backward.ipynb"
NAIVE, SAMPLE = "step1_fp32_gemm/4_gemm_naive.cu", "step7_pipeline/17_sample.cu"
MOVED = "step7_pipeline/6_a_whole_model/5_sample.cu"
TMA = "common/include/tma.cuh"


@pytest.fixture
def copy(tmp_path, monkeypatch):
    """The top of the copy, which is the working directory."""
    top = tmp_path / "my course"
    with tarfile.open(Path(__file__).with_name("copy_format_1.tar.xz")) as archive:
        for member in archive:
            (top / member.name).parent.mkdir(parents=True, exist_ok=True)
            (top / member.name).write_bytes(archive.extractfile(member).read())
    monkeypatch.chdir(top)
    return top


def append(path, text="// mine\n"):
    path.write_text(path.read_text() + text)


def progress(copy):
    sources.use_nearest(copy)
    states = {exercise.name: judge.standing(exercise).state for exercise in catalogue.ALL}
    return {name: state for name, state in states.items() if state != "not started"}


def message(folder, capsys):
    """What a new process would say."""
    sources._say.cache_clear()
    capsys.readouterr()
    sources.use_nearest(folder)
    return capsys.readouterr().err


def test_progress_is_kept(copy):
    assert progress(copy) == PROGRESS


@pytest.mark.thorough
@pytest.mark.parametrize("rung", ["gemm_naive", "w4a16_mma", "gemm_cp_async", "gemm_wgmma"])
def test_its_rungs_and_those_that_have_moved_suit_the_package(copy, capsys, rung):
    with ks.use_backend("sim"):
        lesson.check(rung)
    assert f"{rung} is right" in capsys.readouterr().out


@pytest.mark.thorough
def test_an_edited_rung_keeps_the_headers_that_it_was_written_for(copy, capsys):
    append(copy / "step6_flash_attention/2_attention_mma.cu")
    assert "your files include" in copy_out(copy).kept["common/include/strip_softmax.cuh"]
    with ks.use_backend("sim"):
        lesson.check("attention_mma")
    assert "attention_mma is right" in capsys.readouterr().out


def test_a_kernel_that_it_lacks_compiles_with_its_headers(copy):
    sources.use_nearest(copy)
    generator = torch.Generator().manual_seed(0)
    x, weight, upstream = (torch.randn(s, generator=generator) for s in ((3, 70), (70,), (3, 70)))
    inputs = x.requires_grad_(), weight.requires_grad_()
    results = ks.rmsnorm(x, weight, eps=1e-6), torch.nn.functional.rms_norm(x, (70,), weight, 1e-6)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, upstream) for y in results))


@pytest.mark.thorough
def test_its_code_books_and_maps_are_as_the_package_packs_them(copy):
    sources.use_nearest(copy)
    x = torch.ones(4096, device=torch_device())
    for format in ("nf4", "dynamic8"):
        assert torch.equal(ks.dequantize(ks.quantize(x, format), torch.float32), x)
    x.requires_grad_().sum().backward()
    ks.optim.Adam([x], lr=0.5, state_bits=8).step()
    torch.testing.assert_close(x, torch.full_like(x, 0.5))


@pytest.mark.thorough
def test_its_outlier_kernels_are_not_launched_as_the_packages_are(copy):
    sources.use_nearest(copy)
    x, q, bias, expected = whole_layer(11, 24, 96, 17)
    assert_rounded_once(ks.linear(x, q, bias, outlier_threshold=128), expected)
    y = ks.linear(x.astype("f4"), q, bias.astype("f4"), outlier_threshold=128)
    assert_rounded_once(y.astype("f2"), expected)


@pytest.mark.thorough
def test_an_edit_after_an_upgrade_reaches_a_warm_call(copy, replays, monkeypatch):
    """The plan has the package's rung, so none of its own files changes."""
    monkeypatch.setattr(warm, "_RECHECK_SECONDS", 0)
    append(rung := copy / "step6_flash_attention/1_attention_flash.cu")
    copy_out(copy)  # which keeps the edited rung
    sources.use_nearest(copy)
    Q, K = (torch.zeros(rows, 1, device=torch_device()) for rows in (2, 5))
    V = torch.arange(5.0, device=Q.device)[:, None]
    for _ in range(3):
        assert ks.flash_attention(Q, K, V, causal=True, window=2).tolist() == [[2.5], [3.5]]
    assert len(replays) == 2

    rung.unlink()
    copy_out(copy)
    rung.write_text(rung.read_text().replace("acc, p, shared.kv);", "acc, {}, shared.kv);"))
    assert ks.flash_attention(Q, K, V, causal=True, window=2).tolist() == [[0], [0]]


def test_no_released_exercise_has_moved_away_from_its_readers_work(copy):
    released = {file for file in CopyRecord.read(copy / sources.MARKER).files if "/exerc" in file}
    assert WORKED_ON < released <= {exercise.file for exercise in catalogue.ALL}


def test_init_replaces_all_but_the_readers_edits_and_names_those(copy, capsys):
    append(copy / NAIVE)
    edited = {Path(file): (copy / file).read_bytes() for file in (NAIVE, *WORKED_ON)}
    learning.init(copy)
    said = capsys.readouterr().out
    assert [file for file in edited if f"Kept your {file}, " not in said] == []
    expected = course_files() | edited
    assert [file for file in expected if (copy / file).read_bytes() != expected[file]] == []
    assert progress(copy) == PROGRESS

    upgraded = contents(copy)
    copy_out(copy)
    assert contents(copy) == upgraded


def test_moved_files_go_unless_they_are_edited_or_included(copy):
    for file in (SAMPLE, "common/include/fp8.cuh"):
        append(copy / file)
    (copy / "ideas").mkdir()
    cell = nbformat.v4.new_code_cell('%%cuda\n#include "tma.cuh"')
    nbformat.write(nbformat.v4.new_notebook(cells=[cell]), copy / "ideas/mine.ipynb")

    changes = copy_out(copy)
    assert changes.kept[SAMPLE].endswith(f"nothing reads it any more. It has moved to {MOVED}")
    assert "nothing reads it any more" in changes.kept["common/include/fp8.cuh"]
    assert changes.kept["common/include/fp8.cuh"].endswith("moved to common/include/base/fp8.cuh")
    assert (copy / SAMPLE).read_text().endswith("// mine\n")
    assert "your files include" in changes.kept[TMA]
    assert "your files include" in changes.kept["common/include/mbarrier.cuh"]  # through tma.cuh
    for file in ("step7_pipeline/16_swiglu.cu", "common/include/strip_softmax.cuh"):
        assert (file in changes.removed, (copy / file).exists()) == (True, False)
    assert progress(copy) == PROGRESS

    shutil.rmtree(copy / "ideas")
    again = copy_out(copy)
    assert (TMA in again.removed, again.kept[SAMPLE]) == (True, changes.kept[SAMPLE])


def test_a_solved_exercise_compiles_when_its_headers_have_moved(copy):
    exercise = catalogue.named("tma_transpose")
    shutil.copy(copy / exercise.solution, copy / exercise.file)
    copy_out(copy)
    assert '#include "tma.cuh"' in (copy / exercise.file).read_text()
    assert exercises.check(exercise.name).state == "passed"


def test_a_later_copy_is_upgraded_by_its_own_record(tmp_path, monkeypatch, capsys):
    copy_out(copy := tmp_path / "copy")
    append(copy / NAIVE)
    assert message(copy, capsys) == ""

    dropped = "common/include/rows/row_slice.cuh"  # 0.1.0 has none
    copy_out(package := tmp_path / "next version")
    (package / dropped).unlink()
    monkeypatch.setattr(sources, "BUNDLED", package)
    assert "kernelsteps init" in message(copy, capsys)
    changes = copy_out(copy)
    assert (list(changes.kept), changes.removed) == ([NAIVE], [dropped])
    assert message(copy, capsys) == ""


def test_an_edit_that_is_undone_is_upgraded_later(copy):
    released = (copy / PAGE).read_bytes()
    append(copy / PAGE)
    assert "has a new one" in copy_out(copy).kept[PAGE]
    (copy / PAGE).write_bytes(released)
    assert copy_out(copy).replaced == [PAGE]


def test_line_endings_and_a_byte_order_mark_are_no_edit(copy):
    (copy / PAGE).write_bytes((copy / PAGE).read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert PAGE in copy_out(copy).replaced


@pytest.mark.parametrize("fate", ["opened", "run", "cut short"])
def test_a_notebook_is_kept_once_it_holds_the_readers_outputs(copy, fate):
    notebook = json.loads((copy / NOTEBOOK).read_bytes())
    notebook["metadata"]["language_info"]["version"] = "3.10.0"
    if fate == "run":
        cell = next(cell for cell in notebook["cells"] if cell.get("outputs"))
        cell["outputs"][0]["text"] = ["Running on my card"]
    (copy / NOTEBOOK).write_text(
        saved := json.dumps(notebook)[: -1 if fate == "cut short" else None]
    )
    kept = NOTEBOOK in copy_out(copy).kept
    assert kept == ((copy / NOTEBOOK).read_text() == saved) == (fate != "opened")


def test_nothing_is_changed_through_a_link(copy, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (copy / PAGE).symlink_to((copy / PAGE).rename(elsewhere / "page.md"))
    (copy / "common").symlink_to((copy / "common").rename(elsewhere / "common"))
    before = contents(elsewhere)
    assert {PAGE, TMA} <= copy_out(copy).kept.keys()
    assert (copy / PAGE).is_symlink()
    assert before.items() <= contents(elsewhere).items()


def test_a_full_disk_changes_nothing(copy):
    before = contents(copy)
    with no_room_beyond(max(map(len, course_files().values())) - 1, ""):
        copy_out(copy)
    assert contents(copy) == before


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("step", "name"), [("replace", PAGE), ("replace", sources.MARKER), ("unlink", SAMPLE)]
)
def test_a_second_run_finishes_an_interrupted_one(copy, monkeypatch, step, name):
    copy_out(whole := shutil.copytree(copy, copy.with_name("whole")))
    real = getattr(Path, step)

    def interrupted(*paths):
        if copy / name in paths:
            raise KeyboardInterrupt
        return real(*paths)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, step, interrupted)
        copy_out(copy)
    copy_out(copy)
    assert contents(copy) == {copy / p.relative_to(whole): c for p, c in contents(whole).items()}


@pytest.mark.parametrize("listed", [{"../mine.cu": "0"}, {"/mine.cu": "0"}, ["mine.cu"], None])
def test_a_damaged_record_is_refused(copy, listed):
    (copy / sources.MARKER).write_text(json.dumps({"format": 2, "files": listed, "earlier": {}}))
    with pytest.raises(ks.SetupError, match="is damaged"):
        copy_out(copy)


def test_the_message_comes_once_and_stops_after_init(copy, capsys):
    (copy / ".git").mkdir()  # a reader may keep their copy under git
    lesson.start()
    exercises.check("saxpy")
    learning.check(["saxpy"], hint=1)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith(f"run: kernelsteps init '{copy}'")
    append(copy / PAGE)
    copy_out(copy)
    assert message(copy, capsys) == ""


def test_the_message_names_an_edit_that_is_no_longer_read(copy, capsys):
    append(copy / SAMPLE)
    _, named = message(copy, capsys).splitlines()
    assert (SAMPLE in named, MOVED in named) == (True, True)


@pytest.mark.parametrize("upgraded", [False, True])
def test_an_edit_is_named_when_it_comes_after_the_first_lesson_call(copy, capsys, upgraded):
    if upgraded:
        (copy / "mine.cu").write_text('#include "tma.cuh"')
        copy_out(copy)
    message(copy, capsys)
    append(copy / TMA)
    lesson.start()
    (line,) = capsys.readouterr().err.splitlines()
    assert (TMA in line, "common/include/ptx/tma.cuh" in line) == (True, True)


def test_after_init_a_readers_headers_go_with_the_new_ones(copy):
    def run(*headers):
        code = "".join(f'#include "{header}"\n' for header in headers)
        ks.RawKernel(code + 'extern "C" __global__ void f() {}', "f").simulate((1,), (1,), ())

    (copy / "mine.cu").write_text('#include "reduce.cuh"\n#include "tma.cuh"')
    kept = {Path(file).name for file in copy_out(copy).kept if file.endswith(".cuh")}
    assert kept == {"tma.cuh", "mbarrier.cuh"}
    sources.use_nearest(copy)
    run("reduce.cuh", "swizzle.cuh", "tma.cuh", "quant/blocks.cuh")
    with pytest.raises(ks.CompileError, match=r"earlier versions of these headers: .*/tma\.cuh"):
        run("tma.cuh", "gemm/outbox.cuh")


@pytest.mark.thorough
def test_every_released_kernel_compiles_with_the_headers_that_init_keeps(copy, compiler):
    shutil.copytree(copy, mine := copy / "mine", ignore=shutil.ignore_patterns("include", "exerc*"))
    copy_out(copy)
    sources.use_nearest(copy)
    assert not (copy / "common/include/basics.cuh").exists()
    kernels = sorted(mine.rglob("*.cu"))
    assert len(kernels) > 100
    for path in kernels:
        assert compile_source(path.read_text(), str(path), compiler, "sm_90a").cubin


@pytest.mark.thorough
def test_the_released_producer_compiles_only_with_its_own_header(copy, compiler):
    """The package's `Producer` brings one operand, so one warp of it would leave a kernel stuck."""
    code = """#include "attention_ring.cuh"
    constexpr int kK = 64;
    __device__ void f(AttentionRing<64, kK, 1>& ring, const AttentionMaps& maps, Attention& a) {
      Producer<64, kK, 1>{ring, maps, a}.finish();
    }"""
    (mine := copy / "mine.cu").write_text(code)
    assert "your files include" in copy_out(copy).kept["common/include/attention_ring.cuh"]
    sources.use_nearest(copy)
    assert compile_source(code, str(mine), compiler, "sm_90a").cubin

    moved = code.replace("attention_ring.cuh", "attention/attention_ring.cuh")
    with pytest.raises(ks.CompileError, match=r"mine\.cu:4: error"):
        compile_source(moved, str(mine), compiler, "sm_90a")
    assert compile_source(moved.replace("{ring", "{0, ring"), str(mine), compiler, "sm_90a").cubin


def test_a_clone_gets_no_message_and_is_not_rewritten(copy, capsys):
    (copy / "common/kernelsteps").mkdir()
    (copy / "common/kernelsteps/__init__.py").touch()
    (copy / catalogue.named("saxpy").file).unlink()
    before = contents(copy)
    assert message(copy, capsys) == ""
    assert "git restore" in wording.missing_file(catalogue.named("saxpy"))
    with pytest.raises(ks.SetupError, match="git pull"):
        copy_out(copy)
    assert contents(copy) == before


@pytest.mark.thorough
def test_the_message_fails_no_notebook(copy):
    released = nbformat.read(copy / NOTEBOOK, 4)
    start = next(cell for cell in released.cells if cell.cell_type == "code")
    own = nbformat.v4.new_code_cell(
        "from kernelsteps.course import exercises\nreport = exercises.check('saxpy')",
        execution_count=1,
    )
    released.cells = [own, start]
    nbformat.write(released, copy / "mine.ipynb")
    command = [sys.executable, "-m", "pytest", "--nbval", "mine.ipynb"]
    assert "2 passed" in subprocess.run(command, capture_output=True, text=True).stdout


@pytest.mark.thorough
def test_an_option_of_attention_is_not_lost_in_a_rung_that_never_knew_it(copy):
    Q, K = (torch.zeros(rows, 1, device=torch_device()) for rows in (2, 5))
    V = torch.arange(5.0, device=Q.device)[:, None]
    rung = "step6_flash_attention/1_attention_flash.cu"
    append(copy / rung)
    for _ in ("as it was", "upgraded, with the reader's rung kept"):
        sources.use_nearest(copy)
        assert ks.flash_attention(Q, K, V, causal=True).tolist() == [[1.5], [2]]
        assert ks.flash_attention(Q, K, V, causal=True, window=2).tolist() == [[2.5], [3.5]]
        copy_out(copy)

    (copy / rung).unlink()
    copy_out(copy)
    (copy / rung).write_text(
        (copy / rung).read_text().replace("acc, p, shared.kv);", "acc, {}, shared.kv);")
    )
    assert ks.flash_attention(Q, K, V, causal=True, window=2).tolist() == [[0], [0]]


@pytest.mark.thorough
@pytest.mark.parametrize("upgraded", [False, True])
def test_its_backward_rungs_run_and_the_package_takes_what_they_cannot(copy, upgraded):
    if upgraded:
        for rung in (backward.TERMS, backward.MMA, backward.WGMMA):
            append(copy / rung.file)
        copy_out(copy)
    sources.use_nearest(copy)
    for rung in (backward.MMA, backward.WGMMA, backward.ORDERED):
        if not rung.refuses(FLOAT16, card()):
            assert_right(inputs(1, 1, 1, 20, 140, 16), True, attend=OnRung(rung))
    if not upgraded:
        assert_right(inputs(1, 1, 1, 9, 20, 256), True)
