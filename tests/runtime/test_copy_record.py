"""Digests are remembered, and yet every edit is seen."""

import os
import time
from pathlib import Path

from kernelsteps.runtime import copy_record
from kernelsteps.runtime.copy_record import digest, digest_in


def test_a_file_is_read_again_only_once_it_has_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(copy_record, "_CLOCK_TICK", -1)
    (path := tmp_path / "a.cu").write_text("one")
    assert digest_in(tmp_path, "a.cu") == digest("a.cu", b"one")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", None)
        assert digest_in(tmp_path, "a.cu") == digest("a.cu", b"one")

    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        time.sleep(0.02)
        path.write_text("two")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` would
    assert digest_in(tmp_path, "a.cu") == digest("a.cu", b"two")
    path.unlink()
    assert digest_in(tmp_path, "a.cu") is None


def test_two_saves_within_one_tick_of_the_clock(tmp_path, monkeypatch):
    (path := tmp_path / "a.cu").write_text("one")
    status = path.stat()
    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", lambda *_, **__: status)
        patch.setattr(time, "time", lambda: status.st_ctime + 1)
        first = digest_in(tmp_path, "a.cu")
        path.write_text("two")
        second = digest_in(tmp_path, "a.cu")
    assert (first, second) == (digest("a.cu", b"one"), digest("a.cu", b"two"))
