"""However many shapes a program uses, dispatch asks for few variants of its kernels."""

import itertools

import numpy as np
import pytest

import kernelsteps as ks
from kernelsteps.bench.suites import gemm_draw
from kernelsteps.quant import encodings
from kernelsteps.runtime import backends
from kernelsteps.runtime.call import Call, standing_in
from kernelsteps.runtime.dtypes import BFLOAT16, FLOAT16
from kernelsteps.runtime.recorder import Recorder
from kernelsteps.runtime.spec import macro_options
from tests.support import H100

MOST_VARIANTS, SHAPES = 40, 1000


class _Uncompiled:
    """Stands for a kernel. Its constants only size grids and boxes, which no variant depends on."""

    per_block = 64

    def __getitem__(self, expression):
        return 1 if "cluster" in expression.lower() or "split" in expression.lower() else 64

    def blocks(self, items):
        return 1

    def launch(self, *_, cluster=1):
        pass

    launch_over = launch


class Listing(Call):
    """Notes the kernels that calls ask for. It compiles nothing, and touches no array."""

    def __init__(self):
        super().__init__("NumPy", None, Recorder(H100, backends.compiler()))
        self.variants = set()

    def is_copied(self, array):
        return False

    def kernel(self, spec, *options, structs=(), **macros):
        self.variants.add((spec.file, *options, *macro_options(**macros), structs))
        return _Uncompiled()


def multiply(weights, dtype, m, n, k):
    """On arrays that are never written, and so take no memory."""
    x = np.empty((m, k), dtype.numpy)
    if weights == "dense":
        return ks.matmul(x, np.empty((n, k), dtype.numpy), trans_b=True)
    form = encodings.from_key(weights)
    tiles = np.empty(form.packed_shape((n, k)), np.uint8)
    return ks.linear(x, ks.QuantizedTensor(tiles, form, (n, k), packed=True))


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
@pytest.mark.parametrize("weights", ["dense", "q4_0", "nf4"])
def test_a_thousand_shapes_need_few_variants(weights, dtype):
    listing = Listing()
    with ks.use_backend("sim", max_seconds=1e30), standing_in(listing):
        for shape in itertools.islice(gemm_draw.shapes(seed=1), SHAPES):
            multiply(weights, dtype, *shape)
    assert 1 < len(listing.variants) <= MOST_VARIANTS
