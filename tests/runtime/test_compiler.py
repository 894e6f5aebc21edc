"""Compilation, its cache, and what is read from its output."""

import dataclasses
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import kernelsteps as ks
from kernelsteps.runtime import nvrtc
from kernelsteps.runtime.kernel import Parameter, build, from_course
from tests.support import compiler_of

pytestmark = pytest.mark.usefixtures("cache_dir")
CODE = 'extern "C" __global__ void f(int* out) { *out = kValue; }\n'
PLAIN = "constexpr int kValue = 1;\n" + CODE


def value(compiler, code=PLAIN, options=(), architecture="sm_80"):
    return build(code, "f.cu", "f", compiler, architecture, options, ["kValue"]).constants["kValue"]


@pytest.fixture
def compilations(monkeypatch):
    calls, real = [], nvrtc.Nvrtc.compile
    monkeypatch.setattr(nvrtc.Nvrtc, "compile", lambda *args: calls.append(args) or real(*args))
    return calls


def test_a_debug_build_does_not_change_later_ones():
    compiler, flags = compiler_of(13), ["--gpu-architecture=sm_90a", "--std=c++17"]
    code = """struct Given { int* out[4]; };
              extern "C" __global__ void f(const __grid_constant__ Given given) {
                *given.out[threadIdx.x] = 1;
              }"""
    before = compiler.compile(code, "f.cu", flags).ptx
    for option in ("-G", "--Ofast-compile=max"):
        assert compiler.compile(code, "f.cu", [*flags, option]).ptx not in ("", before)
    assert "oops" in compiler.compile("oops", "f.cu", [*flags, "-G"]).log
    assert compiler.compile(code, "f.cu", flags).ptx == before


def test_the_second_time_comes_from_the_cache(compiler, compilations):
    assert (value(compiler), value(compiler), len(compilations)) == (1, 1, 1)


def test_the_resource_report_survives_a_second_compilation(compiler, cache_dir):
    for _ in range(2):
        assert build(PLAIN, "f.cu", "f", compiler, "sm_90a").resources.registers > 0
        shutil.rmtree(cache_dir)


def test_source_options_architecture_and_compiler_are_in_the_key(compiler, compilations):
    other = dataclasses.replace(compiler)
    vars(other)["identity"] = "a later patch release"
    value(compiler)
    assert value(compiler, PLAIN.replace("1", "2")) == 2
    value(compiler, options=("-DANYTHING",))
    value(compiler, architecture="sm_75")
    value(other)
    assert len(compilations) == 5


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ('#include "outer.h"', ["-I{}"]),
        ("  #  include <outer.h>", ["--include-path={}"]),
        ('#include "outer.h"', ["-I", "{}"]),
        ('#include "{}/outer.h"', []),
        ('#define NAME "outer.h"\n#include NAME', ["-I{}"]),
        ("", ["--pre-include={}/outer.h"]),
    ],
)
def test_a_changed_header_is_never_stale(compiler, tmp_path, line, options):
    (tmp_path / "deep").mkdir()
    (tmp_path / "outer.h").write_text('#include "deep/inner.h"\n')
    options = [option.format(tmp_path) for option in options]
    for number in (1, 2):
        (tmp_path / "deep/inner.h").write_text(f"constexpr int kValue = {number};\n")
        assert value(compiler, f"{line.format(tmp_path)}\n{CODE}", options) == number


def test_a_course_kernel_follows_its_file_and_its_headers(compiler, edit):
    file = "step2_tiled/4_gemm_warp_tiles.cu"

    def constants():
        wanted = ("kTileK", "kWarpSize")
        return from_course(file, "gemm_warp_tiles", compiler, "sm_80", (), wanted).constants

    assert constants() == {"kTileK": 8, "kWarpSize": 32}
    edit(file, "kTileK = 8", "kTileK = 16")  # the reader's copy did not have this file before
    assert constants() == {"kTileK": 16, "kWarpSize": 32}
    edit("common/include/base/basics.cuh", "kWarpSize = 32", "kWarpSize = 16")
    assert constants() == {"kTileK": 16, "kWarpSize": 16}


def test_a_header_that_the_copy_lacks_comes_from_the_package(compiler, edit):
    root = edit(
        "common/include/base/swizzle.cuh", "#pragma once", "#pragma once\nconstexpr int kMine = 7;"
    )
    (root / "common/include/gemm/tile_copy.cuh").unlink()
    file = "step3_tensor_core/2_gemm_mma.cu"
    assert from_course(file, "gemm_mma", compiler, "sm_80", (), ("kMine",)).constants["kMine"] == 7


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252"])
def test_a_file_saved_on_windows(compiler, edit, encoding):
    file = "step1_fp32_gemm/4_gemm_naive.cu"
    path = edit(file, "kTile = 32;", "kTile = 16;  // größer") / file
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert (
        from_course(file, "gemm_naive", compiler, "sm_80", (), ("kTile",)).constants["kTile"] == 16
    )


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:-400] + bytes([data[-400] ^ 1]) + data[-399:],
    ],
)
def test_a_damaged_entry_is_rebuilt(compiler, cache_dir, compilations, damage):
    value(compiler)
    (entry,) = cache_dir.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert (value(compiler), value(compiler), len(compilations)) == (1, 1, 2)


def test_writers_at_once_leave_one_whole_entry(compiler, cache_dir):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(value, [compiler] * 4)) == [1] * 4
    assert len(list(cache_dir.iterdir())) == 1


def test_a_cache_that_cannot_be_written(compiler, cache_dir):
    cache_dir.write_text("a file, where the folder should be")
    assert value(compiler) == 1


def test_an_error_names_its_file_and_line(compiler):
    with pytest.raises(ks.CompileError, match=r'f\.cu:2: error: identifier "kValue" is undefined'):
        build("\n" + CODE, "f.cu", "f", compiler, "sm_80")


@pytest.mark.parametrize("header", ["", "#include <cfloat>", "#include <math.h>"])
def test_a_rung_or_an_exercise_has_the_standard_names(compiler, header):
    code = f"{header}\nconstexpr int kValue = std::max(FLT_DIG, 2) + (FLT_MAX < INFINITY);\n{CODE}"
    assert build(code, "f.cu", "f", compiler, "sm_80", (), ["kValue"]).constants["kValue"] == 7
    with pytest.raises(ks.CompileError, match=r'f\.cu:2: error: identifier "oops"') as caught:
        build(code.replace("FLT_DIG", "oops"), "f.cu", "f", compiler, "sm_80")
    assert 'INFINITY" is undefined' not in str(caught.value)


def test_a_rung_is_told_of_a_header_that_is_missing(compiler):
    with pytest.raises(ks.CompileError, match=r'cannot open source file "base/reduse\.cuh"'):
        build(f"#include <base/reduse.cuh>\n{PLAIN}", "f.cu", "f", compiler, "sm_80")


def test_an_unknown_option(compiler):
    with pytest.raises(ks.CompileError, match="--fastest"):
        value(compiler, options=("--fastest",))


def test_a_mangled_name_gets_the_cure(compiler):
    with pytest.raises(ks.CompileError, match=r"no kernel named 'f'.*extern"):
        build("__global__ void f() {}", "f.cu", "f", compiler, "sm_80")


def test_subnormals_are_not_flushed(compiler):
    code = 'extern "C" __global__ void f(float* x) { x[0] *= x[1]; }'
    assert "mul.f32" in build(code, "f.cu", "f", compiler, "sm_80").ptx


def test_parameters_and_resources_are_those_of_the_named_kernel(compiler):
    code = """struct Three { int a, b, c; };
    extern "C" __global__ void f2(int* x) { __shared__ volatile int s[99]; s[*x] = 1; }
    extern "C" __global__ void f(float* __restrict__ x, short n, double d, Three t) {
      __shared__ volatile int s[10]; s[n] = t.c; *x = d + s[0];
    }"""
    kernel = build(code, "f.cu", "f", compiler, "sm_80")
    assert kernel.parameters == (
        Parameter("integer", 8),
        Parameter("integer", 2),
        Parameter("float", 8),
        Parameter("struct", 12),
    )
    assert kernel.resources.static_shared_bytes == 40
