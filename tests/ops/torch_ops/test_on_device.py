"""Autograd, torch.compile and QuantizedLinear with CUDA graphs, side streams and threads.

A GEMM's first call goes the long way, its second keeps a plan, and later ones replay that. So each
test makes more calls than these, on new arrays.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch._inductor.config

import kernelsteps as ks
from kernelsteps.runtime.call import watching
from tests.nn.test_quantized_linear import dense_layer, quantized_layer
from tests.ops.torch_ops.test_autograd import whole

pytestmark = pytest.mark.gpu


def step(layer, multiply, x, b):
    x = x.detach().requires_grad_()
    y = multiply(layer(x), b)
    return y.detach(), torch.autograd.grad(y, x, torch.ones_like(y))[0]


def assert_right(results, x, b, seed=1):
    right = step(dense_layer(8, seed=seed).double(), torch.matmul, x.double(), b.double())
    torch.testing.assert_close(results, tuple(one.half() for one in right), rtol=0, atol=0)


@pytest.mark.parametrize("calls_before", [1, 3])
def test_a_graph_follows_its_input_and_newly_loaded_weights(calls_before):
    rows = 4 + calls_before  # a shape of its own, for which no plan is kept yet
    layer, x, b = quantized_layer(n=8), whole(rows, 64), whole(8, 8)
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(calls_before):
            step(layer, ks.matmul, x.clone(), b.clone())
    with torch.cuda.graph(graph, stream=side):
        results = step(layer, ks.matmul, x, b)
    for seed in (2, 3):
        x.copy_(whole(rows, 64, seed=seed))
        layer.load_state_dict(quantized_layer(n=8, seed=seed).state_dict())
        graph.replay()
        assert_right(results, x, b, seed)


def test_both_passes_wait_for_their_side_stream():
    layer = quantized_layer(n=8)
    step(layer, ks.matmul, whole(8, 64), whole(8, 8))  # compiles the kernels
    for seed in range(4):
        x, b, side = whole(3, 64, seed=seed), whole(8, 8, seed=seed), torch.cuda.Stream()
        late_x, late_b = torch.zeros_like(x), torch.zeros_like(b)
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(100_000_000)  # so a kernel on any other stream would read zeros
            results = step(layer, ks.matmul, late_x.copy_(x), late_b.copy_(b))
        side.synchronize()
        assert_right(results, x, b)


def test_threads_share_a_layer():
    layer, b = quantized_layer(n=8), whole(8, 8)
    batches = [[whole(4, 64, seed=5 * i + j) for j in range(5)] for i in range(4)]
    torch.cuda.synchronize()

    def work(batch):  # plans are kept for each thread
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            results = [step(layer, ks.matmul, x, b) for x in batch]
        stream.synchronize()
        return results

    with ThreadPoolExecutor(len(batches)) as pool:
        found = list(pool.map(work, batches))
    for batch, results in zip(batches, found, strict=True):
        for x, result in zip(batch, results, strict=True):
            assert_right(result, x, b)


def assert_inductor_replays(block, run):
    """`run(function, seed)` gives the same for `block` and for its CUDA graphs."""
    torch.compiler.reset()
    fast = torch.compile(block, fullgraph=True, mode="reduce-overhead")
    counters = torch._dynamo.utils.counters
    skips = counters["inductor"]["cudagraph_skips"]
    with torch._inductor.config.patch(compile_threads=1):  # no pool of processes to wait for
        for seed in range(4):  # one to warm up, one to record, and two replays
            expected = run(block, seed)
            torch.compiler.cudagraph_mark_step_begin()
            torch.testing.assert_close(run(fast, seed), expected, rtol=0, atol=0)
        torch.compiler.cudagraph_mark_step_begin()
        with watching() as launches:
            run(fast, 4)
    assert not launches
    assert counters["inductor"]["cudagraph_skips"] == skips


def test_inductor_replays_both_passes_as_graphs():
    layer, b = quantized_layer(n=8).requires_grad_(False), whole(8, 8) / 64
    k, v = whole(4, 8, seed=1), whole(4, 8, seed=2)

    def block(x):  # no gradient is a sum, which inductor would round otherwise than eager torch
        return ks.flash_attention(ks.matmul(layer(x), b), k, v, causal=True)

    def both_passes(function, seed):
        y = function(x := whole(4, 64, seed=seed).requires_grad_())
        return y.detach().clone(), torch.autograd.grad(y, x, torch.ones_like(y))[0].clone()

    assert_inductor_replays(block, both_passes)


def test_inductor_replays_a_write_to_a_column_major_result():
    def block(a, b):
        return ks.gemm(b, a, ks.matmul(a, b, layout_c=ks.Layout.COLUMN_MAJOR), beta=1.0)

    def forward(function, seed):
        return function(whole(8, 8, seed=seed), whole(8, 8, seed=seed + 9)).clone()

    assert_inductor_replays(block, forward)
