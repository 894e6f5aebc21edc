"""A kernel's PTX and SASS."""

import pytest

import kernelsteps as ks
from kernelsteps.course import lesson
from kernelsteps.runtime import disassembler

CODE = """__device__ float twice(float x) { return x + x; }
extern "C" __global__ void other(float* x) { x[0] = __sinf(x[0]); }
extern "C" __global__ void mine(float* x) {
  // a comment about twice(
  float value = x[threadIdx.x];  // ``` <b>
  x[threadIdx.x] = twice(value);
}"""
MINE = ks.RawKernel(CODE, "mine")
# As nvdisasm prints it.
SASS = """	.section	.text.other,"ax",@progbits
	//## File "kernel.cu", line 2
        /*0000*/                   MUFU.SIN R0, R0 ;
	.section	.text.mine,"ax",@progbits
mine:
.text.mine:
	//## File "kernel.cu", line 5
        /*0000*/               @P0 LDG.E R0, desc[UR4][R2.64] ;
	//## File "kernel.cu", line 1 inlined at "kernel.cu", line 6
	//## File "kernel.cu", line 6
        /*0010*/                   FADD R5, R0, R0 ;
	//## File "kernel.cu", line 6
        /*0020*/                   STG.E desc[UR4][R2.64], R5 ;
.L_x_0:
        /*0030*/                   NOP;
"""


@pytest.fixture
def tool(tmp_path, monkeypatch):
    """tool(script) makes that the only disassembler."""

    def install(script):
        (file := tmp_path / "nvdisasm").write_text(f"#!/bin/sh\n{script}")
        file.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=":")

    return install


def test_a_kernels_ptx_leaves_out_its_neighbours():
    shown = lesson.ptx(MINE)
    assert shown.opcodes["ld.global.f32"] == 1 and "sin" not in repr(shown)
    assert "// 6: x[threadIdx.x] = twice(value);" in repr(shown)


@pytest.mark.parametrize("line", [6, "twice(value", "= twice"])
def test_a_line_includes_what_it_calls(line):
    opcodes = lesson.ptx(MINE, line).opcodes
    assert (opcodes["add.f32"], opcodes["st.global.f32"], opcodes["ld.global.f32"]) == (1, 1, 0)


def test_a_line_without_code_says_so():
    assert "Line 4 of kernel.cu has no PTX" in repr(lesson.ptx(MINE, 4))


def test_the_readers_text_cannot_end_the_listing():
    text = lesson.ptx(MINE, 5)._repr_markdown_()
    assert "\n````text\n" in text and text.endswith("\n````") and "<b>" in text


def test_a_long_listing_is_cut_unless_all_is_asked_for():
    short, whole = lesson.ptx("gemm_naive", most=5), lesson.ptx("gemm_naive", most=None)
    assert f"and {whole.opcodes.total() - 5} more" in repr(short) and "more" not in repr(whole)
    assert "bra $L__BB0" in repr(whole) and "\n$L__BB0" in repr(whole)


@pytest.mark.parametrize(("dtype", "word"), [("float16", ".f16."), ("bfloat16", ".bf16.")])
def test_a_rung_is_compiled_for_the_type(dtype, word):
    shown = lesson.ptx("gemm_mma", "mma<", dtype=dtype, shape=(128, 128, 64))
    assert word in shown.opcodes.most_common(1)[0][0]


def test_a_rung_that_is_not_raced_has_ptx_too():
    assert any(opcode.startswith("shfl") for opcode in lesson.ptx("softmax_warp").opcodes)


@pytest.mark.parametrize(
    ("args", "keywords", "text"),
    [
        (["gemm_nave"], {}, "Did you mean gemm_naive"),
        ([MINE, 8], {}, "from 1 to 7"),
        ([MINE, True], {}, "line is True"),
        ([MINE, "thrice"], {}, "no line of kernel.cu has that text"),
        ([MINE], {"most": 0}, "most is 0"),
        ([MINE], {"dtype": "float16"}, "leave them out"),
    ],
)
def test_bad_arguments_are_named(args, keywords, text):
    with pytest.raises(ValueError, match=text):
        lesson.ptx(*args, **keywords)


def test_sass_is_read_by_kernel_and_line(tool):
    tool(f"cat <<'END'\n{SASS}END")
    assert list(lesson.sass(MINE).opcodes) == ["LDG.E", "FADD", "STG.E"]
    assert list(lesson.sass(MINE, 6).opcodes) == ["FADD", "STG.E"]
    assert list(lesson.sass(MINE, 1).opcodes) == ["FADD"]


def test_an_outline_keeps_the_order_and_counts_repeats():
    whole = lesson.ptx("gemm_warp_tiles", shape=(128, 128, 64))
    rows = [row.split(" × ") for row in repr(whole.outline("fma", "bar")).splitlines()[1:]]
    assert {text[:3] for _, text in rows} == {"fma", "bar"} and len(rows) < 10
    assert sum(int(n) for n, text in rows if "fma" in text) == whole.opcodes["fma.rn.f32"]


def test_an_outline_keeps_different_waits_apart():
    rows = repr(lesson.ptx("attention_overlap").outline("wgmma.wait"))
    assert "aligned 0;" in rows and "aligned 1;" in rows


def test_without_a_disassembler_the_cure_is_shown(monkeypatch):
    monkeypatch.setattr(disassembler, "find", lambda: None)
    assert "pip install nvidia-cuda-nvdisasm" in lesson.sass(MINE)._repr_markdown_()
    assert "pip install" in repr(lesson.sass(MINE).outline("FADD"))


def test_a_disassembler_that_is_too_old_is_named(tool):
    tool("echo 'Unsupported ELF ABI' >&2; exit 1")
    assert "Unsupported ELF ABI" in repr(lesson.sass(MINE))


@pytest.mark.skipif(not disassembler.find(), reason="nvdisasm is not installed")
def test_the_real_disassembler_finds_the_multiply_adds():
    shown = lesson.sass("gemm_naive", "sum +=", shape=(64, 64, 64))
    assert shown.opcodes["FFMA"] and not any(name.startswith("STG") for name in shown.opcodes)
