"""The %%cuda magic, and the dry run that keeps a broken kernel from a GPU."""

import pickle

import numpy as np
import pytest
from IPython.core.error import UsageError

import kernelsteps as ks
from kernelsteps.course import traced
from kernelsteps.runtime import backends, simulator
from kernelsteps.runtime.guarded import GuardedKernel
from kernelsteps.runtime.raw import compiled

TWO = """\
extern "C" __global__ void add(float* x, int n) {  // größer
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) x[i] += BY;
}
extern "C" __global__ void clear(float* x) { x[threadIdx.x] = 0; }
"""
UNGUARDED = TWO.replace("if (i < n) ", "")
ENDLESS = TWO.replace("if (i < n) x[i] += BY", "while (n) atomicAdd(x, 1)")


def test_a_cell_defines_its_kernels(shell):
    shell.run_cell(f"%%cuda -DBY=3\n{TWO}").raise_error()
    x = np.ones(5, np.float32)
    shell.user_ns["add"]((2,), (4,), (x, 5))
    shell.user_ns["clear"]((1,), (2,), (x,))
    assert x.tolist() == [0, 0, 4, 4, 4]


def test_errors_and_diagnoses_name_the_cells_lines(shell, capsys):
    error = shell.run_cell(f"%%cuda\n{TWO}").error_in_exec
    assert isinstance(error, ks.CompileError)
    assert 'cell:4: error: identifier "BY" is undefined' in str(error)
    assert "magic.py" not in capsys.readouterr().out
    shell.run_cell(f"%%cuda -DBY=1\n{UNGUARDED}")
    with pytest.raises(ks.KernelError, match=r"cell:4:  x\[i\] \+= BY"):
        shell.user_ns["add"]((2,), (4,), (np.ones(5, np.float32), 5))


def test_a_cell_may_begin_with_a_byte_order_mark(shell):
    shell.run_cell_magic("cuda", "-DBY=1 --unguarded", f"\ufeff{TWO}")
    with ks.use_backend("sim"), pytest.raises(ks.KernelError, match="cell:6:"):
        shell.user_ns["clear"]((1,), (2,), (np.ones(1, np.float32),))


PROGRAM = """\
#include <cstdio>
namespace a { __global__ void one(float* x) { *x = uint(1); } }
namespace b { __global__ void one(float* x) { *x = -1; } }
static __global__ void two(float* x) { *x = 2; }
template <typename T, int kValue, bool kNegative>
__global__ void put(T* x) { *x = kNegative ? -kValue : kValue; }
int main() { two<<<1, 1>>>(nullptr); }
"""


def value_of(shell, kernel):
    x = np.zeros(2, np.float32)
    shell.ev(kernel)((1,), (1,), (x,))
    return x[0]


def test_a_cell_may_be_an_ordinary_program(shell):
    shell.run_cell_magic("cuda", "", PROGRAM)
    kernels = "a_one", "b_one", "two", "put['float', 3, True]"
    assert [value_of(shell, kernel) for kernel in kernels] == [1, -1, 2, -3]
    with pytest.raises(TypeError, match=r"launch it as put\[T, kValue, kNegative\]"):
        value_of(shell, "put")
    with pytest.raises(TypeError, match="its C\\+\\+ name in a string"):
        value_of(shell, "put[float, 3, True]")
    with pytest.raises(TypeError, match="two takes no square brackets"):
        value_of(shell, "two[1, 64]")


def test_the_first_line_names_instances(shell):
    shell.run_cell_magic("cuda", 'put<float, 4, false> five="put<float, 5, false>"', PROGRAM)
    assert (value_of(shell, "put"), value_of(shell, "five")) == (4, 5)


def test_a_cell_may_be_ptx(shell):
    ptx = compiled(ks.RawKernel(PROGRAM, "b::one")).ptx
    shell.run_cell_magic("cuda", "", ptx)
    assert value_of(shell, "b_one") == -1


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("clear.simulate((1,), (9,), (x,))", "clear, in the simulator: access out of bounds"),
        ("clear((1,), (1,), (x, x))", "clear takes 1 arguments"),
        ("clear(1, 1, (x,))", "clear: grid is 1"),
        ("ks.RawKernel('__global__ void f() { oops; }', 'f')((1,), (1,), ())", "kernel.cu does"),
        ("ks.RawKernel.from_file('gone\\x1b.cu', 'f')", "RawKernel.from_file: 'gone\\x1b.cu'"),
        ("ks.tensor_map(x, (3,))", "tensor_map: box is (3,)"),
        ("ks.gemm(x.reshape(1, 4), x.reshape(1, 4))", "gemm: A is (1, 4)"),
        ("traced.banks(3)", "banks: got a int"),
        ("ks.benchmark(clear)", "benchmark: launch is of type"),
        ("ks.benchmark(lambda A, B, C: clear((1,), (1,), (C,)))", "Your kernel is wrong"),
        ("ks.verify('gone.json')", "gone.json: "),
    ],
)
def test_a_mistake_shows_its_message_alone(shell, capsys, cell, message):
    shell.push({"ks": ks, "traced": traced, "x": np.ones(4, np.float32)})
    shell.run_cell_magic("cuda", "-DBY=1", TWO)
    error = shell.run_cell(cell).error_in_exec
    assert str(error).startswith(message)
    assert capsys.readouterr().out.strip() == str(error).strip()
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_a_bug_keeps_its_traceback(shell, capsys, monkeypatch):
    monkeypatch.setattr("kernelsteps.runtime.raw.unmapped", None)
    shell.run_cell_magic("cuda", "-DBY=1 --unguarded", TWO)
    shell.run_cell("clear((1,), (1,), (None,))")
    assert "raw.py" in capsys.readouterr().out


def test_a_warning_is_shown(shell, capsys):
    shell.run_cell('%%cuda\nextern "C" __global__ void idle() {\n  int unused;\n}')
    assert "cell:3: warning" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "cell", "error", "text"),
    [
        ("", "// nothing", ks.CompileError, "has no kernel"),
        ("", "int main() {}\n__device__ int f() { oops; }", ks.CompileError, "cell:3: error"),
        ("-DBY=1 ad<3>", TWO, ks.CompileError, "It has:\n    add\n    clear"),
        ("--fast", TWO, ks.CompileError, "--fast"),
        ("add", TWO, UsageError, "takes --exercise NAME"),
        ("--exercise", TWO, UsageError, "takes --exercise NAME"),
        ("--exercise saxpi", TWO, UsageError, "did you mean saxpy"),
    ],
)
def test_bad_cells(shell, line, cell, error, text):
    with pytest.raises(error, match=text):
        shell.run_cell_magic("cuda", line, cell)


def test_a_dry_run_changes_nothing_and_scales_its_counts(capsys):
    kernel = ks.RawKernel(TWO.replace("+= BY;", '+= 1, printf("!");'), "add")
    x = np.zeros(2**20, np.float32)
    with backends.dry_run(), simulator.recording() as reports:
        kernel((2**12,), (256,), (x, len(x)))
        kernel((2,), (256,), (x, len(x)))
    assert [(one.estimated, one.counters.flops) for one in reports] == [(True, 2**20), (False, 512)]
    assert (x.any(), capsys.readouterr().out) == (False, "")


def test_a_silent_printf_still_counts_its_arguments():
    code = 'extern "C" __global__ void talk(int n) { assert(printf("%d %d", n, n) == 2); }'
    with backends.dry_run():
        ks.RawKernel(code, "talk")((2,), (40,), (1,))


def test_a_dry_run_runs_the_last_block():
    kernel, x = ks.RawKernel(UNGUARDED, "add", ["-DBY=1"]), np.zeros(2**20 - 1, np.float32)
    with backends.dry_run(), pytest.raises(ks.KernelError, match=r"of block \(4095, 0, 0\)"):
        kernel((2**12,), (256,), (x, len(x)))


@pytest.mark.parametrize(("code", "text"), [(UNGUARDED, "out of bounds"), (ENDLESS, "endless")])
def test_a_refusal_says_how_to_launch_anyway(monkeypatch, code, text):
    monkeypatch.setattr("kernelsteps.runtime.guarded.SECONDS", 1)
    kernel = GuardedKernel(code, "add", ["-DBY=1"])
    with pytest.raises(ks.KernelError, match=f"(?s){text}.*--unguarded"):
        kernel._dry_run((2,), (4,), (np.ones(6, np.float32), 6), 0, stream=None)


@pytest.mark.gpu
def test_a_gpu_gets_only_launches_that_had_a_dry_run(monkeypatch):
    import torch

    monkeypatch.setattr("kernelsteps.runtime.guarded.SECONDS", 1)
    x = torch.zeros(2**20 - 2, device="cuda")
    launch = (2**12,), (256,), (x, len(x))
    for code in (UNGUARDED, ENDLESS):
        with pytest.raises(ks.KernelError, match="--unguarded"):
            GuardedKernel(code, "add", ["-DBY=1"])(*launch)
    kernel = GuardedKernel(TWO, "add", ["-DBY=1"])
    with simulator.recording() as reports:
        kernel(*launch)
        kernel(*launch)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            kernel((2**13,), (128,), (x, len(x)))
    graph.replay()
    assert (len(reports), x.unique().tolist()) == (1, [3])


def test_printing_stops(capsys):
    code = 'extern "C" __global__ void talk() { for (int i = 0; i < 99; ++i) printf("hello\\n"); }'
    ks.RawKernel(code, "talk").simulate((4,), (1024,), ())
    printed = capsys.readouterr().out
    assert (printed[:12], len(printed) // 1000) == ("hello\nhello\n", 100)
    assert "printf stops after 100,000 characters" in printed[-80:]
