"""A reader's copy from the first release still works, with the progress that they made in it.

The archive has the marker and CUDA files that its `kernelsteps init` wrote. Two exercises were then
solved, and a third was left broken.
"""

import tarfile
from pathlib import Path

import pytest
import torch

import kernelsteps as ks
from kernelsteps.cli.copy_out import copy_out
from kernelsteps.course import exercises, lesson
from kernelsteps.course.exercises import catalogue, judge
from kernelsteps.runtime import sources


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The copy's files, by their path. It is the working directory, and is in use."""
    with tarfile.open(Path(__file__).with_name("copy_format_1.tar.xz")) as archive:
        contents = {tmp_path / one.name: archive.extractfile(one).read() for one in archive}
    for path, content in contents.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    monkeypatch.chdir(tmp_path)
    sources.use_nearest(tmp_path)
    return contents


def test_progress_is_kept(stored):
    states = {exercise.name: judge.state(exercise) for exercise in catalogue.ALL}
    started = {name: state for name, state in states.items() if state != "not started"}
    assert started == {"saxpy": "passed", "join_parts": "passed", "best_token": "wrong"}


def test_init_adds_what_is_new_and_changes_nothing(stored, tmp_path):
    added, _ = copy_out(tmp_path)
    assert Path("common/kernels/rmsnorm_backward.cu") in added
    assert {path: path.read_bytes() for path in stored} == stored
    assert exercises.check("saxpy").state == "passed"


def test_its_rungs_suit_the_package(stored, capsys):
    lesson.check("gemm_naive")
    assert "gemm_naive is right" in capsys.readouterr().out


def test_a_kernel_that_it_lacks_compiles_with_its_headers(stored):
    generator = torch.Generator().manual_seed(0)
    x, weight, upstream = (torch.randn(s, generator=generator) for s in ((3, 70), (70,), (3, 70)))
    inputs = x.requires_grad_(), weight.requires_grad_()
    results = ks.rmsnorm(x, weight, eps=1e-6), torch.nn.functional.rms_norm(x, (70,), weight, 1e-6)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, upstream) for y in results))
