"""ks.gemm on device arrays: kinds, streams, graphs, memory, limits and races."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kernelsteps as ks
from kernelsteps.runtime import gpu
from tests.support import (
    RUNGS,
    TYPES,
    assert_equal,
    card,
    exact,
    numpy_type,
    require,
    small_integers,
)

pytestmark = pytest.mark.gpu


def integers(*shape, dtype="float16"):
    return torch.randint(-3, 4, shape, device="cuda", dtype=getattr(torch, dtype))


def assert_product(result, a, b):
    assert torch.equal(result, (a.double() @ b.double()).to(result.dtype))


def needs_memory(gigabytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gigabytes * 2**30:
        pytest.skip(f"needs {gigabytes} GiB of GPU memory")


@pytest.mark.parametrize("dtype", TYPES)
def test_the_result_is_of_the_inputs_kind(dtype):
    require(None, dtype)
    cupy = gpu.cupy()
    a, b = small_integers((33, 48), dtype), small_integers((48, 24), dtype, 1)
    for device in ("cpu", "cuda"):
        left, right = (
            torch.tensor(x.astype("f4")).to(device, getattr(torch, dtype)) for x in (a, b)
        )
        result = ks.matmul(left, right)
        assert result.device == left.device
        assert result.dtype == (torch.int32 if dtype == "int8" else left.dtype)
        assert_product(result, left, right)
    if dtype != "bfloat16" or int(cupy.__version__.split(".")[0]) >= 14:
        result = ks.matmul(cupy.asarray(a), cupy.asarray(b))
        assert isinstance(result, cupy.ndarray)
        assert_equal(result.get(), exact(a, b))


@pytest.mark.parametrize("source", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("result", ["float32", torch.float16, numpy_type("bfloat16")], ids=str)
def test_dtype_rounds_once(source, result):
    require(None, source)
    a, b = small_integers((20, 2000), source) * 4, small_integers((2000, 24), source, 1)
    product = ks.matmul(a.astype(b.dtype), b, dtype=result)
    assert product.dtype == numpy_type(result)
    assert_equal(product, exact(a, b))


@pytest.mark.parametrize(("kernel", "dtype"), RUNGS)
@pytest.mark.parametrize("shape", [(35, 79, 19), (35, 80, 48), (130, 272, 144)])
def test_nothing_outside_the_arrays_is_read_or_written(kernel, dtype, shape):
    require(kernel, dtype)
    m, n, k = shape
    sentinel = 100 if dtype == "int8" else float("nan")

    def fenced(x, pitch):
        whole = torch.full((x.shape[0] + 32, pitch), sentinel, dtype=x.dtype, device="cuda")
        return whole, whole[16:-16, : x.shape[1]].copy_(x)

    for margin in (0, 32):
        a = fenced(integers(m, k, dtype=dtype), k + margin)[1]
        b = fenced(integers(k, n, dtype=dtype), n + margin)[1]
        if dtype != "float32":
            b = fenced(b.T, k + margin)[1].T
        whole, c = fenced(integers(m, n, dtype="int32" if dtype == "int8" else dtype), n + margin)
        assert_product(ks.gemm(a, b, c, kernel=kernel), a, b)
        c.fill_(sentinel)
        assert (whole == 100).all() if dtype == "int8" else whole.isnan().all()


def test_an_output_beside_its_input_in_one_buffer():
    whole, b = integers(64, 128), integers(64, 64)
    a = whole[:, :64].clone()
    assert_product(ks.gemm(whole[:, :64], b, whole[:, 64:]), a, b)
    assert torch.equal(whole[:, :64], a)


def test_mixed_devices_are_refused():
    with pytest.raises(
        ValueError, match="A is a torch array on GPU 0 and B is a torch array on the"
    ):
        ks.matmul(integers(4, 4), integers(4, 4).cpu())


def test_arrays_on_a_device_that_is_not_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    a = integers(64, 64).to("cuda:1")
    assert_product(ks.matmul(a, a), a, a)
    assert torch.cuda.current_device() == 0
    with pytest.raises(ValueError, match="on one device"):
        ks.matmul(a, a.to("cuda:0"))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("size", [128, 77])
def test_a_graph_follows_its_input(dtype, size):
    a, b = integers(size, size, dtype=dtype), integers(size, size, dtype=dtype)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = ks.matmul(a, b)
    for _ in range(2):
        a.copy_(integers(size, size))
        graph.replay()
        assert_product(result, a, b)


@pytest.mark.parametrize("how", ["current", "given", "cupy"])
def test_work_waits_for_its_stream_and_the_host_does_not(how):
    a, b, stream = integers(256, 256), integers(256, 256), torch.cuda.Stream()
    later, c = integers(256, 256), integers(256, 256)
    arrays = [gpu.cupy().asarray(x) for x in (a, b, c)] if how == "cupy" else [a, b, c]
    ks.gemm(*arrays)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(1_000_000_000)
        a.copy_(later)
        if how == "current":
            ks.gemm(*arrays)
    if how != "current":
        ks.gemm(*arrays, stream=stream)
    assert not stream.query()
    stream.synchronize()
    assert_product(c, later, b)


def test_each_product_of_a_chain_sees_the_one_before():
    """The top rung starts while its predecessor is running, and must still wait for its result."""
    size = 1024
    shift = torch.eye(size, dtype=torch.float16, device="cuda").roll(1, 1)
    start = integers(size, size)
    buffers = [start.clone(), torch.empty_like(start)]
    ks.matmul(start, shift)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for step in range(100):
            ks.gemm(buffers[step % 2], shift, buffers[1 - step % 2])
    graph.replay()
    assert torch.equal(buffers[0], start.roll(100, 1))


def test_calls_from_new_threads():
    a = integers(192, 192)
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda rows: ks.matmul(a[:rows], a), range(100, 108)):
            assert_product(result, a[: len(result)], a)


@pytest.mark.parametrize("dtype", TYPES)
def test_aligned_inputs_need_no_memory_beyond_the_output(dtype):
    require(None, dtype)
    a, b = integers(3, 400, 400, dtype=dtype), integers(3, 400, 400, dtype=dtype)
    copy_free = [(a, b.mT)] if dtype != "float32" else [(a, b)]
    if dtype != "int8" and card().sm == 90:
        copy_free = [(x, y) for x in (a, a.mT) for y in (b, b.mT)]
    c = ks.matmul(a, b)
    for left, right in copy_free:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        ks.gemm(left, right, c)
        assert torch.cuda.max_memory_allocated() == before


@pytest.mark.parametrize(("kernel", "dtype"), RUNGS)
@pytest.mark.parametrize("shape", [(4096, 4096, 64), (256, 256, 4096)])
def test_no_race_in_200_runs(kernel, dtype, shape):
    require(kernel, dtype)
    m, n, k = shape
    a, b = integers(m, k, dtype=dtype), integers(n, k, dtype=dtype).T
    c = ks.matmul(a, b, kernel=kernel)
    expected = (a.double() @ b.double()).to(c.dtype)
    wrong = sum((ks.gemm(a, b, c.fill_(77), kernel=kernel) != expected).sum() for _ in range(200))
    assert wrong == 0


@pytest.mark.parametrize(
    ("kernel", "dtype"), [("gemm_naive", "float32"), ("gemm_wmma", "float16"), (None, "float16")]
)
def test_more_rows_than_a_grid_has(kernel, dtype):
    needs_memory(4)
    a, b = integers(65536 * 128 + 5, 8, dtype=dtype), integers(8, 8, dtype=dtype)
    assert_product(ks.matmul(a, b, kernel=kernel), a, b)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_more_batches_than_a_grid_has(dtype):
    a, b = integers(65540, 3, 8, dtype=dtype), integers(65540, 8, 8, dtype=dtype)
    assert_product(ks.matmul(a, b), a, b)


@pytest.mark.parametrize(("kernel", "dtype"), RUNGS)
def test_offsets_beyond_32_bits(kernel, dtype):
    require(kernel, dtype)
    needs_memory(20)
    rows = 2**31 // 4096 + 3
    a = torch.zeros(rows, 4096, dtype=getattr(torch, dtype), device="cuda")
    a[-1, -1] = 3
    result = ks.matmul(a, a.new_ones(16, 4096), trans_b=True, kernel=kernel)
    assert (result[-1] == 3).all()
    assert not result[:-1].any()
    del a
    column = integers(rows, 16, dtype=dtype)
    result = ks.matmul(column, column[:4096], trans_b=True, kernel=kernel)
    assert_product(result[-8:], column[-8:], column[:4096].T)


@pytest.mark.parametrize("imports", ["torch, cupy", "cupy, torch", "numpy"])
def test_any_order_of_imports(imports):
    program = (
        f"import {imports}, numpy as np, kernelsteps as ks\n"
        "print(ks.matmul(np.ones((9, 9), 'f2'), np.ones((9, 9), 'f2')).sum())"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("729.0\n", "")


def test_cupys_current_stream_is_captured():
    cupy = gpu.cupy()
    a, c = cupy.ones((64, 64), "float16"), cupy.zeros((64, 64), "float16")
    ks.gemm(a, a, c)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        ks.gemm(a, a, c, alpha=2)
        graph = stream.end_capture()
        assert c.get()[0, 0] == 64
        graph.launch()
        assert c.get()[0, 0] == 128
