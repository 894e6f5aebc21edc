"""A pickle that version 0.1.0 wrote loads whole.

format_1.pickle has every public function on arrays, and an object of each class that can be stored.
"""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import kernelsteps as ks

FILE = Path(__file__).with_name("format_1.pickle")


@pytest.fixture(scope="module")
def stored():
    return pickle.loads(FILE.read_bytes())


def test_functions(stored):
    assert len(stored["functions"]) == 29
    assert stored["functions"] == {name: getattr(ks, name) for name in stored["functions"]}


def test_arrays(stored):
    assert ks.to_layout(stored["blocked"], "row_major").tolist() == [[0, 1, 2], [3, 4, 5]]
    assert stored["prepared"].data.tolist() == [[1, -2], [3, 4]]
    assert ks.dequantize(stored["quantized"])[:4].tolist() == [-16, -14, -14, -12]


def test_choices_and_kernels(stored):
    assert stored["config"] == ks.GemmConfig((64, 64), split_k=2)
    assert stored["enums"] == (ks.Layout.ZN, ks.DataType.F16, ks.Architecture.SM80)
    ones = np.ones((8, 8), np.float16)
    assert (stored["operation"].run(ones, ones) == 8).all()
    stored["raw"]((1,), (1,), (x := np.zeros(1, np.float32),))
    assert x[0] == 7


def test_nothing_need_be_imported_first():
    script = f"""
from kernelsteps.ops.code_books import UNSIGNED_DYNAMIC8
import pickle
pickle.load(open({str(FILE)!r}, "rb"))
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_a_kernel_that_has_run_can_be_pickled(tmp_path):
    (tmp_path / "seven.cuh").write_text("constexpr int kSeven = 7;")
    file = tmp_path / "k.cu"
    file.write_text('#include "seven.cuh"\n__global__ void k(float* x) { *x += kSeven; }')
    kernel, x = ks.RawKernel.from_file(file, "k"), np.zeros(1, np.float32)
    kernel.simulate((1,), (1,), (x,))
    pickle.loads(pickle.dumps(kernel))((1,), (1,), (x,))
    assert x[0] == 14
