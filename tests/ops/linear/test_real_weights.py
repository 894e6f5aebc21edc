"""ks.matmul on a layer of HuggingFaceTB/SmolLM2-135M-Instruct (Apache-2.0), against float64.

SMOLLM2_WEIGHTS may name a local copy of its model.safetensors. Otherwise that is downloaded.
"""

import os

import pytest
import torch
from safetensors.torch import load_file

import kernelsteps as ks
from kernelsteps.measure.checker import expect
from tests.support import TYPES, require, simulated, torch_device


@pytest.fixture(scope="module")
def weights():
    from huggingface_hub import hf_hub_download

    try:
        path = os.environ.get("SMOLLM2_WEIGHTS") or hf_hub_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors"
        )
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    return load_file(path)


def converted(x, dtype):
    if dtype == "int8":
        x = (x.float() * 127 / x.abs().amax(-1, keepdim=True).float()).round()
    return x.to(torch_device(), getattr(torch, dtype))


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", TYPES)
def test_every_projection_of_a_layer(weights, dtype):
    require(None, dtype)
    layer = {name: w for name, w in weights.items() if ".layers.0." in name and "proj" in name}
    assert len(layer) == 7
    tokens = weights["model.embed_tokens.weight"][: 33 if simulated() else 333].float()
    hidden = tokens @ layer["model.layers.0.mlp.up_proj.weight"].float().T
    for name, w in layer.items():
        x, w = converted(hidden if "down" in name else tokens, dtype), converted(w, dtype)
        result = ks.matmul(x, w, trans_b=True)
        verdict = expect(x, w.T, result.dtype).judge(result)
        assert verdict.passed, f"{name}: {verdict.detail}"
