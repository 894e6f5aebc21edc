"""Files that version 0.1.0 wrote load whole.

format_1.safetensors is the state_dict of a ModuleDict with a layer of (3, 64) in each format.
format_1.pt has that module pickled, a pickled tensor, and what that version computed from them.
"""

from pathlib import Path

import pytest
import safetensors.torch
import torch

import kernelsteps as ks
from kernelsteps.nn import QuantizedLinear

FILE = Path(__file__).with_name("format_1.pt")
RELEASED = "q4_0", "q4_1", "q8_0", "nf4", "fp4", "int8"


@pytest.fixture(scope="module")
def saved():
    return torch.load(FILE, weights_only=False)


def assert_as_it_was(layers, saved):
    assert set(layers) == set(RELEASED)
    for form, layer in layers.items():
        assert torch.equal(layer.weight, saved["weights"][form])
        torch.testing.assert_close(layer(saved["x"]), saved["results"][form], atol=2e-3, rtol=0)


def test_pickled_layers(saved):
    assert_as_it_was(saved["layers"], saved)


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict(saved, assign):
    place = {"device": "meta"} if assign else {"dtype": torch.float16}
    layers = torch.nn.ModuleDict(
        {form: QuantizedLinear(64, 3, format=form, **place) for form in RELEASED}
    )
    layers["int8"].outlier_threshold = 2.0
    state = safetensors.torch.load_file(FILE.with_suffix(".safetensors"))
    layers.load_state_dict(state, assign=assign)
    assert_as_it_was(layers, saved)


def test_a_pickled_tensor_with_a_code_of_its_own(saved):
    assert torch.equal(ks.dequantize(saved["own code"]), saved["own code's values"])
