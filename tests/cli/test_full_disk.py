"""A file that finds no room is left as it was, and the error names it."""

import contextlib
import json
import resource
import shutil

import pytest

import kernelsteps as ks
from kernelsteps.cli.copy_out import copy_out, course_files
from kernelsteps.course.exercises import catalogue, files
from kernelsteps.definitions import flashinfer, shipped
from kernelsteps.definitions.case import DefinitionCase
from kernelsteps.runtime import sources
from kernelsteps.runtime.files import write_atomically
from tests.definitions.test_commands import command


@contextlib.contextmanager
def no_room_beyond(size, name):
    """As on a full disk, a write stops short at this size, and the next one fails."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=f"File too large: '.*{name}'"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("ending", [b"\n", b""])
def test_traces_keep_whole_lines(tmp_path, ending):
    traces = tmp_path / "t.jsonl"
    arguments = "verify", shipped.named("silu_fp16"), "--axis", "rows=2", "--traces", traces
    command(*arguments)
    traces.write_bytes(before := traces.read_bytes().rstrip() + ending)
    with no_room_beyond(len(before) + 100, "t.jsonl"):
        command(*arguments)
    assert traces.read_bytes() == before
    command(*arguments)
    lines = traces.read_text().splitlines()
    assert [json.loads(line)["definition"] for line in lines] == ["silu_fp16"] * 2


def test_an_export_leaves_no_workload_without_its_tensors(tmp_path):
    case = DefinitionCase(ks.Definition.load(shipped.named("gemm_q4_0_q8_1")), {})
    *others, tensors = map(len, flashinfer.files(case).values())
    assert max(others) < tensors
    with no_room_beyond(tensors - 1, "safetensors"):
        flashinfer.export(case, tmp_path)
    assert contents(tmp_path) == {}


def test_init_adds_all_or_nothing(tmp_path):
    (tmp_path / "pytest.ini").write_text("mine")
    with no_room_beyond(max(map(len, course_files().values())) - 1, ""):
        copy_out(tmp_path)
    assert contents(tmp_path) == {tmp_path / "pytest.ini": b"mine"}


def test_an_exercise_and_a_definition_stay_as_they_were(tmp_path):
    shutil.copy(sources.BUNDLED / sources.MARKER, tmp_path)
    sources.use_nearest(tmp_path)
    saxpy, definition = catalogue.named("saxpy"), ks.Definition.load(shipped.named("silu_fp16"))
    files.save_if_untouched(saxpy, files.original(saxpy))
    definition.save(tmp_path / "mine.json")
    before = contents(tmp_path)
    with no_room_beyond(50, "saxpy.cu"):
        files.save_if_untouched(saxpy, files.solution(saxpy))
    with no_room_beyond(50, "mine.json"):
        definition.save(tmp_path / "mine.json")
    assert contents(tmp_path) == before


def test_a_private_file_stays_private(tmp_path):
    (path := tmp_path / ("n" * 250)).touch(0o600)
    write_atomically(path, b"new")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o600)
