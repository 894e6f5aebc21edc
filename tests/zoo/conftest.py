"""The zoo's kernels are wrong on purpose, so none of them may reach a GPU."""

import pytest

import kernelsteps as ks


@pytest.fixture(autouse=True)
def _simulated():
    with ks.use_backend("sim"):
        yield
