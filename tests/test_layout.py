"""The package's modules form no circle of imports."""

import ast
import graphlib
from pathlib import Path

import kernelsteps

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
