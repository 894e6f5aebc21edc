"""Optimizers that version 0.1.0 saved go on as they did then.

For each rule, format_1.pt has the pickled optimizer and its state_dict after two steps, and the
first elements of the parameter after the third. Lion's group has an unused `optim_bits`.
"""

from pathlib import Path

import pytest
import torch

from kernelsteps import optim
from tests.optim.test_other_libraries import RULES
from tests.optim.training import step


@pytest.mark.parametrize("name", RULES)
def test_the_third_step(name):
    saved = torch.load(Path(__file__).with_name("format_1.pt"), weights_only=False)[name]
    (p,) = saved["optimizer"].param_groups[0]["params"]
    loaded = getattr(optim, name)([p.detach().clone()])
    loaded.load_state_dict(saved["state_dict"])
    gradient = (torch.arange(len(p)) * 11 % 13 - 6) / 8
    for optimizer in (loaded, saved["optimizer"]):
        result = step(optimizer, gradient)[:32].float()
        torch.testing.assert_close(result, saved["next"], atol=1e-6, rtol=0)
