"""Autograd, torch.compile and QuantizedLinear with CUDA graphs, side streams and threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kernelsteps as ks
from tests.nn.test_quantized_linear import dense_layer, quantized_layer
from tests.ops.test_torch_autograd import whole

pytestmark = pytest.mark.gpu


def step(layer, multiply, x, b):
    x = x.detach().requires_grad_()
    y = multiply(layer(x), b)
    return y.detach(), torch.autograd.grad(y, x, torch.ones_like(y))[0]


def assert_right(results, x, b, seed=1):
    right = step(dense_layer(8, seed=seed).double(), torch.matmul, x.double(), b.double())
    torch.testing.assert_close(results, tuple(one.half() for one in right), rtol=0, atol=0)


def test_a_graph_follows_its_input_and_newly_loaded_weights():
    layer, x, b = quantized_layer(n=8), whole(4, 64), whole(8, 8)
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(layer, ks.matmul, x, b)
    with torch.cuda.graph(graph, stream=side):
        results = step(layer, ks.matmul, x, b)
    x.copy_(whole(4, 64, seed=3))
    layer.load_state_dict(quantized_layer(n=8, seed=2).state_dict())
    graph.replay()
    assert_right(results, x, b, seed=2)


def test_both_passes_wait_for_their_side_stream():
    layer, x, b = quantized_layer(n=8), whole(4, 64), whole(8, 8)
    step(layer, ks.matmul, x, b)
    late_x, late_b, side = torch.zeros_like(x), torch.zeros_like(b), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        results = step(layer, ks.matmul, late_x.copy_(x), late_b.copy_(b))
    side.synchronize()
    assert_right(results, x, b)


def test_threads_share_a_layer():
    layer, b = quantized_layer(n=8), whole(8, 8)
    inputs = [whole(4, 64, seed=seed) for seed in range(32)]
    torch.cuda.synchronize()

    def work(x):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            results = step(layer, ks.matmul, x, b)
        stream.synchronize()
        return results

    with ThreadPoolExecutor(4) as pool:
        for x, results in zip(inputs, pool.map(work, inputs), strict=True):
            assert_right(results, x, b)


def test_inductor_replays_both_passes_as_graphs():
    torch.compiler.reset()
    layer, b = quantized_layer(n=8).requires_grad_(False), whole(8, 8) / 64

    def block(x):
        h = ks.matmul(layer(x), b)
        return ks.flash_attention(h, h, h, causal=True)

    def both_passes(function, x):
        y = function(x := x.detach().requires_grad_())
        return y.detach().clone(), torch.autograd.grad(y, x, torch.ones_like(y))[0].clone()

    fast = torch.compile(block, fullgraph=True, mode="reduce-overhead")
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for seed in range(4):  # one to warm up, one to record, and two replays
        torch.compiler.cudagraph_mark_step_begin()
        x = whole(4, 64, seed=seed)
        torch.testing.assert_close(both_passes(fast, x), both_passes(block, x), rtol=0, atol=0)
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips


def test_inductor_replays_a_write_to_a_given_output():
    torch.compiler.reset()

    def block(a, c):
        return ks.silu(ks.gemm(a, a, ks.mul(c, c), beta=1.0))

    fast = torch.compile(block, fullgraph=True, mode="reduce-overhead")
    for seed in range(4):
        a, c = whole(8, 8, seed=seed), whole(8, 8, seed=seed + 9)
        assert torch.equal(fast(a, c), block(a, c))
