"""From the third alike call on, a kept plan is replayed. Nobody must be able to tell."""

import gc

import pytest
import torch

import kernelsteps as ks
from kernelsteps.ops.gemm import call as gemm_call
from kernelsteps.runtime import gpu, warm

pytestmark = pytest.mark.gpu


def draw(*shape, dtype=torch.float16):
    return torch.randint(-2, 3, shape, device="cuda").to(dtype)


def exact(a, b):
    return (a.double() @ b.double()).to(a.dtype)


@pytest.fixture
def long_way(monkeypatch):
    """Gains an item for each call that is not replayed."""
    calls, afresh = [], gemm_call.compute_afresh
    monkeypatch.setattr(gemm_call, "compute_afresh", lambda *a: calls.append(1) or afresh(*a))
    warm._own.kept.clear()
    return calls


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("shape", [(96, 80, 64), (35, 79, 19), (1, 256, 512), (16, 16, 16400)])
def test_new_arrays_each_time(long_way, dtype, shape):
    (m, n, k), held = shape, []
    for _ in range(6):
        held += [a := draw(m, k, dtype=dtype), b := draw(k, n, dtype=dtype), c := ks.matmul(a, b)]
        assert torch.equal(c, exact(a, b))
    assert len(long_way) == 2


def test_cupy_arrays_and_a_column_major_result(long_way):
    cupy = gpu.cupy()
    for _ in range(5):
        a, b = draw(48, 64), draw(64, 32)
        c = ks.matmul(cupy.asarray(a), cupy.asarray(b), layout_c=ks.Layout.COLUMN_MAJOR)
        assert c.flags.f_contiguous
        assert (c.get() == exact(a, b).cpu().numpy()).all()
    assert len(long_way) == 2


def test_other_scalars_and_other_boundaries():
    memory, b = draw(64 * 64 + 8), draw(64, 64)
    for start, alpha in [(0, 1)] * 3 + [(1, 1), (0, 2), (8, 1)] * 3:
        a = memory[start : start + 64 * 64].view(64, 64)
        assert torch.equal(ks.gemm(a, b, alpha=alpha), alpha * exact(a, b))


def test_a_warm_call_still_refuses_an_output_that_is_an_input():
    a, b, c = draw(3, 64, 64)
    for _ in range(4):
        ks.gemm(a, b, c)
    before = a.clone()
    with pytest.raises(ValueError, match="C"):
        ks.gemm(a, b, a)
    assert torch.equal(a, before)


@pytest.mark.parametrize(
    ("option", "good", "bad"),
    [("trans_a", True, 1), ("alpha", 2, 2 + 0j), ("device_id", 0, False), ("stages", 2, 2.0)],
)
def test_a_warm_call_still_refuses_an_equal_option_of_another_type(option, good, bad):
    a, b = draw(2, 64, 64)
    for _ in range(4):
        ks.gemm(a, b, **{option: good})
    with pytest.raises((TypeError, ValueError), match=option):
        ks.gemm(a, b, **{option: bad})


def test_a_warm_call_still_refuses_a_workspace_that_autograd_tracks():
    (a, b), operation = draw(2, 64, 64), ks.GemmOperation(64, 64, 64)
    workspace = torch.empty(operation.get_workspace_size() + 4, device="cuda")
    for _ in range(4):
        operation.run(a, b, workspace=workspace)
    with pytest.raises(ValueError, match="workspace"):
        operation.run(a, b, workspace=workspace.requires_grad_())


def test_empty_host_tensors_are_never_replayed(long_way):
    """Their address is 0, and so is that of their copies. The result is on the host."""
    ks.matmul(*draw(2, 8, 8))
    for _ in range(4):
        assert torch.equal(ks.matmul(torch.ones(4, 0), torch.ones(0, 4)), torch.zeros(4, 4))
    assert len(long_way) == 5


def test_a_warm_call_follows_the_current_stream_into_a_graph():
    a, b, graph = draw(16, 16384), draw(16384, 16), torch.cuda.CUDAGraph()
    for _ in range(4):
        ks.matmul(a, b)
    with torch.cuda.graph(graph):
        c = ks.matmul(a, b)
    ks.matmul(a.clone(), b.clone())
    a.copy_(draw(*a.shape))
    graph.replay()
    assert torch.equal(c, exact(a, b))


def test_an_edit_reaches_a_warm_call(edit, monkeypatch):
    monkeypatch.setattr(warm, "_RECHECK_SECONDS", 0)
    a, b = draw(2, 32, 32, dtype=torch.float32)
    file = "step1_fp32_gemm/4_gemm_naive.cu"
    edit(file, "alpha * sum", "1 * alpha * sum")
    for _ in range(4):
        ks.matmul(a, b, kernel="gemm_naive")
    edit(file, "1 * alpha * sum", "2.0f * alpha * sum")
    assert torch.equal(ks.matmul(a, b, kernel="gemm_naive"), 2 * exact(a, b))


def test_ten_thousand_calls_on_changing_shapes_hold_no_more_memory():
    a, b = draw(4096, 64), draw(64, 64)

    def calls(heights):
        for m in heights:
            for _ in range(3):
                ks.matmul(a[:m], b)
        gc.collect()
        return len(gc.get_objects()), torch.cuda.memory_allocated()

    objects, device = calls(range(2, 2500))
    objects_later, device_later = calls(range(2500, 3400))
    assert objects_later - objects < 900
    assert device_later == device
