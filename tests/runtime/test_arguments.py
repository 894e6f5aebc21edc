import struct

import numpy as np
import pytest

from kernelsteps.runtime import dtypes, nvrtc
from kernelsteps.runtime.arguments import pack
from kernelsteps.runtime.kernel import build
from kernelsteps.runtime.views import View

ARRAY = View(4096, (1,), (1,), dtypes.FLOAT32)


@pytest.fixture(scope="module", params=["sm_80", "sm_120"])
def kernel(request):
    code = 'extern "C" __global__ void f(float* x, float a, int n, double d) {}'
    return build(code, "f.cu", "f", nvrtc.find((13, 12)), request.param)


@pytest.mark.parametrize(
    "values", [(2.0, -3, 0.5), (np.float32(2), np.int32(-3), np.float64(0.5)), (2, -3, 0.5)]
)
def test_numbers_take_the_width_of_their_parameter(kernel, values):
    assert b"".join(pack(kernel, (ARRAY, *values))) == struct.pack("<Qfid", 4096, 2, -3, 0.5)


@pytest.mark.parametrize(
    ("values", "error", "text"),
    [
        ((ARRAY, 1.0, 1), TypeError, "takes 4 arguments, but was given 3"),
        (
            (ARRAY, np.float64(1), 1, 1.0),
            TypeError,
            "argument 1 is a NumPy float64, but .* 4 bytes",
        ),
        ((ARRAY, np.int32(1), 1, 1.0), TypeError, "argument 1 is a NumPy int32"),
        ((ARRAY, 1.0, 1.5, 1.0), TypeError, "argument 2 is a Python float"),
        ((ARRAY, 1.0, 2**32, 1.0), ValueError, "argument 2 is 4294967296, which does not fit"),
        ((ARRAY, 1.0, ARRAY, 1.0), TypeError, "argument 2 is a pointer"),
        (([1.0], 1.0, 1, 1.0), TypeError, "argument 0 is a Python list"),
    ],
)
def test_refused(kernel, values, error, text):
    with pytest.raises(error, match=text):
        pack(kernel, values)
