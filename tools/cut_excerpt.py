"""Cut the lessons' real weights and activations out of SmolLM2-135M-Instruct (Apache-2.0).

Usage: python tools/cut_excerpt.py, with transformers installed
"""

from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL, ROOT = "HuggingFaceTB/SmolLM2-135M-Instruct", Path(__file__).parents[1]
# The opening of Alice's Adventures in Wonderland, by Lewis Carroll, which is in the public domain.
TEXT = (
    "Alice was beginning to get very tired of sitting by her sister on the bank, and of having "
    "nothing to do: once or twice she had peeped into the book her sister was reading, but it had "
    'no pictures or conversations in it, "and what is the use of a book," thought Alice "without '
    'pictures or conversations?"'
)

if __name__ == "__main__":
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
    layer, inputs = model.get_submodule("model.layers.15.mlp.up_proj"), []
    layer.register_forward_pre_hook(lambda _, given: inputs.append(given[0][0]))
    model(**AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt"))
    np.save(ROOT / "step4_quant_w4a16/smollm2_excerpt.npy", layer.weight[:64].numpy())
    np.save(ROOT / "step5_w4a8_compensation/smollm2_tokens.npy", inputs[0][:64].half().numpy())
