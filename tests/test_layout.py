"""Modules form no circle of imports, headers do not clash, and kernels lie in reading order."""

import ast
import graphlib
import json
import re
from pathlib import Path

import kernelsteps
from kernelsteps.runtime import sources
from kernelsteps.runtime.kernel import build

PACKAGE = Path(kernelsteps.__file__).parent
TREES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    ): ast.parse(path.read_bytes())
    for path in PACKAGE.rglob("*.py")
    if "bundle" not in path.relative_to(PACKAGE).parts
}


def imported(tree):
    """Also inside functions, and for the type checker alone."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in TREES else node.module


def test_no_modules_import_each_other_outside_the_simulator():
    graph = {
        name: set(imported(tree))
        for name, tree in TREES.items()
        if not name.startswith("kernelsteps.sim.")
    }
    assert "kernelsteps.ops.gemm.request" in graph["kernelsteps.ops.gemm.api"]
    graphlib.TopologicalSorter(graph).prepare()  # a CycleError names the circle


def test_all_headers_can_be_included_together(compiler):
    headers = sorted((sources.BUNDLED / sources.INCLUDE_DIR).glob("*/*.cuh"))
    names = [sources.header_name(path) for path in headers if path.parent.name != "cupy"]
    code = "".join(f"#include <{name}>\n" for name in names) + 'extern "C" __global__ void f() {}'
    sizes = {"kBlockSize": 32, "kStateBlockSize": 256, "float_tile::kThreads": 128}
    kernel = build(code, "f.cu", "f", compiler, "sm_90a", ["-DELEMENT=__half"], list(sizes))
    assert kernel.constants == sizes


def test_a_lessons_kernels_lie_together_in_reading_order():
    stage = sources.BUNDLED / "step7_pipeline"
    for folder in (path for path in stage.glob("[0-9]*") if path.is_dir()):
        kernels = [path.stem.partition("_")[2] for path in sorted(folder.glob("*.cu"))]
        cells = json.loads(folder.with_suffix(".ipynb").read_bytes())["cells"]
        code = "".join(line for cell in cells for line in cell["source"])
        shown = re.findall(r'lesson\.(?:show\(|diff\("\w+", )"(\w+)"', code)
        assert [name for name in dict.fromkeys(shown) if name in kernels] == kernels
