"""PTX as a RawKernel's code."""

import numpy as np
import pytest

import kernelsteps as ks
from kernelsteps.runtime import raw

# In the manner of Triton's output, with a version that no assembler knows yet.
PTX = """\
/* Doubles each
   element. */
.version 9.9
.target sm_70
.address_size 64
.visible .entry twice(
  .param .u64 .ptr .global .align 1 twice_param_0,
  .param .u64 .ptr .global .align 1 twice_param_1
)
.reqntid 32
{
  .reg .b32 %r<4>;
  .reg .b64 %rd<4>;
  .loc 1 2 0
  ld.param.b64 %rd1, [twice_param_0];
  mov.u32 %r1, %tid.x;
  mul.wide.u32 %rd2, %r1, 4;
  add.s64 %rd3, %rd1, %rd2;
  ld.global.b32 { %r2 }, [ %rd3 + 0 ];
  .loc 1 3 0
  add.f32 %r3, %r2, %r2;
  st.global.b32 [ %rd3 + 0 ], { %r3 };
  ret;
}
.file 1 "SOURCE"
"""


def launch(size=32):
    return (1,), (32,), (np.ones(size, np.float32), None)


def test_it_runs_and_has_resources(tmp_path):
    (tmp_path / "twice.ptx").write_text(PTX)
    kernel, given = ks.RawKernel.from_file(tmp_path / "twice.ptx", "twice"), launch()
    kernel(*given)
    assert given[2][0].tolist() == [2] * 32
    assert raw.compiled(kernel).resources.registers > 0


def test_without_its_source_the_lines_are_its_own():
    kernel = ks.RawKernel(PTX, "twice")
    assert kernel.simulate(*launch()).lines[19].global_load_sectors == 4
    with pytest.raises(ks.KernelError, match=r"kernel\.ptx:19:  ld\.global\.b32"):
        kernel.simulate(*launch(31))


@pytest.mark.parametrize(("name", "quoted"), [("a.py", "a.py:2:  y = load"), ("a.txt", "ptx:19")])
def test_a_diagnosis_quotes_the_source_that_it_names(tmp_path, name, quoted):
    (tmp_path / name).write_text("def twice(x):\n    y = load(x)\n    store(x, y + y)\n")
    with pytest.raises(ks.KernelError, match=quoted):
        ks.RawKernel(PTX.replace("SOURCE", str(tmp_path / name)), "twice").simulate(*launch(31))


def test_a_compilers_own_ptx_goes_by_its_cpp_name_and_may_return_early():
    code = """namespace n { __global__ void k(float* y, int*) {
                if (threadIdx.x > 3) return;
                __syncthreads();
                y[threadIdx.x] = 7;
              } }"""
    given = launch()
    ks.RawKernel(raw.compiled(ks.RawKernel(code, "k")).ptx, "n::k")(*given)
    assert given[2][0][3:5].tolist() == [7, 1]


@pytest.mark.parametrize(
    ("code", "name", "text"),
    [
        (PTX, "thrice", "no kernel named 'thrice'. It has:\n    twice"),
        (PTX.replace("add.f32", "plus.f32"), "twice", r"kernel\.ptx:21: "),
        (PTX[:300], "twice", "does not assemble"),
    ],
)
def test_bad_ptx(code, name, text):
    with pytest.raises(ks.CompileError, match=text):
        ks.RawKernel(code, name)(*launch())


def test_the_block_must_be_the_one_that_it_requires():
    with pytest.raises(ks.KernelError, match=r"requires \(32, 1, 1\)"):
        ks.RawKernel(PTX, "twice").simulate((1,), (16,), launch()[2])


def test_files_may_have_any_name(tmp_path):
    (tmp_path / "größer.ptx").write_text(PTX.replace("SOURCE", rf"{tmp_path}/caf\303\251.py"))
    with pytest.raises(ks.KernelError, match=r"größer\.ptx:19:  ld\.global"):
        ks.RawKernel.from_file(tmp_path / "größer.ptx", "twice").simulate(*launch(31))
    (tmp_path / "café.py").write_text("def twice(x):\n    y = load(x)\n")
    with pytest.raises(ks.KernelError, match=r"café\.py:2:  y = load"):
        ks.RawKernel.from_file(tmp_path / "größer.ptx", "twice").simulate(*launch(31))
