"""Small kernels, written in a test."""

import numpy as np
import pytest

import kernelsteps as ks


def kernel(body, parameters="int* x", before=""):
    """`before` is line 1 and the signature line 2. `t` is the thread's number in the grid."""
    head = f'extern "C" __global__ void f({parameters})'
    index = "const int t = blockIdx.x * blockDim.x + threadIdx.x;"
    return ks.RawKernel(f"{before}\n{head} {{ {index}\n{body.strip()}\n}}", "f")


def zeros(count=64):
    return np.zeros(count, np.int32)


def diagnosis(launch, *arguments, **options):
    """The KernelError that this raises."""
    with pytest.raises(ks.KernelError) as caught:
        launch(*arguments, **options)
    return caught.value
