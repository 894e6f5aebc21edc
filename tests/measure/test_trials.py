"""What becomes of a rung in a race, by how its trial ends."""

import pytest

from kernelsteps.measure.checker import Verdict
from kernelsteps.measure.results import Entry
from kernelsteps.measure.trials import entered
from kernelsteps.runtime.errors import CardLimitError, CompileError, KernelError


def raising(error):
    def trial():
        raise error

    return trial


@pytest.mark.parametrize(
    ("trial", "fields"),
    [
        (lambda: Verdict(0, 0.25), {"status": "ok", "error": 0.25}),
        (lambda: Verdict(3, 9.0, "3 are off"), {"status": "wrong", "note": "3 are off"}),
        (raising(CompileError("no such name")), {"status": "wrong", "note": "no such name"}),
        (
            raising(CardLimitError("gemm: it needs SM90. Leave `kernel` out")),
            {"status": "unavailable", "note": "it needs SM90"},
        ),
    ],
)
def test_a_trial_becomes_an_entry(trial, fields):
    assert entered("gemm", "rung", trial) == Entry(kernel="rung", **fields)


def test_a_fault_ends_the_race():
    with pytest.raises(KernelError, match="illegal address"):
        entered("gemm", "rung", raising(KernelError("illegal address")))
