"""Kernels and headers in folders with any name, and saved by any editor."""

import dataclasses
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import kernelsteps as ks
from kernelsteps.runtime import sources
from kernelsteps.runtime.kernel import build, from_course
from tests.sim.support import diagnosis
from tests.support import compiler_of

pytestmark = pytest.mark.usefixtures("cache_dir")
ODD = os.fsdecode(b'a"b \\ c\n(1) \xc3\xa9 \xe9 "')
NAMES = ['a"b', "a\\b", "a\nb", "course (1)", os.fsdecode(b"caf\xe9"), ODD]
STORE = "#pragma once\n__device__ inline void store(int* x) {\n  x[7] = 1;  // mine\n}\n"
CALLER = '#include <{0}>\n#include <{0}>\nextern "C" __global__ void f(int* x) {{ store(x); }}'


def copy_in(folder):
    """Makes a copy of the course with no files yet, works in it, and gives its headers' folder."""
    (folder / sources.INCLUDE_DIR).mkdir(parents=True)
    shutil.copy(sources.BUNDLED / sources.MARKER, folder)
    sources.use_nearest(folder)
    return folder / sources.INCLUDE_DIR


def overrun(header, *options):
    kernel = ks.RawKernel(CALLER.format(header), "f", options)
    return str(diagnosis(kernel.simulate, (1,), (1,), (np.zeros(1, np.int32),)))


@pytest.mark.parametrize("name", NAMES, ids=ascii)
def test_messages_name_the_readers_header_and_its_line(tmp_path, monkeypatch, name):
    header = copy_in(tmp_path / name) / "basics.cuh"  # the package has one too
    monkeypatch.chdir(tmp_path / name)
    header.write_text(STORE)
    assert "basics.cuh:3:  x[7] = 1;  // mine\n    from kernel.cu:3:" in overrun("basics.cuh")

    header.write_text(STORE.replace("= 1", "= oops"))
    with pytest.raises(ks.CompileError) as caught:
        ks.RawKernel(CALLER.format("basics.cuh") + "\nnor this", "f").simulate((1,), (1,), ())
    assert f"{os.fsencode(header).decode(errors='backslashreplace')}:3: error" in str(caught.value)
    assert "\nkernel.cu:4: error" in str(caught.value)


@pytest.mark.parametrize("options", [["-I{}"], ["-I", "{}"], ["--pre-include={}/own.h", "-I{}"]])
@pytest.mark.parametrize("relative", [False, True])
def test_a_folder_in_an_option(tmp_path, monkeypatch, options, relative):
    (folder := tmp_path / ODD / "headers").mkdir(parents=True)
    monkeypatch.chdir(folder.parent)
    given = [option.format(folder.name if relative else folder) for option in options]
    for text in ("x[7] = 1", "x[8] = 2"):  # the second is not the cache's
        (folder / "own.h").write_text(STORE.replace("x[7] = 1", text))
        message = overrun("own.h", *given)
        assert (f"element {text[2]} " in message, f"own.h:3:  {text}" in message) == (True, True)


def test_a_header_whose_own_name_is_not_ascii(tmp_path):
    (copy_in(tmp_path) / "größer.cuh").write_text(STORE)
    assert "größer.cuh:3:  x[7] = 1;" in overrun("größer.cuh")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_header_saved_on_windows(tmp_path, encoding):
    header = copy_in(tmp_path / ODD) / "basics.cuh"
    header.write_text(f"{STORE}// größer\n", encoding, newline="\r\n")
    assert "basics.cuh:3:  x[7] = 1;  // mine\n" in overrun("basics.cuh")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_header_is_one_file_with_and_without_its_folder(tmp_path, encoding):
    (folder := copy_in(tmp_path / ODD) / "base").mkdir()
    (folder / "basics.cuh").write_text(STORE, encoding)
    for names in (["basics.cuh"], ["base/basics.cuh"], ["basics.cuh", "base/basics.cuh"]):
        code = "".join(f'#include "{name}"\n' for name in names) + CALLER.format(names[0])
        error = diagnosis(ks.RawKernel(code, "f").simulate, (1,), (1,), (np.zeros(1, np.int32),))
        assert "basics.cuh:3:  x[7] = 1;  // mine\n" in str(error)


def test_every_header_is_found_by_its_name_alone():
    headers = [*(sources.BUNDLED / sources.INCLUDE_DIR).rglob("*.cuh")]
    assert [path.name for path in headers if sources.find_header(path.name) != path] == [
        "complex.cuh"  # CuPy's, which is always <cupy/complex.cuh>
    ]


def test_a_header_that_the_copy_gains_later_is_used(compiler, tmp_path):
    def warp_size():
        file = "step2_tiled/4_gemm_warp_tiles.cu"
        kernel = from_course(file, "gemm_warp_tiles", compiler, "sm_80", (), ("kWarpSize",))
        return kernel.constants["kWarpSize"]

    folder, text = copy_in(tmp_path), sources.locate("common/include/base/basics.cuh").read_text()
    assert warp_size() == 32
    (folder / "base").mkdir()
    (folder / "base/basics.cuh").write_text(text.replace("kWarpSize = 32", "kWarpSize = 16"))
    assert warp_size() == 16


@pytest.mark.thorough
@pytest.mark.parametrize("major", [12, 13])
@pytest.mark.parametrize("options", [(), ("-G",)])
def test_the_compilers_own_headers_in_such_a_folder(tmp_path, major, options):
    compiler = compiler_of(major)
    (tmp_path / ODD).symlink_to("/")
    moved = tuple(tmp_path / ODD / folder.relative_to("/") for folder in compiler.include_dirs)
    compiler = dataclasses.replace(compiler, include_dirs=moved)
    code = """#include <cuda/std/bit>
    extern "C" __global__ void f(unsigned* x) { *x = cuda::std::rotl(*x, 3); }"""
    descriptors = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    kernel = build(code, str(tmp_path / ODD / "f.cu"), "f", compiler, "sm_80", options)
    assert ("/cuda/std/" in kernel.ptx, "/proc/self" in kernel.ptx) == (True, False)
    assert len(os.listdir("/proc/self/fd")) <= descriptors  # noqa: PTH208


_IN_A_LOCALE = """
import sys, pathlib
from kernelsteps.runtime import kernel, nvrtc, sources
root = sources.use_nearest(pathlib.Path.cwd())
header = next((root / sources.INCLUDE_DIR).iterdir())
for number in (1, 2):
    header.write_text(f"constexpr int kMine = {number};")
    code = '#include <\\xe9.cuh>\\nextern "C" __global__ void f() {}'
    options, wanted = ['-DTEXT="\\xe9"'], ["kMine", "sizeof(TEXT)"]
    target = nvrtc.find((13, 12)), "sm_80"
    built = kernel.build(code, str(root / "f.cu"), "f", *target, options, wanted)
    print(sys.getfilesystemencoding(), *built.constants.values())
"""


@pytest.mark.parametrize(("locale", "encoding"), [("C", "ascii"), ("latin", "iso8859-1")])
def test_a_locale_that_is_not_utf_8(tmp_path, locale, encoding):
    if locale == "latin":
        make = ["localedef", "-f", "ISO-8859-1", "-i", "en_US", tmp_path / locale]
        if not shutil.which(make[0]) or subprocess.run(make, capture_output=True).returncode:
            pytest.skip("localedef cannot make a Latin-1 locale here")
    (copy_in(tmp_path / "é") / "é.cuh").touch()
    environment = {"LOCPATH": str(tmp_path), "LC_ALL": locale, "PYTHONUTF8": "0"}
    output = subprocess.check_output(
        [sys.executable, "-c", _IN_A_LOCALE], cwd=tmp_path / "é", env=os.environ | environment
    )
    assert output.decode().splitlines() == [f"{encoding} 1 3", f"{encoding} 2 3"]
