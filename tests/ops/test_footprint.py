"""What the library costs a process: its imports, its compilations and the memory that it keeps."""

import gc
import subprocess
import sys

import numpy as np
import pytest

import kernelsteps as ks
from kernelsteps.ops.gemm import dispatch as gemm_dispatch
from kernelsteps.ops.gemm import plans
from kernelsteps.runtime.call import watching
from tests.support import card, imagined_product


def test_the_import_loads_no_heavy_package():
    program = (
        "import sys, kernelsteps\n"
        "print(*{'torch', 'cupy', 'matplotlib', 'rich', 'ml_dtypes'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("\n", "")


def use_every_operator(size):
    """On shapes that are all small enough for the same tiles."""
    m, n, k = 2 + size % 13, 8 + size % 5 * 8, 8 + 8 * size
    a, b = np.ones((m, k), np.float16), np.ones((n, k), np.float16).T
    ks.gemm(a, b, alpha=size)
    ks.gemm_with_bias(a, b, b[0].copy())
    ks.splitk_gemm(a, b, split_k=2 + size % 3)
    ks.GemmOperation(m, n, k).run(a, b)
    ks.gemv(a, a[0], kernel="gemv_rows")
    ks.grouped_gemm([(m, n, k)] * (1 + size % 2), *([x] * (1 + size % 2) for x in (a, b)))
    ks.to_layout(a, ks.Layout.ZN)
    ks.conv2d(a[None, None], a[None, None, :2, :3], padding=size % 2)


def test_a_new_shape_is_no_new_kernel():
    kernels = []
    for sizes in (range(1, 5), range(5, 30)):
        with watching(skip=True) as launches:
            for size in sizes:
                use_every_operator(size)
        kernels.append({launch.kernel for launch in launches})
    assert kernels[1] <= kernels[0]


def objects_gained(function, before, during):
    """How many more objects there are after the calls `during`, than after those `before`."""
    counts = []
    for sizes in (before, during):
        for size in sizes:
            function(size)
        gc.collect()
        counts.append(len(gc.get_objects()))
    return counts[1] - counts[0]


@pytest.mark.thorough
def test_changing_shapes_fill_the_caches_and_then_keep_nothing():
    def choose(size):
        product = imagined_product(size, 64, 64)
        method = gemm_dispatch.choose("gemm", product, card())
        method.rung.tiling(product.workload, card())
        plans.best(product.workload, plans.Operands(), card())

    def multiply(size):  # a GPU's larger caches are held to the same in test_warm.py
        a = np.ones((2 + size % 50, 8 + size // 50 * 8), np.float16)
        with ks.use_backend("sim"), watching(skip=True):
            ks.matmul(a, np.ones((8, a.shape[1]), a.dtype).T)

    assert objects_gained(choose, range(2, 2002), range(2002, 4002)) < 100
    assert objects_gained(multiply, range(50), range(50, 300)) < 100
