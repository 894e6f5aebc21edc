"""The operator interface on device arrays: kinds, graphs, workspaces, overruns and races."""

import numpy as np
import pytest
import torch

import kernelsteps as ks
from kernelsteps import GemmConfig, GemmOperation, Layout
from kernelsteps.runtime import gpu
from tests.ops.gemm.test_on_device import assert_product, integers

pytestmark = pytest.mark.gpu


def grouped(a, b):
    (m, k), n = a.shape, b.shape[1]
    return ks.grouped_gemm([(5, n, k), (m, n, k)], [a[:5], a], [b, b])[1]


def blocked(a, b):
    return ks.to_layout(ks.matmul(ks.to_layout(a, "zn"), b, layout_c="nz"), Layout.ROW_MAJOR)


# Each is a way to a @ b.
PRODUCTS = {
    "unpadded": lambda a, b: ks.optimized_gemm(a, b, enable_padding=False),
    "split": lambda a, b: ks.splitk_gemm(a, b, split_k=3),
    "bias": lambda a, b: ks.gemm_with_bias(a, b, b[0] - b[0]),
    "gemv": lambda a, b: ks.matmul(a, b, kernel="gemv_columns"),
    "grouped": grouped,
    "blocked": blocked,
    "conv2d": lambda a, b: ks.conv2d(a[..., None, None], b.T[..., None, None])[..., 0, 0],
    "operation": lambda a, b: GemmOperation(len(a), b.shape[1], len(b)).run(a, b),
}
every_product = pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
every_shape = pytest.mark.parametrize(("m", "n", "k"), [(136, 264, 384), (35, 79, 19)])


@every_product
@every_shape
def test_a_graph_follows_its_inputs(product, m, n, k):
    a, b, graph = integers(m, k), integers(k, n), torch.cuda.CUDAGraph()
    assert_product(product(a, b), a, b)
    with torch.cuda.graph(graph):
        result = product(a, b)
    for _ in range(2):
        a.copy_(integers(m, k))
        product(integers(m, k), integers(k, n))
        graph.replay()
        assert_product(result, a, b)


@every_product
def test_cupy_arrays(product):
    a, b, cupy = integers(40, 64), integers(64, 24), gpu.cupy()
    result = product(cupy.asarray(a), cupy.asarray(b))
    assert isinstance(result, cupy.ndarray)
    assert_product(torch.tensor(result.get(), device="cuda"), a, b)


@every_product
@pytest.mark.parametrize("offset", [1, 16])
def test_nothing_outside_the_inputs_is_read(product, offset):
    def fenced(x):
        whole = x.new_full([length + 32 for length in x.shape], torch.nan)
        return whole[16:-16, offset : offset + x.shape[1]].copy_(x)

    a, b = fenced(integers(35, 72)), fenced(integers(72, 40))
    assert_product(product(a, b), a, b)


@pytest.mark.parametrize("kernel", [None, "grouped_gemm"])
def test_grouped_results_end_where_they_should(kernel):
    shapes = [(35, 80, 48), (130, 272, 144), (1, 8, 8)]
    a, b = [integers(m, k) for m, _, k in shapes], [integers(k, n) for _, n, k in shapes]
    wholes = [a[0].new_full((m + 32, n + 32), torch.nan) for m, n, _ in shapes]
    results = ks.grouped_gemm(shapes, a, b, [x[16:-16, 16:-16] for x in wholes], kernel=kernel)
    for result, left, right, whole in zip(results, a, b, wholes, strict=True):
        assert_product(result, left, right)
        assert (~whole.isnan()).sum() == result.numel()


def test_with_a_workspace_run_allocates_nothing_and_keeps_within_it():
    a, b, c = integers(35, 1001), integers(1001, 79), integers(35, 79)
    operation = GemmOperation(35, 79, 1001, config=GemmConfig(split_k=3))
    size = operation.get_workspace_size()
    whole = torch.full((size + 512,), 7, dtype=torch.uint8, device="cuda")
    for _ in range(4):  # the long way, and then warm
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        operation.run(a, b, c.zero_(), workspace=whole[256:-256])
        assert torch.cuda.max_memory_allocated() == before
        assert_product(c, a, b)
    assert (whole[:256] == 7).all()
    assert (whole[-256:] == 7).all()
    for workspace, text in [
        (whole[: size - 1], "get_workspace_size"),
        (whole[1:], "boundary"),
        (np.empty(size, np.uint8), "on one device"),
    ]:
        with pytest.raises(ValueError, match=text):
            operation.run(a, b, c, workspace=workspace)
        assert_product(c, a, b)


def test_a_split_gives_the_same_bits_200_times():
    a, b = (torch.randn(128, 65536, dtype=torch.float16, device="cuda") for _ in range(2))
    first = ks.splitk_gemm(a, b.T, split_k=64, dtype="float32")
    for _ in range(200):
        assert torch.equal(ks.splitk_gemm(a, b.T, split_k=64, dtype="float32"), first)
    torch.testing.assert_close(first.double(), a.double() @ b.T.double(), rtol=1e-4, atol=0.05)


def test_many_groups_are_exact_every_time():
    shapes = [(16 + 31 * index % 497, 512, 1024) for index in range(64)]
    a, b = [integers(m, k) for m, _, k in shapes], [integers(k, n) for _, n, k in shapes]
    expected = torch.cat([x.double() @ y.double() for x, y in zip(a, b, strict=True)]).half()
    for _ in range(20):
        assert torch.equal(torch.cat(ks.grouped_gemm(shapes, a, b)), expected)


@pytest.mark.parametrize(("channels", "side", "stride"), [(64, 56, 1), (256, 28, 2), (512, 7, 1)])
@pytest.mark.parametrize("form", [torch.contiguous_format, torch.channels_last], ids=str)
def test_resnets_convolutions_are_exact(channels, side, stride, form):
    x, w = integers(8, channels, side, side), integers(channels, channels, 3, 3)
    expected = torch.nn.functional.conv2d(x.double(), w.double(), stride=stride, padding=1)
    x, w = (one.contiguous(memory_format=form) for one in (x, w))
    assert torch.equal(ks.conv2d(x, w, stride=stride, padding=1), expected.round().half())
