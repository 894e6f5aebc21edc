"""Ordinary .cu files load as they are, and their kernels go by their C++ names."""

import zipfile

import numpy as np
import pytest

import kernelsteps as ks
from kernelsteps.runtime import backends, nvrtc, raw
from kernelsteps.runtime.kernel import build
from tests.support import compiler_of

PROGRAM = r"""// A whole program. größer
#include <cstdio>
#include <vector>
#include <cublas_v2.h>
#include <torch/extension.h>
#include "detail/helpers.h"
using namespace std;
using namespace torch;

#if !defined(__linux__)
#error Unsupported system
#endif
#define CHECK(call) \
  do { if (call) { /* } */ std::cerr << "failed {"; exit(1); } } while (0)
#define BIND(name, type) \
  void run_##name(torch::Tensor x) { name<<<1, 32>>>(x.data_ptr<type>()); }

static cublasHandle_t handle;
std::vector<float> y = {1, 2};
const char* title = R"(a "raw" } string)";
struct Timer { std::chrono::seconds start; void stop() { CHECK(cudaDeviceSynchronize()); } };

__global__ void __launch_bounds__(32) twice(float* y) {
  y[threadIdx.x] = doubled(y[threadIdx.x]);
}
BIND(twice, float)
BIND(twice, double)

namespace fast::inner {
template <typename T, int kAdd = 5>
__global__ void add(T* y) { y[threadIdx.x] += kAdd; }
}

int main() {
  #pragma omp parallel for
  for (int i = 0; i < 2; ++i) twice<<<1, 32>>>(nullptr);
  return 0;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("twice", &run_twice); }
"""
HELPERS = """#pragma once
#include <stdio.h>
#include "helpers.h"
#define INLINE __device__ __forceinline__

inline float* on_host(int n) {
#define TWO 2
  return new float[n];
}
INLINE float doubled(float x) {
  assert(x >= 0);
  return TWO * x;
}
"""


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("program")
    (folder / "detail").mkdir()
    (folder / "detail/helpers.h").write_text(HELPERS)
    (folder / "program.cu").write_text(PROGRAM, encoding="utf-8")
    return folder / "program.cu"


def result(kernel, dtype=np.float32):
    y = np.ones(2, dtype)
    kernel((1,), (1,), (y,))
    return y[0]


def computed(expression, before="", options=()):
    code = f"{before}\n__global__ void k(double* y) {{ y[0] = {expression}; }}"
    return result(ks.RawKernel(code, "k", options), np.float64)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("twice", 2),
        ("::twice", 2),
        ("fast::inner::add<float, 2>", 3),
        ("inner::add<float, (3 > 2) + 2>", 4),
        ("add<float>", 6),
    ],
)
def test_a_whole_program_loads(file, name, expected):
    assert result(ks.RawKernel.from_file(file, name)) == expected


@pytest.mark.parametrize("major", [12, 13])
def test_with_either_compiler_and_for_a_t4(file, major):
    kernel = ks.RawKernel.from_file(file, "add<int>")._built(compiler_of(major), "sm_75")
    assert (kernel.name[:3], kernel.title) == ("_ZN", "add<int>")
    assert kernel.resources.registers > 0


def test_lines_stay_true_in_the_file_and_in_its_headers(file):
    with pytest.raises(ks.KernelError) as caught:
        ks.RawKernel.from_file(file, "twice").simulate((1,), (2,), (-np.ones(2, np.float32),))
    assert str(caught.value).startswith("twice, in the simulator")
    assert "helpers.h:11:  assert(x >= 0);" in str(caught.value)
    assert "program.cu:24:  y[threadIdx.x] = doubled(" in str(caught.value)


def test_two_headers_may_share_a_name(tmp_path):
    for name, index in (("a", 0), ("b", 9)):
        (tmp_path / name).mkdir()
        text = f"#include <math.h>\n__device__ void {name}(float* y) {{ y[{index}] = 1; }}"
        (tmp_path / name / "part.h").write_text(text)
    for order in ("ab", "ba"):
        includes = "".join(f'#include "{name}/part.h"\n' for name in order)
        (tmp_path / "k.cu").write_text(includes + "__global__ void k(float* y) { a(y); b(y); }")
        with pytest.raises(ks.KernelError, match=r"part\.h:2: .*y\[9\]"), ks.use_backend("sim"):
            result(ks.RawKernel.from_file(tmp_path / "k.cu", "k"))


def test_a_kernel_in_a_header_is_counted_by_that_headers_lines(tmp_path):
    (tmp_path / "k.cuh").write_text("\n\n__global__ void k(float* y) { y[0] = uint(2); }")
    (tmp_path / "main.cu").write_text('#include "k.cuh"\nint main() {}')
    kernel = ks.RawKernel.from_file(tmp_path / "main.cu", "k")
    report = kernel.simulate((1,), (1,), (np.ones(2, np.float32),))
    assert (report.file, report.lines[3].global_store_requests) == ("k.cuh", 1)


@pytest.mark.parametrize("line", ["#line 1", '# 40 "other.cu"'])
def test_a_line_directive_does_not_move_a_diagnosis(line):
    code = f'// one\n// two\n{line}\nextern "C" __global__ void k(float* y) {{\n  y[99] = 1;\n}}'
    with pytest.raises(ks.KernelError, match=r"cu:5:  y\[99\] = 1;"), ks.use_backend("sim"):
        result(ks.RawKernel(code, "k"))


def test_a_return_in_main_does_not_excuse_a_skipped_barrier():
    code = """__global__ void k(float* y) {
                if (threadIdx.x < 32) {
                  y[threadIdx.x] = 1;
                  __syncthreads();
                }
              }
              int main() { return 0; }"""
    with pytest.raises(ks.KernelError, match="divergent barrier"):
        ks.RawKernel(code, "k").simulate((1,), (64,), (np.ones(64, np.float32),))


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("uint(3) + uint32_t(4) + std::int16_t(1) + sizeof(uintptr_t)", 16),
        ("-INFINITY", -np.inf),
        ("FLT_MAX", np.finfo(np.float32).max),
        ("FLT_MIN + DBL_EPSILON * 0", np.finfo(np.float32).tiny),
        ("INT_MAX + isnan(NAN) * 0.5 + offsetof(int2, y)", 2**31 + 3.5),
        ("M_PI", np.pi),
        ("std::min(3, 4) + std::max(1.0, y[1]) + std::sqrt(4.0f)", 6),
        ("std::numeric_limits<float>::lowest()", np.finfo(np.float32).min),
        ("std::is_same_v<uint64_t, std::uint64_t> + sizeof(CUtensorMap)", 129),
    ],
)
def test_the_standard_names_are_there(expression, expected):
    assert computed(expression) == expected


@pytest.mark.parametrize(
    "before",
    [
        "constexpr int half_of(int n) { return n / 2; }\nconstexpr int seven = half_of(14);",
        "enum Number { six = 6, seven };\nvoid print(Number);",
        "static const int seven = 7;\nstatic_assert(seven == 7);\nstatic_assert(sizeof(FILE));",
        "#define CONSTANT(name, value) constexpr int name = value;\nCONSTANT(seven, 7)",
        'extern "C" {\nvoid host() {};\n__device__ int seven = 7;\n}',
        "namespace n { __constant__ int seven = 7; void f() {} }\nusing n::f;\nusing n::seven;",
        "#ifdef A\nvoid f(int) {\n#else\nvoid f() {\n#endif\n}\nconstexpr int seven = 7;",
        "#define seven PASTE(sev, en_)()\n#define PASTE(a, b) a##b\n"
        "__device__ int seven_() { return 7; }",
        "#define VECTOR(n) Vector##n\nstruct Vector4 { int x = 7; };\n#define seven VECTOR(4)().x",
        "#define TILE(axis) tile_##axis\nconstexpr int tile_m = 7;\n#define seven TILE(m)",
        "#if 0\nnotes, which aren't code (at all {\n#endif\nconstexpr int seven = 7;",
        "#if 0\n#ifdef A\n#else\n#endif\nvoid f() {\n#else\nconstexpr int seven = 7;\n#endif",
        """struct __align__(8) Pair {
             int a;
             Pair() = default;
             Pair(const std::string& text) : a(text.size()) {}
             constexpr Pair(int a) : a(a) {}
             operator std::string() const { return ""; }
            private:
             void show() const;
            public:
             __device__ operator int() const;
           };
           void Pair::show() const { std::cout << a; }
           __device__ Pair::operator int() const { return a; }
           __device__ int operator+(Pair x, Pair y) { return x.a + y.a; }
           #define seven int(Pair(Pair(3) + Pair(4)))""",
        """struct Failure : std::runtime_error {};
           __host__ __device__ int checked(int n) {
           #ifndef __CUDA_ARCH__
             if (n < 0) throw Failure();
           #endif
             return n;
           }
           #define seven checked(7)""",
        "static struct P { int a = 7; void show() {} } p, *q = &p;\n#define seven P().a",
        "enum { six = 6, seven } mode = six;",
        "constexpr int b = 7;\nconst int seven(b);\nconst int size(FILE);",
        "typedef unsigned long uint64_t;\nusing int64_t = long;\nconst uint64_t seven = 7;",
        "namespace n { typedef long int64_t; }\nconst n::int64_t seven = 7;",
        "constexpr double M_PI = 7;\n#define seven M_PI",
        "#ifdef _WIN32\nconst double M_PI = 3;\n#endif\n#define seven int(M_PI + 4)",
        "#include <cublas_v2.h>\n#define seven float(half(7.0f))",
        '#include "base/basics.cuh"\nconstexpr int64_t seven = kWarpSize - 25;',
    ],
)
def test_what_a_kernel_needs_is_kept(before):
    assert computed("seven", f"#include <stdio.h>\n{before}\nint main() {{}}") == 7


def test_a_static_assert_about_what_is_kept_still_counts():
    before = "int main() {}\nconstexpr int kTile = 7;\nstatic_assert(kTile % 2 == 0);"
    with pytest.raises(ks.CompileError, match="cu:3: error: static assertion"):
        computed("kTile", before)


@pytest.mark.thorough
def test_cub_through_its_umbrella_header():
    code = """#include <cub/cub.cuh>
              __global__ void k(float* y) {
                __shared__ cub::WarpReduce<float>::TempStorage storage;
                const float sum = cub::WarpReduce<float>(storage).Sum(1.0f);
                if (threadIdx.x == 0) *y = sum;
              }"""
    y = np.zeros(2, np.float32)
    ks.RawKernel(code, "k")((1,), (32,), (y,))
    assert y[0] == 32


def test_code_that_compiled_before_is_compiled_as_it_is():
    code = """typedef unsigned long uint64_t;
              constexpr float INFINITY = 9;
              extern "C" __global__ void k(float* y) { *y = INFINITY + sizeof(uint64_t); }"""
    kernel = ks.RawKernel(code, "k")
    assert result(kernel) == 17
    target = backends.compiler(), backends.card().architecture
    assert raw.compiled(kernel).cubin == build(code, "kernel.cu", "k", *target).cubin
    code = "int two() { return 2; }\n__global__ void k(float* y) { *y = two(); }"
    assert result(ks.RawKernel(code, "k", ["-default-device"])) == 2


def test_kernels_of_one_file_share_its_variables():
    code = """#include <stdio.h>
              __device__ float kept;
              __global__ void put(float* y) { kept = 5 * *y; }
              __global__ void get(float* y) { *y = kept; }
              int main() {}"""
    put, get = ks.RawKernel(code, "put"), ks.RawKernel(code, "get")
    assert raw.compiled(put).cubin == raw.compiled(get).cubin  # so a GPU loads one module
    result(put)
    assert result(get) == 5


@pytest.mark.parametrize("name", ["made", "_Z4madePf", "hidden", "last"])
def test_other_ways_to_define_a_kernel(name):
    code = """#include <stdio.h>
              #define DEFINE(name) __global__ void name(float* y) { *y = 4; }
              DEFINE(made)
              namespace { void __global__ hidden(float* y) { *y = 4; } }
              static __global__ void last(float y[2]) { *y = 4; };"""
    assert result(ks.RawKernel(code, name)) == 4


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("twise", r"no kernel named 'twise'. It has:\n    twice\n    fast::inner::add<T, kAdd>$"),
        ("", "no kernel named ''"),
        ("main", "no kernel named 'main'"),
        ("slow::add<int>", "no kernel named"),
        ("add", r"each parameter of its template:\n    fast::inner::add<T, kAdd>"),
        ("add<float, kTile>", '"kTile" is undefined'),
        ("add<float", "does not name one kernel"),
        ("twice<3>", "It is not a template"),
    ],
)
def test_a_wrong_name_lists_the_right_ones(file, name, text):
    with pytest.raises(ks.CompileError, match=text):
        result(ks.RawKernel.from_file(file, name))


def test_a_name_in_two_namespaces_must_be_qualified():
    code = "".join(
        f"namespace {n} {{ __global__ void k(float* y) {{ *y = '{n}'; }} }}" for n in "ab"
    )
    with pytest.raises(ks.CompileError, match=r"several kernels named 'k'.*\n    a::k\n    b::k"):
        result(ks.RawKernel(code, "k"))
    assert result(ks.RawKernel(code, "b::k")) == ord("b")


EITHER = "#ifdef SMALL\ntypedef short real;\n#else\ntypedef float real;\n#endif"


@pytest.mark.parametrize(
    ("before", "taken", "refused"),
    [
        ("typedef float real;", "float32", "float64"),
        ("using real = float;", "uint8", "uint16"),
        ("#define real double", "float64", "float32"),
        ("#define WIDE double\ntypedef WIDE wide;\nusing real = wide;", "float64", "float32"),
        (EITHER.replace("short", "double"), "float32", "float16"),
        (EITHER, "int16", None),
        ("namespace n { typedef float real; }\nstruct real { double x; };", "float64", None),
        ("typedef float real;\ntemplate <typename real = double>", "float64", None),
        ("typedef float* real;", "int64", None),
    ],
)
def test_a_pointer_knows_its_type_under_another_name(before, taken, refused):
    kernel = ks.RawKernel(f"{before}\n__global__ void k(real* y) {{}}", "k")
    result(kernel, taken)
    if refused:
        with pytest.raises(TypeError, match=rf"array of {refused}, but the kernel takes a real\*"):
            result(kernel, refused)


def test_a_templates_pointer_knows_its_type(file):
    with pytest.raises(TypeError, match=r"add<float>: argument 0 \(`y`\) is an array of float64"):
        result(ks.RawKernel.from_file(file, "add<float>"), np.float64)


@pytest.mark.parametrize(
    ("before", "expression", "text"),
    [
        (
            "#include <stdio.h>\n#include <noise/gpu.h>",
            "noise::next()",
            "left out: <noise/gpu.h>. If",
        ),
        ("#include <cute/tensor.hpp>\nusing namespace cute;", "size(1)", "<cute/tensor.hpp>"),
        (f'#include "{"long" * 99}.h"', "1", "cannot open source file"),
        ('#include "device_utils.h"', "1", 'cannot open source file "device_utils.h"'),
        ('#include "settings.h"', "1", 'cannot open source file "settings.h"'),
        ("\nfloat two() { return 2; }", "two()", "`two`, at kernel.cu:2, is host code"),
        ("int size = 3;", "size", "`size`, at kernel.cu:1, is host code"),
        ("enum Mode { fast } mode;", "mode + fast", "`mode`, at kernel.cu:1, is host code"),
        ("int main() {}\nconst float M_E = 3;", "M_E +", r"kernel\.cu:3: error: expected an"),
        ("int main() {\n}", "1 +", r"kernel\.cu:3: error: expected an expression"),
        ("__device__ int unused() { return oops; }", "uint(1)", '"oops" is undefined'),
        ("stray words here;", "1", r"kernel\.cu:1: error"),
        ("constexpr int n = 3", "n", r'kernel\.cu:2: error: expected a ";"'),
        ("__device__ int f() { return 1;", "f()", r"kernel\.cu:2: error"),
    ],
)
def test_an_error_names_its_cause(before, expression, text):
    with pytest.raises(ks.CompileError, match=text):
        computed(expression, before)


def test_a_library_that_another_kernel_needs_does_not_matter():
    other = "#include <curand_kernel.h>\n__global__ void seed(curandState* state) {}"
    assert computed("3", other) == 3


def test_options_find_headers_and_a_saved_header_is_read_again(tmp_path):
    code = "__global__ void k(float* y) { *y = kValue; }"
    kernel = ks.RawKernel(f"#include <value.h>\n{code}", "k", ["-I", str(tmp_path)])
    with pytest.raises(ks.CompileError, match=r"<value\.h>"):
        result(kernel)
    for value in (3, 4):
        (tmp_path / "value.h").write_text(f"#include <cstdio>\nconst uint kValue = {value};")
        assert result(ks.RawKernel(code, "k", [f"--pre-include={tmp_path}/value.h"])) == value
    assert result(kernel) == 4


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_saved_on_windows(tmp_path, encoding):
    folder = tmp_path / "größer und weiter"
    (folder / "detail").mkdir(parents=True)
    for name, text in (("program.cu", PROGRAM), ("detail/helpers.h", HELPERS)):
        (folder / name).write_text(text, encoding=encoding, newline="\r\n")
    assert result(ks.RawKernel.from_file(folder / "program.cu", "twice")) == 2


def test_a_file_that_cannot_be_read(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"from_file: '.*gone\.cu' cannot be read: No such"):
        ks.RawKernel.from_file(tmp_path / "gone.cu", "k")
    with pytest.raises(IsADirectoryError, match="cannot be read"):
        ks.RawKernel.from_file(tmp_path, "k")
    with pytest.raises(TypeError, match="path is of type int"):
        ks.RawKernel.from_file(3, "k")
    (tmp_path / "k.cubin").write_bytes(b"\x7fELF\0\0\xff{(" * 9)
    with pytest.raises(ks.CompileError, match="NUL character"):
        result(ks.RawKernel.from_file(tmp_path / "k.cubin", "k"))


def test_the_cache_keeps_an_instances_symbol(file, cache_dir, monkeypatch):
    assert [result(ks.RawKernel.from_file(file, f"add<float, {n}>")) for n in (1, 2)] == [2, 3]
    monkeypatch.setattr(nvrtc.Nvrtc, "compile", None)
    assert result(ks.RawKernel.from_file(file, "add<float, 1>")) == 2
    for entry in cache_dir.iterdir():
        with zipfile.ZipFile(entry) as stored:
            assert (entry.name[:3], stored.namelist()) == ("v1-", ["log", "ptx", "cubin", "symbol"])


@pytest.mark.parametrize("host", ["", "#include <stdio.h>\nint main() {}"])
@pytest.mark.parametrize(
    "directive",
    [
        '#include /* the value */ "value.h"',
        '/* the\n value */ #include "value.h"',
        '#include \\\n  "value.h"',
        '\f#include "value.h"',
        "#include_next <value.h>",
    ],
)
def test_a_header_is_read_again_however_it_is_included(tmp_path, directive, host):
    for value in (3, 4):
        (tmp_path / "value.h").write_text(f"#define VALUE {value}\n")
        assert computed("VALUE", f"{directive}\n{host}", [f"-I {tmp_path} "]) == value


def test_a_header_that_is_only_asked_for_may_come_later(tmp_path):
    before = '#if __has_include("fast.h")\n#define VALUE 2\n#else\n#define VALUE 1\n#endif'
    assert computed("VALUE", before, [f"-I{tmp_path}"]) == 1
    (tmp_path / "fast.h").touch()
    assert computed("VALUE", before, [f"-I{tmp_path}"]) == 2


@pytest.mark.parametrize(
    ("code", "part"),
    [
        ("__global__ void k(float* y) {\nPART\n}", "y[0] = seven();"),
        ("__global__ void k(float* y) {\nPART\n}", '#include "nested.inc"'),
        ("__constant__ int t[2] = {\nPART\n};\n__global__ void k(float* y) { *y = *t; }", "7, 8"),
        (
            "void host() {\nPART\n}\nstruct S { void host() {\nPART\n} static const int n = 7; };\n"
            "__global__ void k(float* y) { *y = S::n; }",
            "const int n = rand();",
        ),
    ],
)
def test_a_file_may_be_included_within_a_declaration(tmp_path, code, part):
    (tmp_path / "part.inc").write_text(part)
    (tmp_path / "nested.inc").write_text("y[0] = seven();")
    before = "#include <stdio.h>\nint main() {}\n__device__ int seven() { return 7; }\n"
    (tmp_path / "k.cu").write_text(before + code.replace("PART", '#include "part.inc"'))
    assert result(ks.RawKernel.from_file(tmp_path / "k.cu", "k")) == 7


@pytest.mark.parametrize("name", ["device_utils.h", "cudaUtils.h", "cublas_utils.h", "settings"])
def test_a_readers_header_may_look_like_a_librarys(tmp_path, name):
    (tmp_path / name).write_text("#define VALUE 7\n")
    before = f"#include <{name}>\n#ifndef VALUE\n#define VALUE 1\n#endif\nint main() {{}}"
    assert computed("VALUE", before, [f"-I{tmp_path}"]) == 7


def test_the_toolkits_folder_may_be_among_the_options(tmp_path):
    for name in ("cuda_runtime.h", "cublasLt.h"):
        (tmp_path / name).write_text("#error for a host compiler\n")
    before = '#include "cuda_runtime.h"\n#include <cublasLt.h>'
    assert computed("7", before, [f"-I{tmp_path}"]) == 7


@pytest.mark.parametrize(
    "code",
    [
        """template <class T> __global__ void k(float* y) { *y = 1; }
           #define SPECIAL(T, n) template <> __global__ void k<T>(float* y) { *y = n; }""",
        """template <class T> struct Size { static constexpr int value = 1; };
           template <class T> __global__ void k(float* y) { *y = Size<T>::value; }
           #define SPECIAL(T, n) template <> struct Size<T> { static constexpr int value = n; };""",
    ],
)
def test_a_macro_may_specialize_a_template(code):
    code += """
        SPECIAL(void, 7)
        #define LAUNCH(T) template <> void launch<T>(cudaStream_t) { k<T><<<1, 1>>>(nullptr); }
        LAUNCH(void)
        int main() {}"""
    assert result(ks.RawKernel(code, "k<void>")) == 7


SEVEN = "__global__ void k(float* y) { *y = 7; }\n"
OLD = "namespace old { __global__ void k(float* y) { *y = 1; } }\n"
DEFINE = "#define DEFINE(name) __global__ void name(float* y) { *y = 7; }\n"


@pytest.mark.parametrize(
    "code",
    [
        f"{DEFINE}DEFINE(k)\n{OLD}",
        f"{SEVEN}#define k(y) k<<<1, 1>>>(y)\nint main() {{}}",
        f"#ifdef OTHER\n#define k other\n#endif\n{SEVEN}",
        f'#ifdef FOR_C\nextern "C"\n#endif\n{SEVEN}',
        f"#define BEGIN namespace fast {{\n#define END }}\nBEGIN\n{SEVEN}END",
    ],
)
def test_a_name_means_what_the_preprocessor_leaves(code):
    assert result(ks.RawKernel(code, "k")) == 7


@pytest.mark.parametrize(
    ("code", "name", "text"),
    [
        (OLD, "::k", "It has:\n    old::k$"),
        (f"{DEFINE}namespace n {{\nDEFINE(k)\n}}\n{OLD}", "k", "It has:\n    old::k\n    n::k$"),
        (f"#ifdef OTHER\n{SEVEN}#endif", "k", "no kernel named 'k'"),
        (SEVEN + SEVEN.replace("float", "int"), "k", "symbols:\n    _Z1kPf\n    _Z1kPi$"),
    ],
)
def test_a_name_is_not_taken_for_another_kernels(code, name, text):
    with pytest.raises(ks.CompileError, match=text):
        result(ks.RawKernel(code, name))


def test_the_options_macros_are_followed_too():
    before = "ON_DEVICE int seven() { return 7; }\nint main() {}"
    options = "-DFUNCTION=seven", "--define-macro", "ON_DEVICE=__device__", "-DONE"
    assert computed("FUNCTION() * ONE", before, options) == 7


def test_options_may_come_from_a_generator_but_not_from_none():
    before = "#ifndef VALUE\n#define VALUE 1\n#endif"
    assert computed("VALUE", before, (f"-D{one}" for one in ["VALUE=7"])) == 7
    with pytest.raises(TypeError, match="options is None, but must be a tuple of strings"):
        computed("VALUE", before, None)
