"""Cut step 4's real weights out of HuggingFaceTB/SmolLM2-135M-Instruct (Apache-2.0).

Usage: python tools/cut_excerpt.py
"""

from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

if __name__ == "__main__":
    model = load_file(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors"))
    rows = model["model.layers.15.mlp.up_proj.weight"][:64].float().numpy()
    np.save(Path(__file__).parents[1] / "step4_quant_w4a16/smollm2_excerpt.npy", rows)
