"""ks.gemm on host arrays: what is sent to the device, and what comes back."""

import numpy as np
import pytest
import torch

import kernelsteps as ks
from kernelsteps.runtime import gpu, simulator
from tests.support import assert_equal, exact, numpy_type, require, simulated, small_integers


def test_a_packed_record_field_can_be_read():
    records = np.zeros((8, 8), [("flag", "i1"), ("value", "f4")])
    records["value"] = small_integers((8, 8), "float32")
    assert_equal(ks.matmul(records["value"], records["value"]), exact(*[records["value"]] * 2))


def test_views_of_two_types_in_one_buffer():
    require(None, "int8")
    buffer = np.ones((8, 128), np.int8)
    c = ks.gemm(buffer[:, 1:9], np.ones((8, 8), np.int8), buffer.view(np.int32)[:, 8:16])
    assert (c == 8).all()
    assert (buffer[:, :32] == 1).all()


def test_the_gaps_of_a_narrow_view_are_not_sent(monkeypatch):
    device = simulator.Simulator if simulated() else gpu.Gpu
    sizes, send = [], device.send
    monkeypatch.setattr(device, "send", lambda *args: sizes.append(args[3]) or send(*args))
    wide = small_integers((64, 4096), "float32")
    assert_equal(ks.matmul(wide[:, :8], wide[:8, :8]), exact(wide[:, :8], wide[:8, :8]))
    assert max(sizes) == 64 * 8 * 4


def test_alpha_zero_never_reads_a_or_b():
    nans, c = np.full((8, 8), np.nan, np.float32), np.ones((8, 8), np.float32)
    beta = numpy_type("bfloat16").type(2)
    assert (ks.gemm(nans, nans, c, alpha=0, beta=beta) == 2).all()


def test_autograd_learns_that_c_has_changed():
    a, c, w = torch.ones(8, 8), torch.ones(8, 8), torch.ones(8, 8, requires_grad=True)
    loss = (w * c).sum()
    ks.gemm(a, a, c)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        assert (ks.gemm(a, a, torch.empty(8, 8)) == 8).all()
