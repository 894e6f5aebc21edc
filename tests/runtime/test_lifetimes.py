"""On a GPU, what a graph or autograd will come back to is still there when it does."""

import gc
import time

import pytest
import torch

import kernelsteps as ks
from kernelsteps.runtime import gpu, graphs

pytestmark = pytest.mark.gpu


def test_a_backward_pass_after_its_stream_is_gone():
    a = torch.ones(256, 256, device="cuda", requires_grad=True)
    with ks.Stream():
        y = ks.matmul(a, a)
    gc.collect()
    y.sum().backward()
    assert (a.grad == 512).all()


def test_streams_that_exist_together_differ():
    streams = [ks.Stream() for _ in range(40)]
    assert len({stream.ptr for stream in streams}) == 40


def captured(stream, work):
    stream.begin_capture()
    work()
    return stream.end_capture()


@pytest.mark.parametrize("calls_before", [1, 3])
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_a_graph_of_cupy_s_keeps_its_scratch_memory_and_its_results(library, calls_before):
    cupy, k = gpu.cupy(), 4096 + 64 * calls_before  # a shape for which no plan is kept yet

    def full(shape, value):
        if library == "cupy":
            return cupy.full(shape, value, "float16")
        return torch.full(shape, value, dtype=torch.float16, device="cuda")

    with ks.Stream():
        stream = cupy.cuda.get_current_stream()
        a, b, c = full((256, k), 1), full((k, 256), 1), full((256, 256), 0)

        def work():
            ks.mul(ks.splitk_gemm(a, b, c, split_k=4), ks.splitk_gemm(a, b, split_k=4))

        for _ in range(calls_before):
            work()
        graph = captured(stream, work)
        others = [full((rows, 256), 0) for rows in (256, 256, 256, 2048, 2048, 2048)]
        c[...] = 0
        graph.launch()
        assert bool((c == k).all())
        assert not any(bool(other.any()) for other in others)


def test_the_memory_is_given_back_with_the_graph():
    cupy = gpu.cupy()
    pool, x = cupy.get_default_memory_pool(), cupy.ones(2**20, "float32")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        ks.silu(x)
        gc.collect()
        before = pool.used_bytes()
        graph = captured(stream, lambda: ks.silu(x))
    assert pool.used_bytes() == before + x.nbytes
    del graph
    deadline = time.monotonic() + 30  # the driver tells of it from a thread of its own
    while pool.used_bytes() > before and time.monotonic() < deadline:
        cupy.cuda.Device().synchronize()
    assert pool.used_bytes() <= before


def test_a_graph_of_torch_s_uses_its_memory_again():
    x, graph = torch.ones(2**20, device="cuda"), torch.cuda.CUDAGraph()
    ks.silu(x)
    before = set(graphs._captures)
    with torch.cuda.graph(graph):
        addresses = {ks.silu(x).data_ptr() for _ in range(8)}
        assert not any(graphs._captures[key].kept for key in set(graphs._captures) - before)
    assert len(addresses) == 1
