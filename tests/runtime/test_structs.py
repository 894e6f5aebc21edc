"""A struct is packed as CUDA lays it out, and a reader's edit of its fields is refused."""

import struct

import numpy as np
import pytest
import torch

import kernelsteps as ks
from kernelsteps.runtime import sources
from kernelsteps.runtime.kernel import build
from kernelsteps.runtime.structs import Struct
from tests.support import compiler_of, require, torch_device

CODE = """
enum class Side { kLeft, kRight };
template <typename T> struct Inner { const T* data; int count; };
struct Outer { bool flag; Inner<float> first, second; float scales[2]; Side side; double total; };
extern "C" __global__ void f(Outer outer, double* y) { *y = outer.total; }
"""
INNER = Struct("Inner<float>", {"data": "pointer", "count": "int32"})
OUTER = Struct(
    "Outer",
    {
        "flag": "bool",
        "first second": INNER,
        "scales[0] scales[1]": "float32",
        "side": "int32",
        "total": "float64",
    },
)
every_compiler = pytest.mark.parametrize("major", [12, 13])


def built(code, major, structs=(OUTER,)):
    return build(code, "f.cu", "f", compiler_of(major), "sm_80", structs=structs)


def test_fields_are_padded_as_in_cuda():
    packed = OUTER.pack(True, INNER.pack(256, 1), INNER.pack(512, 2), 0.5, 1.5, 1, 2.5)
    assert packed == struct.pack("<?7xQi4xQi4x2fi4xd", True, 256, 1, 512, 2, 0.5, 1.5, 1, 2.5)


def test_a_value_that_does_not_fit_is_not_cut_short():
    with pytest.raises(struct.error):
        INNER.pack(0, 2**31)


@every_compiler
def test_the_check_adds_no_code(major):
    checked, plain = built(CODE, major), built(CODE, major, ())
    assert checked.ptx == plain.ptx
    assert "warning" not in checked.log
    assert checked.parameters[0].size == OUTER.size


@every_compiler
@pytest.mark.parametrize(
    ("old", "new", "text"),
    [
        ("first, second", "second, first", "Outer::first must be Inner<float>, at byte 8"),
        ("int count", "long long count", "Inner<float>::count must be int32, at byte 8"),
        ("int count", "float count", "Inner<float>::count must be int32"),
        ("const T* data", "long long data", "Inner<float>::data must be pointer"),
        ("float scales", "int scales", r"Outer::scales\[0\] must be float32"),
        ("double total;", "double total; int more;", "Outer must have 64 bytes"),
        ("int count", "int length", '"Inner<float>" has no member "count"'),
    ],
)
def test_any_other_layout_is_refused(old, new, text, major):
    with pytest.raises(ks.CompileError, match=text):
        built(CODE.replace(old, new), major)


def test_an_error_in_the_file_itself_is_reported_alone():
    with pytest.raises(ks.CompileError, match=r"f\.cu:5: error") as caught:
        built(CODE.replace("outer.total;", "outer.total"), 12)
    assert "static_assert" not in str(caught.value)


def test_reordered_fields_in_a_readers_header(edit):
    require("gemm_wmma", "float16")
    header = next((sources.BUNDLED / sources.INCLUDE_DIR).rglob("matrix.cuh"))
    file = header.relative_to(sources.BUNDLED).as_posix()
    edit(file, "int batches, rows, cols;", "int batches, cols, rows;")
    a = np.ones((16, 16), np.float16)
    with pytest.raises(ks.CompileError, match="Matrix<Output>::rows must be int32, at byte 28"):
        ks.matmul(a, a, kernel="gemm_wmma")


@every_compiler
@pytest.mark.parametrize("other", ["int x[4]", "double x[2]", "float x[3]", "float x[2][2]"])
def test_an_array_has_a_length_and_a_type(other, major):
    table = Struct("Table", {"flag": "bool", "x": "float32[4]"})
    code = 'struct Table { bool flag; float x[4]; }; extern "C" __global__ void f(Table) {}'
    assert table.pack(True, b"0123" * 4) == b"\1\0\0\0" + b"0123" * 4
    assert built(code, major, (table,)).parameters[0].size == table.size
    with pytest.raises(ks.CompileError, match=r"Table::x must be float32\[4\], at byte 4"):
        built(code.replace("float x[4]", other), major, (table,))


def test_an_edited_code_book_or_search_tree(edit):
    header, x = "common/include/quant/code_book.cuh", np.ones(64, np.float32)
    quantized = ks.quantize(x, "nf4")
    edit(header, "float values[", "int values[")
    with pytest.raises(ks.CompileError, match=r"CodeBook<4>::values must be float32\[16\]"):
        ks.dequantize(quantized)
    edit(header, "uint8_t codes[", "int codes[")
    with pytest.raises(ks.CompileError, match=r"SearchTree<4>::codes must be uint8\[16\]"):
        ks.quantize(x, "nf4")


def test_the_optimizers_maps_in_another_order(edit):
    edit(
        "common/include/optim/optimizer_state.cuh",
        "with_sign, for_squares",
        "for_squares, with_sign",
    )
    parameter = torch.zeros(4096, device=torch_device(), requires_grad=True)
    parameter.grad = torch.ones_like(parameter)
    with pytest.raises(ks.CompileError, match=r"Maps::with_sign\.book must be CodeBook<8>"):
        ks.optim.Adam([parameter], state_bits=8).step()
