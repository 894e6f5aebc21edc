"""A user without HOME and without an entry in /etc/passwd, as in many containers."""

import pwd
from pathlib import Path
from unittest.mock import Mock

import platformdirs
import pytest

from kernelsteps import GemmConfig
from kernelsteps.cli import doctor
from kernelsteps.ops.gemm import tuned
from kernelsteps.runtime.kernel import build
from tests.support import H100, imagined_product

PRODUCT, CHOICE = imagined_product(64, 64, 64), GemmConfig(split_k=2)


@pytest.fixture(autouse=True, params=["platformdirs raises", "platformdirs gives ~"])
def _no_home(request, tmp_path, monkeypatch, tuning_file):
    places = "XDG_CACHE_HOME", "XDG_DATA_HOME", "KERNELSTEPS_CACHE_DIR", "KERNELSTEPS_TUNING_FILE"
    for name in ("HOME", *places):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", Mock(side_effect=KeyError))
    if request.param.endswith("~"):
        for name in ("user_cache_path", "user_data_path"):
            monkeypatch.setattr(platformdirs, name, lambda app: Path("~", app))
    monkeypatch.chdir(tmp_path)
    tuned._usual_path.cache_clear()
    yield
    tuned._usual_path.cache_clear()


def test_kernels_compile_without_a_cache(compiler, tmp_path):
    kernel = build('extern "C" __global__ void f() {}', "f.cu", "f", compiler, "sm_80", (), ["6*7"])
    assert (kernel.constants, list(tmp_path.iterdir())) == ({"6*7": 42}, [])


def test_doctor_names_the_cause_and_the_cure():
    found = next(one for one in doctor.findings() if one.subject == "Cache")
    assert found.state == "none"
    assert "no home folder" in found.text
    assert "KERNELSTEPS_CACHE_DIR" in found.text


@pytest.mark.parametrize("given", ["", "~/tuning.json"])
def test_a_tuning_choice_needs_a_place(tmp_path, monkeypatch, given):
    monkeypatch.setenv("KERNELSTEPS_TUNING_FILE", given)
    with pytest.warns(UserWarning, match="no home folder: set KERNELSTEPS_TUNING_FILE"):
        tuned.remember(H100, PRODUCT, CHOICE)
    assert (tuned.recall(H100, PRODUCT), list(tmp_path.iterdir())) == (None, [])

    monkeypatch.setenv("KERNELSTEPS_TUNING_FILE", str(tmp_path / "mine.json"))
    tuned.remember(H100, PRODUCT, CHOICE)
    assert tuned.recall(H100, PRODUCT) == CHOICE
