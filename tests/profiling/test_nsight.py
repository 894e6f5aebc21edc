"""Nsight Compute's part in a profile, with a script that stands in for it."""

import functools
import sys
import time
from pathlib import Path

import pytest

from kernelsteps.profiling import nsight, replay
from kernelsteps.runtime import sources

JOB = replay.ReplayJob(functools.partial(print, "the job ran"), 0, sources.BUNDLED)


@pytest.fixture
def ncu(tmp_path, monkeypatch):
    """ncu(code) puts a Python script of that name on the PATH, and reads with it."""
    monkeypatch.setenv("PATH", str(tmp_path))

    def read(code):
        (file := tmp_path / "ncu").write_text(f"#!{sys.executable}\nimport sys\n{code}")
        file.chmod(0o755)
        return nsight.read("mine", JOB)

    return read


def test_counters_are_read_from_among_other_output(ncu):
    reading = ncu("""
assert {"--clock-control=none", "--kernel-name=mine", "--launch-count=1"} <= set(sys.argv)
names = next(word for word in sys.argv if word.startswith("--metrics="))[10:].split(",")
print('==PROF== Connected to process 7\\n"printed by the kernel"')
values = ["n/a", *["1,234.5"] * (len(names) - 1)]
for row in (["ID", *names], ["", *["%"] * len(names)], ["0", *values]):
    print(",".join(f'"{cell}"' for cell in row))
""")
    assert reading == nsight.Reading(dict.fromkeys(list(nsight.METRICS)[1:], 1234.5))


def test_the_child_can_run_the_job(ncu):
    reading = ncu("""
import runpy, unittest.mock
from kernelsteps.runtime import gpu
gpu.cupy = unittest.mock.MagicMock()
module, sys.argv = sys.argv[-2], ["", sys.argv[-1]]
runpy.run_module(module, run_name="__main__")
""")
    assert reading.why_missing.endswith("It said: the job ran")


def test_its_absence_is_explained(ncu):
    assert nsight.read("mine", JOB) == nsight.Reading(why_missing=nsight.MISSING)


def test_a_refusal_is_explained(ncu):
    reading = ncu("sys.exit('==ERROR== ERR_NVGPUCTRPERM - The user does not have permission')")
    assert reading == nsight.Reading(why_missing=nsight.NOT_PERMITTED)


def test_any_other_failure_is_quoted(ncu):
    reading = ncu("print('==PROF== hello\\n==ERROR== LibraryNotLoaded\\n==PROF== bye')")
    assert not reading.values and reading.why_missing.endswith("It said: LibraryNotLoaded")


def test_one_that_hangs_is_stopped_with_its_own_child(ncu, tmp_path, monkeypatch):
    monkeypatch.setattr(nsight, "TIMEOUT_SECONDS", 2)
    reading = ncu(f"""
import subprocess
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
open({str(tmp_path / "pid")!r}, "w").write(str(child.pid))
child.wait()
""")
    assert "stopped after 2 s" in reading.why_missing
    time.sleep(0.5)
    status = Path("/proc", (tmp_path / "pid").read_text(), "status")
    assert not status.exists() or "zombie" in status.read_text()
