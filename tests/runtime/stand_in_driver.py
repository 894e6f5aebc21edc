"""Warm calls without a GPU: host tensors stand in for a GPU's, and the simulator for the driver.

The plans, their checks and the driver's structures are the real ones.
"""

import ctypes
import dataclasses
import functools
import itertools
import struct
from types import SimpleNamespace

import torch
from cuda.bindings import driver

from kernelsteps.runtime import backends, cards, gpu, plan, warm
from kernelsteps.runtime.array_libraries import TorchArrays
from kernelsteps.runtime.simulator import Simulator
from kernelsteps.sim.exec.tensor_map import SIZE, TensorMap


class HostTensors(TorchArrays):
    backend = "sim"

    def current_device(self):
        return None

    def current_stream(self, device):
        return 0

    def maker(self, like):
        dtype = getattr(torch, like.dtype.library_name)
        return functools.partial(torch.empty_strided, like.shape, like.strides, dtype=dtype)


def cluster_of(config):
    """Its blocks along x, from the bytes of a CUlaunchConfig and of its 72-byte attributes."""
    first, count = struct.unpack("<QI", ctypes.string_at(config + 40, 12))
    values = dict(
        struct.unpack("<I4xI", ctypes.string_at(first + 72 * i, 12)) for i in range(count)
    )
    return values.get(int(driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION), 1)


class Driver:
    def __init__(self):
        self.simulator, self.kernels, self.turns = None, [], itertools.count()

    def loaded(self, kernel, device):
        self.kernels.append(kernel)
        return SimpleNamespace(ptr=len(self.kernels) - 1)

    def cuLaunchKernelEx(self, config, function, table, extra):
        kernel, sizes = self.kernels[function], (ctypes.c_uint * 7).from_address(config)[:]
        places = (ctypes.c_void_p * len(kernel.parameters)).from_address(table)
        assert all(place % 64 == 0 for place in places)
        arguments = list(map(ctypes.string_at, places, (one.size for one in kernel.parameters)))
        grid, block = tuple(sizes[:3]), tuple(sizes[3:6])
        self.simulator.launch(kernel, grid, block, arguments, sizes[6], False, cluster_of(config))

    def cuTensorMapReplaceAddress(self, place, address):
        moved = dataclasses.replace(
            TensorMap.decoded(ctypes.string_at(place, SIZE)), pointer=address
        )
        ctypes.memmove(place, moved.encoded(), SIZE)

    def launcher(self, recorded, device):
        """The real one, on copies of the arrays in the simulator, at new addresses each time."""
        real, views = plan.Launcher(recorded, device), [*recorded.given, *recorded.made]
        filled = [*recorded.written, *range(len(recorded.given), len(views))]

        def launch(pointers, stream):
            self.simulator = simulator = Simulator(backends.settings(), None)
            for _ in range(next(self.turns) % 5):
                simulator.allocate(0, "an array of an earlier call")
            sizes = [view.span[1] for view in views]
            there = [
                simulator.allocate(size, "an array", 1, pointer % plan.ALIGNMENT)
                for size, pointer in zip(sizes, pointers, strict=True)
            ]
            for index in range(len(recorded.given)):
                simulator.send(there[index], pointers[index], sizes[index])
            real.launch(there, stream)
            for index in filled:
                simulator.fetch(pointers[index], there[index], sizes[index])

        return SimpleNamespace(launch=launch)


def install(monkeypatch):
    stand_in, library = Driver(), HostTensors()
    monkeypatch.setattr(warm, "_libraries", {torch.Tensor: library, torch.nn.Parameter: library})
    monkeypatch.setattr(warm, "Launcher", stand_in.launcher)
    monkeypatch.setattr(cards, "driver", lambda: driver)
    monkeypatch.setattr(cards, "driver_cuda_version", lambda: (13, 0))
    monkeypatch.setattr(cards, "driver_library", lambda: stand_in)
    monkeypatch.setattr(gpu, "loaded", stand_in.loaded)
    monkeypatch.setattr(gpu, "tensor_map", lambda *given: stand_in.simulator.tensor_map(*given))
