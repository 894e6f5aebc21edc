"""`doctor` names the cure for a torch or a CuPy that does not suit the machine."""

import platform
from types import SimpleNamespace

import pytest
import torch

from kernelsteps.cli import doctor
from kernelsteps.runtime import backends, cards, gpu, simulator
from tests.support import H100, V100


@pytest.fixture
def examine(monkeypatch):
    """Gives the findings by subject, on a made-up machine whose torch sees no GPU."""

    def findings(card=H100, driver=12, machine="x86_64", cupy=12, nvrtc=lambda: (12, 8)):
        cuda = SimpleNamespace(
            runtime=SimpleNamespace(runtimeGetVersion=lambda: 1000 * cupy + 20),
            nvrtc=SimpleNamespace(getVersion=nvrtc),
        )
        monkeypatch.setattr(gpu, "cupy", lambda: SimpleNamespace(__version__="14.2", cuda=cuda))
        monkeypatch.setattr(gpu, "compiler", lambda _: simulator.compiler())
        monkeypatch.setattr(cards, "has_gpu", lambda: True)
        monkeypatch.setattr(cards, "card", lambda _: card)
        monkeypatch.setattr(cards, "driver_cuda_version", lambda: (driver, 0))
        monkeypatch.setattr(backends, "backend", lambda: "gpu")
        monkeypatch.setattr(platform, "machine", lambda: machine)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(doctor, "_product", str)
        return {finding.subject: finding for finding in doctor.findings()}

    return findings


@pytest.mark.parametrize(
    ("card", "driver", "machine", "cure"),
    [
        (H100, 12, "aarch64", "PyTorch's own build for CUDA 12"),
        (H100, 13, "aarch64", '"torch>=2.11"'),
        (H100, 12, "x86_64", '"torch<2.11"'),
        (V100, 13, "x86_64", '"torch<2.11"'),
    ],
)
def test_a_torch_that_cannot_use_the_gpu(examine, card, driver, machine, cure):
    finding = examine(card, driver, machine)["torch"]
    assert finding.state == "MISSING"
    assert cure in finding.text


@pytest.mark.parametrize(
    ("cupy", "nvrtc", "cure"), [(12, 13, "pip uninstall nvidia-cuda-nvrtc"), (13, 12, ".[cu13]")]
)
def test_a_cupy_that_takes_another_releases_compiler(examine, cupy, nvrtc, cure):
    finding = examine(cupy=cupy, nvrtc=lambda: (nvrtc, 0))["CuPy"]
    assert finding.state == "MISSING"
    assert f"built for CUDA {cupy}" in finding.text
    assert cure in finding.text


def test_a_cupy_with_its_own_compiler_or_with_none(examine):
    def none():
        raise RuntimeError("CuPy failed to load libnvrtc.so.12")

    assert examine()["CuPy"].state == examine(nvrtc=none)["CuPy"].state == "ok"
