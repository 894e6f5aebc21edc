"""The optimizers' kernels compile for every card, and the greediest variant stays in registers."""

import pytest

from kernelsteps.ops import optimizer_launch
from kernelsteps.ops.optimizer_launch import CLIP, LIMITS, STEP, StateFormat
from kernelsteps.runtime import cards, nvrtc
from kernelsteps.runtime.dtypes import BFLOAT16
from kernelsteps.runtime.kernel import from_course
from tests.support import A100, H100, RTX5090, T4, V100


@pytest.mark.thorough
@pytest.mark.parametrize("card", [V100, T4, A100, H100, RTX5090], ids=lambda c: c.architecture)
def test_no_spills(card):
    compiler = nvrtc.find(cards.cuda_majors(card.sm, 13))
    greediest = optimizer_launch.options(
        "AdEMAMix", StateFormat.BLOCK_WISE, BFLOAT16, preview=False
    )
    for rung, options in ((STEP, greediest), (LIMITS, ()), (CLIP, ())):
        kernel = from_course(rung.file, rung.name, compiler, card.architecture, options)
        assert "warning #" not in kernel.log
        assert kernel.resources.registers > 0
        assert kernel.resources.local_bytes == 0, rung.name
