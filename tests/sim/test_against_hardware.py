"""The simulator agrees with an H100: with its recorded answers, and with the card itself."""

import functools
import shutil

import numpy as np
import pytest
import torch

import kernelsteps as ks
from kernelsteps.runtime import gpu
from tests.sim import hardware
from tests.sim.patterns import PATTERNS
from tests.sim.support import kernel
from tests.support import RUNGS_AND_TYPES, card, require, small_integers

every_probe = pytest.mark.parametrize("name", hardware.PROBES)


def simulated_counts(pattern, names):
    report = pattern.launch(functools.partial(ks.RawKernel.simulate, check=False))
    return {name: report.counters[name] for name in names}


@pytest.mark.thorough
@every_probe
def test_a_probe_gives_what_was_recorded(name):
    assert hardware.digests(hardware.run_probe(name, "sim")) == hardware.recording()["probes"][name]


@pytest.mark.thorough
@pytest.mark.parametrize("pattern", PATTERNS, ids=lambda pattern: pattern.name)
def test_the_counters_are_those_that_nsight_recorded(pattern):
    recorded = hardware.recording()["patterns"][pattern.name]
    assert simulated_counts(pattern, recorded) == recorded


@pytest.mark.gpu
@every_probe
def test_a_probe_gives_what_the_card_does(name):
    require("gemm_cluster", "float16")
    real, simulated = (hardware.run_probe(name, backend) for backend in ("gpu", "sim"))
    for line, values in real.items():
        np.testing.assert_array_equal(simulated[line], values, err_msg=line)


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("ncu"), reason="Nsight Compute is not installed")
def test_the_counters_are_nsights():
    if card().sm < 80:
        pytest.skip("the counters follow the cards from SM80 on")
    real = hardware.nsight_counts()
    assert {p.name: simulated_counts(p, real[p.name]) for p in PATTERNS} == real


@pytest.mark.gpu
@pytest.mark.parametrize(("rung", "dtype"), RUNGS_AND_TYPES)
def test_a_rung_gives_what_the_card_does(rung, dtype):
    require(rung, dtype)
    a, b = small_integers((2, 150, 300), dtype), small_integers((300, 141), dtype, 1)
    if dtype == "float32":  # without tensor cores, any values round alike
        a, b = (np.random.default_rng(0).standard_normal(x.shape, dtype) for x in (a, b))
    with ks.use_backend("sim"):
        simulated = ks.matmul(a, b, kernel=rung)
    assert simulated.tobytes() == ks.matmul(a, b, kernel=rung).tobytes()


@pytest.mark.gpu
def test_arrays_on_the_gpu_can_be_simulated():
    for convert in (gpu.cupy().array, lambda x: torch.tensor(x).cuda()):
        a, c = convert(small_integers((16, 16), "float32")), convert(np.ones((16, 40), "f4"))
        with ks.use_backend("sim"):
            result = ks.matmul(a.T, a)
            ks.gemm(a.T, a, c[:, 3:19])
        assert (type(result), result.device) == (type(a), a.device)
        assert result.tolist() == c[:, 3:19].tolist() == ks.matmul(a.T, a).tolist()
        assert c[:, 19:].sum() == 16 * 21


MATHS = {
    "sin(x * 1e5)": lambda x: torch.sin(x * 1e5),
    "cos(x)": torch.cos,
    "tan(x)": torch.tan,
    "exp(x)": torch.exp,
    "expm1(x)": torch.expm1,
    "log(fabs(x))": lambda x: x.abs().log(),
    "log1p(x * x)": lambda x: (x * x).log1p(),
    "pow(fabs(x), x)": lambda x: x.abs() ** x,
    "tanh(x)": torch.tanh,
    "erf(x)": torch.erf,
    "erfc(x)": torch.erfc,
    "atan2(x, x * x)": lambda x: torch.atan2(x, x * x),
    "asinh(x)": torch.asinh,
    "rsqrt(fabs(x))": lambda x: x.abs().rsqrt(),
    "lgamma(fabs(x) + 3)": lambda x: (x.abs() + 3).lgamma(),
    "hypot(x, x + 1)": lambda x: torch.hypot(x, x + 1),
}


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_the_maths_library_is_within_a_few_steps(name, dtype):
    x = ((np.arange(256) - 127.5) / 16).astype(dtype)
    results = np.zeros((len(MATHS), 256), dtype)
    lines = (f"y[{256 * row} + t] = {call};" for row, call in enumerate(MATHS))
    body = f"const {name} x = all[t];" + "".join(lines).replace("1e5", f"{name}(1e5)")
    kernel(body, f"const {name}* all, {name}* y")((2,), (128,), (x, results))
    for (call, exact), result in zip(MATHS.items(), results, strict=True):
        expected = exact(torch.tensor(x).double()).numpy()
        np.testing.assert_allclose(result, expected, rtol=8 * np.finfo(dtype).eps, err_msg=call)


def test_the_fast_intrinsics_are_close():
    x = np.linspace(0.1, 3, 64, dtype=np.float32)
    y = np.zeros_like(x)
    body = "y[t] = __expf(x[t]) + __fdividef(__sinf(x[t]), x[t]) + __logf(x[t])"
    body += " + float(hexp(__half(1)));"
    kernel(body, "const float* x, float* y", "#include <cuda_fp16.h>")((1,), (64,), (x, y))
    np.testing.assert_allclose(y, np.exp(x) + np.sin(x) / x + np.log(x) + 2.71875, rtol=2e-5)
