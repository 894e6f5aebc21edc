"""A plan, pointed at other arrays, makes the very launches that a fresh call would make."""

import struct

import pytest

from kernelsteps.ops.gemm import dispatch as gemm_dispatch
from kernelsteps.ops.gemm.config import GemmConfig
from kernelsteps.ops.gemm.dispatch import DispatchOptions
from kernelsteps.ops.gemm.product import Product
from kernelsteps.runtime.call import Call
from kernelsteps.runtime.dtypes import FLOAT16, FLOAT32
from kernelsteps.runtime.plan import Plan
from kernelsteps.runtime.recorder import RecordedTensorMap, Recorder
from kernelsteps.runtime.views import View
from tests.support import H100


def patched(plan, pointers):
    for launch, addresses in zip(plan.launches, plan.addresses, strict=True):
        arguments = [
            None if isinstance(one, RecordedTensorMap) else bytearray(one)
            for one in launch.arguments
        ]
        for index, byte, array, offset in addresses:
            if isinstance(boxes := launch.arguments[index], RecordedTensorMap):
                arguments[index] = boxes.stack._replace(pointer=pointers[array] + offset)
            else:
                struct.pack_into("<Q", arguments[index], byte, pointers[array] + offset)
        yield launch.kernel, launch.grid, arguments


@pytest.mark.parametrize(
    ("dtype", "k", "split_k", "launches"),
    [(FLOAT16, 64, 1, 1), (FLOAT16, 61, 1, 3), (FLOAT16, 1096, 4, 3), (FLOAT32, 64, 1, 1)],
)
def test_every_address_is_found(compiler, dtype, k, split_k, launches):
    def work(call, views):
        a, b, c, bias = views
        product = Product(a, b, c, 2, 3, bias=bias.broadcast(c.shape))
        gemm_dispatch.run(
            "test", call, product, DispatchOptions(config=GemmConfig(split_k=split_k))
        )

    def views_at(pointers):
        shapes = (24, k), (40, k), (24, 40), (40,)
        return [View.contiguous(*pair, dtype) for pair in zip(pointers, shapes, strict=False)]

    plan = Plan(H100, compiler, views_at([0] * 4), work)
    pointers = [0x7F12_0000_0000 + index * 0x1234_5600 for index in (3, 0, 4, 1, 2)]
    device = Recorder(H100, compiler, pointers[-1])
    work(Call("NumPy", None, device), views_at(pointers))

    fresh = [
        (one.kernel, one.grid, [getattr(argument, "stack", argument) for argument in one.arguments])
        for one in device.launches
    ]
    assert len(fresh) == launches
    assert list(patched(plan, pointers)) == fresh
    assert plan.workspace_bytes == device.workspace_bytes
