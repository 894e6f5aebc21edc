"""Devices, streams and memory."""

import numpy as np
import pytest
import torch

import kernelsteps as ks
from kernelsteps.runtime import gpu
from tests.support import assert_refused, numpy_type, simulated


def test_the_current_device():
    assert 0 <= ks.get_device() < ks.get_device_count()
    ks.set_device(0)
    ks.device_synchronize()
    assert ks.get_device() == ks.get_default_stream().device_id == ks.MemoryPool().device_id == 0


def test_the_simulator_is_one_device():
    with ks.use_backend("sim"):
        assert ks.get_device_count() == 1


def test_memory_info():
    info = ks.get_device_memory_info()
    assert 0 < info.free <= info.total
    assert info == {"total": info.total, "free": info.free}


TAKE_A_DEVICE = [
    ks.set_device,
    ks.device_synchronize,
    ks.get_device_memory_info,
    ks.get_default_stream,
    ks.Stream,
    ks.MemoryPool,
]


@pytest.mark.parametrize("function", TAKE_A_DEVICE, ids=lambda function: function.__name__)
def test_an_unknown_device(function):
    for device in (-1, ks.get_device_count()):
        assert_refused(function, {"device_id": device}, ValueError, f"device_id is {device}, but")
    for device in ("cuda:0", 0.0, True):
        assert_refused(function, {"device_id": device}, TypeError, "must be a device's number")


def test_streams_are_passed_or_entered_and_may_nest():
    outer, inner, x = ks.Stream(), ks.Stream(), np.zeros(4, np.float32)
    with outer as entered, inner, outer:
        ks.fill(x, 1)
    assert (entered, x.tolist()) == (outer, [1] * 4)
    for value, stream in enumerate((inner, ks.get_default_stream())):
        ks.fill(x, value, stream=stream)
        stream.synchronize()
        assert x.tolist() == [value] * 4


def test_a_stream_lets_an_error_through():
    with pytest.raises(KeyError), ks.Stream():
        raise KeyError


@pytest.mark.parametrize("dtype", [ks.DataType.F16, "int8", np.float64, torch.int32], ids=str)
def test_a_pool_counts_what_it_has_given(dtype):
    pool = ks.MemoryPool()
    vector, matrix, empty = (pool.allocate(size, dtype) for size in (100, (3, 5), 0))
    assert (vector.shape, matrix.shape, empty.shape) == ((100,), (3, 5), (0,))
    assert vector.dtype == numpy_type(dtype)
    assert pool.used_bytes == 115 * vector.itemsize
    pool.free(vector)
    assert pool.used_bytes == matrix.nbytes
    pool.reset()
    assert pool.used_bytes == 0


def test_an_array_outlives_its_pool():
    pool = ks.MemoryPool()
    array = ks.fill(pool.allocate(4, "float32"), 3)
    pool.reset()
    ks.fill(pool.allocate(4, "float32"), 5)
    del pool
    assert array.tolist() == [3] * 4


def test_a_pool_frees_only_its_own_and_only_once():
    pool = ks.MemoryPool()
    pool.free(freed := pool.allocate(8))
    for array in (freed, ks.MemoryPool().allocate(8), None):
        with pytest.raises(ValueError, match="not from this pool, or has been freed"):
            pool.free(array)


@pytest.mark.parametrize("allocate", [lambda *a: ks.MemoryPool().allocate(*a), ks.managed_empty])
def test_a_size_or_a_type_that_means_nothing(allocate):
    for size in (-1, 2.5, (2, -2), "8", None):
        with pytest.raises(ValueError, match="must be a count, or a shape"):
            allocate(size, "float32")
    for dtype in ("floaty", "complex64", None):
        with pytest.raises(TypeError, match=f"dtype is '?{dtype}"):
            allocate(8, dtype)


def test_kernels_take_managed_arrays():
    array = ks.managed_empty((2, 3), ks.DataType.F32)
    assert isinstance(array, np.ndarray) == simulated()
    ks.prefetch(array)
    ks.fill(array, 2)
    ks.device_synchronize()
    ks.prefetch(array[1], 0, stream=ks.Stream())
    ks.prefetch(ks.managed_empty(0))
    assert array.tolist() == [[2] * 3] * 2
    assert_refused(ks.prefetch, {"array": [1]}, TypeError, "array is of type list")
    assert_refused(ks.prefetch, {"array": array, "device_id": 99}, ValueError, "device_id is 99")


@pytest.mark.gpu
def test_only_managed_memory_is_prefetched():
    for array in (np.ones(4), torch.ones(4, device="cuda"), gpu.cupy().ones(4)):
        assert_refused(ks.prefetch, {"array": array}, ValueError, "not in managed memory")


@pytest.mark.gpu
def test_an_entered_stream_is_cupys_and_torchs_current_one():
    def current():
        return {gpu.cupy().cuda.get_current_stream().ptr, torch.cuda.current_stream().cuda_stream}

    with ks.Stream() as stream:
        assert current() == {stream.ptr} != {0}
        with ks.get_default_stream():
            assert current() == {0}
        assert current() == {stream.ptr}
    assert current() == {0}


@pytest.mark.gpu
def test_work_is_queued_on_a_stream_until_it_is_synchronized():
    x, stream = torch.zeros(4, device="cuda"), ks.Stream()
    ks.fill(x, 1)
    with stream:
        torch.cuda._sleep(500_000_000)
        queue = torch.cuda.current_stream()
    ks.fill(x, 2, stream=stream)
    assert not queue.query()
    stream.synchronize()
    assert queue.query()
    assert x.tolist() == [2] * 4


@pytest.mark.gpu
def test_a_pool_uses_freed_memory_again():
    pool = ks.MemoryPool()
    array = pool.allocate(1 << 20)
    address = array.data.ptr
    pool.free(array)
    del array
    assert pool.allocate(1 << 20).data.ptr == address
