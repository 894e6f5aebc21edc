"""What is missing from a machine is named, with the line that fixes it."""

import os
import subprocess
import sys

import pytest

import kernelsteps as ks
from kernelsteps.runtime import backends, cards, gpu, nvrtc
from tests.support import H100


@pytest.mark.parametrize(
    ("sm", "driver", "majors"), [(90, 13, (13, 12)), (90, 12, (12,)), (70, 13, (12,))]
)
def test_the_compiler_suits_the_card_and_the_driver(sm, driver, majors):
    assert cards.cuda_majors(sm, driver) == majors


@pytest.mark.parametrize(("sm", "driver", "text"), [(61, 13, "SM61"), (80, 11, "driver 525")])
def test_too_old(sm, driver, text):
    with pytest.raises(ks.SetupError, match=text):
        cards.cuda_majors(sm, driver)


@pytest.mark.parametrize("major", [12, 13])
def test_a_gpu_without_cupy(monkeypatch, major):
    monkeypatch.setattr(cards, "card", lambda index: H100)
    monkeypatch.setattr(cards, "driver_cuda_version", lambda: (major, 0))
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(
        ks.SetupError, match=rf'CuPy is not installed: run `pip install ".\[cu{major}'
    ):
        gpu.cupy.__wrapped__()


def test_missing_headers(monkeypatch, tmp_path):
    (tmp_path / "nvidia/cu13/lib").mkdir(parents=True)
    (tmp_path / "nvidia/cu13/lib/libnvrtc.so.13").touch()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    with pytest.raises(ks.SetupError, match=r"CUDA 13's cuda_fp16\.h is not installed: run `pip"):
        nvrtc.find.__wrapped__((13, 12))


def run_without_gpu(program):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", program]
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, check=True
    ).stdout


def test_without_a_gpu_kernels_run_in_the_simulator_unless_a_gpu_is_asked_for():
    output = run_without_gpu("""
import os, numpy as np, kernelsteps as ks
os.environ.pop("KERNELSTEPS_BACKEND", None)
a, c = np.ones((2, 2), "f4"), np.zeros((2, 2), "f4")
print(ks.backend(), ks.matmul(a, a).sum())
os.environ["KERNELSTEPS_BACKEND"] = "gpu"
try:
    ks.gemm(a, a, c)
except ks.SetupError as error:
    print(c.sum(), error)
""")
    assert output.startswith("sim 8.0\n0.0 ")
    assert "nvidia-smi" in output


def test_a_gpu_that_cannot_be_used_is_not_passed_over_in_silence(monkeypatch):
    monkeypatch.setattr(backends, "why_no_gpu", lambda: "CuPy is not installed")
    monkeypatch.setattr(cards, "has_gpu", lambda: True)
    with pytest.warns(UserWarning, match="simulator, because CuPy is not installed"):
        assert backends._default.__wrapped__() == "sim"


def test_importing_loads_nothing_heavy():
    heavy = {"torch", "cupy", "matplotlib", "ml_dtypes"}
    program = f"import sys, kernelsteps; print({heavy} & set(sys.modules))"
    assert run_without_gpu(program) == "set()\n"
