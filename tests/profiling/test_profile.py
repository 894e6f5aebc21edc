"""`ks.profile` and its command: what they show, and the arguments that they refuse."""

import pytest

import kernelsteps as ks
from kernelsteps import cli
from kernelsteps.profiling import estimating
from kernelsteps.profiling import report as profile_report
from kernelsteps.runtime.errors import NoEstimateError, TooSlowError
from tests.cli.test_commands import NAIVE, NO_GPU, kernelsteps
from tests.profiling.profiles import N, small

pytestmark = pytest.mark.usefixtures("in_simulator")

EMPTY = ks.RawKernel('extern "C" __global__ void no() {}', "no")


@pytest.mark.parametrize("error", [NoEstimateError, TooSlowError, ks.SetupError])
def test_without_an_estimate_a_profile_says_why_and_has_its_counts(monkeypatch, error):
    def refuse(*_):
        raise error("for this reason")

    monkeypatch.setattr(estimating.estimating, "of_call", refuse)
    found = small("x[i] += 1;")
    assert (found.seconds, found.tflops, found.bound, found.advice) == (None, None, None, ())
    assert "for this reason" in found.markdown() and "Instructions" in repr(found)
    assert "µs" not in repr(found) and found.plot().png()


def test_an_empty_kernel_has_a_profile():
    found = ks.profile(EMPTY, (1,), (1,), ())
    assert found.bound == "latency-bound" and "Give it more to do" in repr(found)


def test_a_notebook_gets_the_text_with_code_kept_as_code_and_the_picture(monkeypatch):
    shown = []
    monkeypatch.setattr(profile_report, "display", shown.append)
    small("x[8 * i] += 1;  // `` <b>", threads=N // 8)._ipython_display_()
    assert "``` x[8 * i] += 1; // `` <b> ```" in shown[0].data
    assert shown[1].png().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("args", "keywords", "text"),
    [
        (["gemm_niave"], {}, "Did you mean gemm_naive"),
        ([3], {}, "kernel is of type int"),
        (["gemm_naive", (1,)], {}, "picks its own grid"),
        (["gemm_naive"], {"dtype": "int8"}, "takes float32, not int8"),
        (["gemm_naive"], {"shape": (1, 2)}, "three sizes"),
        (["gemm_naive"], {"shape": (10**5,) * 3}, "choose a smaller one"),
        (["attention_naive"], {"shape": (1, 1, 1, 10**5, 10**5, 8)}, "choose a smaller one"),
        (["attention_mma"], {"shape": (1, 3, 2, 8, 8, 8)}, "a multiple of K's"),
        (["gemm_naive"], {"nsight": "no"}, "True or False"),
        ([EMPTY], {}, "grid, block and args must follow"),
        ([EMPTY, (1,), (1,), ()], {"dtype": "float32"}, "leave them out"),
        ([EMPTY, (0,), (1,), ()], {}, "at least one block"),
    ],
)
def test_bad_arguments_are_named(args, keywords, text):
    with pytest.raises((TypeError, ValueError), match=text):
        ks.profile(*args, **keywords)


@pytest.mark.parametrize(
    ("rung", "dtype", "shape", "text"),
    [
        ("gemm_naive", "real", None, "--dtype is 'real'"),
        ("gemm_naive", "int8", None, "takes float32"),
        ("gemm_naive", None, "4x", "--shape is '4x'"),
        ("gemm_naive", None, "0", "three sizes"),
        ("attention_mma", None, "64", "six sizes"),
    ],
)
def test_the_command_raises_one_kind_of_error(rung, dtype, shape, text):
    with pytest.raises(cli.BadInput, match=text):
        cli.profiling.profile(rung, dtype, shape, True)


@pytest.mark.thorough
def test_the_command_prints_a_verdict_or_one_message(tmp_path, edit):
    status, output = kernelsteps("profile", "gemm_mma", "--dtype", "BF16", cwd=tmp_path, **NO_GPU)
    assert (status, "Remove the bank conflicts" in output) == (0, True)
    assert kernelsteps("profile", "softmax", cwd=tmp_path, **NO_GPU)[0] == 2
    course = edit(NAIVE, "sum = 0.0f;", "sum = 0.0f")
    status, output = kernelsteps("profile", "gemm_naive", "--shape", "64", cwd=course, **NO_GPU)
    assert (status, "does not compile" in output) == (1, True)
