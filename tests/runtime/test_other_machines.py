"""What the runtime asks of the driver on machines that we do not have, seen on stand-ins."""

from dataclasses import replace
from unittest import mock

import pytest
from cuda.bindings import driver

import kernelsteps as ks
from kernelsteps.runtime import cards, gpu
from tests.support import H100


@pytest.mark.parametrize(("version", "attributes"), [((12, 2), 0), ((12, 3), 1), ((13, 0), 1)])
def test_dependent_launch_waits_for_a_driver_whose_graphs_take_it(version, attributes, monkeypatch):
    monkeypatch.setattr(cards, "driver", lambda: driver)
    monkeypatch.setattr(cards, "driver_cuda_version", lambda: version)
    assert gpu.launch_config((1, 1, 1), (32, 1, 1), 0, True, 1).numAttrs == attributes


def test_work_on_a_second_gpu_never_selects_the_first(monkeypatch):
    api, cupy = mock.Mock(), mock.Mock()
    api.cuCtxPushCurrent.return_value = (driver.CUresult.CUDA_SUCCESS,)
    cupy.cuda.runtime.getDevice.return_value = 0
    monkeypatch.setattr(cards, "driver", lambda: api)
    monkeypatch.setattr(gpu, "cupy", lambda: cupy)
    monkeypatch.setattr(gpu, "_primary_context", lambda device: f"context {device}")
    with pytest.raises(KeyError), gpu.on_device(1):
        raise KeyError
    assert api.mock_calls == [mock.call.cuCtxPushCurrent("context 1"), mock.call.cuCtxPopCurrent()]
    cupy.cuda.runtime.setDevice.assert_not_called()


@pytest.mark.gpu
@pytest.mark.parametrize("on_demand", [False, True])
def test_prefetch_is_left_out_where_pages_do_not_move_on_demand(on_demand, monkeypatch):
    array, card = ks.managed_empty(8), replace(H100, concurrent_managed_access=on_demand)
    monkeypatch.setattr(cards, "card", lambda device: card)
    monkeypatch.setattr(gpu.cupy().cuda.runtime, "memPrefetchAsync", prefetch := mock.Mock())
    ks.prefetch(array)
    assert prefetch.called == on_demand


def test_a_launch_can_name_its_cluster(monkeypatch):
    monkeypatch.setattr(cards, "driver", lambda: driver)
    (attribute,) = gpu.launch_config((6, 1, 1), (32, 1, 1), 0, False, 3).attrs
    sizes = attribute.value.clusterDim
    assert (sizes.x, sizes.y, sizes.z) == (3, 1, 1)
