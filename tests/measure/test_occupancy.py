"""The room that an SM has for a launch."""

import dataclasses
from types import SimpleNamespace

import pytest

from kernelsteps.bench.stored import SM
from kernelsteps.measure import occupancy
from kernelsteps.runtime.call import Launch
from kernelsteps.runtime.kernel import Resources

TURING = dataclasses.replace(SM, threads=1024, blocks=16, shared_bytes=65536, reserved_bytes=0)


def held(threads, registers, shared=0, blocks=1, sm=SM):
    kernel = SimpleNamespace(resources=Resources(registers, shared // 2, 0, 0))
    return occupancy.of(Launch(kernel, (blocks, 1, 1), (threads, 1, 1), shared // 2), sm, 132)


@pytest.mark.parametrize(
    ("launch", "expected"),
    [
        ((1024, 32), (2, "threads")),
        ((1024, 33), (1, "registers")),  # which takes 40
        ((32, 16), (32, "blocks")),
        ((96, 200), (2, "registers")),  # each quarter of the SM holds two warps, and not 2.56
        ((128, 32, 76 << 10), (2, "shared memory")),  # the system's kilobyte keeps out a third
        ((128, 32, 32 << 10, 1, TURING), (2, "shared memory")),
        ((256, 32, 0, 1, TURING), (4, "threads")),
    ],
)
def test_the_scarcest_resource_is_the_limit(launch, expected):
    assert (held(*launch).blocks, held(*launch).limit) == expected


def test_a_small_grid_leaves_room_unused():
    few = held(256, 32, blocks=66)
    assert (few.share, few.warps, few.balance) == (1, 4, 0.5)
