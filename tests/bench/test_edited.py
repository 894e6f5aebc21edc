"""Telling a reader's edit from the code that was measured."""

import codecs

import pytest

from kernelsteps.bench import edited
from kernelsteps.runtime import simulator, sources
from kernelsteps.runtime.kernel import from_course
from tools import record_sources

RUNG = "step1_fp32_gemm/gemm_mine.cu"
FILES = {
    RUNG: '#include "mine.cuh"\nextern "C" __global__ void mine(int* x) { *x = kOne; }  // ³\n',
    "common/include/base/mine.cuh": "constexpr int kOne = 1;\n",
}


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """A course of two files, which are the bundled ones and have been recorded."""
    for file, text in FILES.items():
        (tmp_path / file).parent.mkdir(parents=True)
        (tmp_path / file).write_text(text, encoding="utf-8")
    rung = type("Rung", (), {"file": RUNG})
    monkeypatch.setattr(record_sources, "LADDERS", {"gemm": [rung]})
    monkeypatch.setattr(sources, "BUNDLED", tmp_path)
    monkeypatch.setattr(sources, "_roots", (tmp_path,))
    monkeypatch.setattr(edited, "RECORD", tmp_path / "digests.json")
    record_sources.record()
    edited._measured.cache_clear()
    yield tmp_path
    edited._measured.cache_clear()


def is_edited():
    return edited.is_edited(from_course(RUNG, "mine", simulator.compiler(), "sm_90a"))


@pytest.mark.parametrize("file", FILES)
def test_an_edit_to_a_bundled_file_is_seen(clone, file):
    assert not is_edited()
    assert not record_sources.changed()
    (clone / file).write_text(FILES[file].replace("= ", "= 1 + "), encoding="utf-8")
    assert is_edited()
    assert record_sources.changed() == [file]


def test_line_endings_and_a_byte_order_mark_are_no_edit(clone):
    for file, text in FILES.items():
        (clone / file).write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    assert not is_edited()


@pytest.mark.parametrize("file", FILES)
def test_an_edit_in_a_copy_is_seen(clone, monkeypatch, file):
    copy = clone / "copy"
    (copy / file).parent.mkdir(parents=True)
    (copy / file).write_text(FILES[file], encoding="utf-8")
    monkeypatch.setattr(sources, "_roots", (copy, clone))
    assert not is_edited()
    (copy / file).write_text(FILES[file].replace("= ", "= 1 + "), encoding="utf-8")
    assert is_edited()
