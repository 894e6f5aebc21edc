"""The readers against transformers, which is slow to import, and so is used only here."""

import pytest
import torch

from kernelsteps.model import toy
from kernelsteps.model.locate import open_model
from tests.model.samples import SMALL, TEXTS, edit_json, sentencepiece, smollm
from tests.model.to_gguf import convert

transformers = pytest.importorskip("transformers")

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 512,
}


def test_the_toy_loads_and_is_lively(tmp_path):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        toy.write(tmp_path), dtype="float32", attn_implementation="eager", output_loading_info=True
    )
    assert not any(info.values())
    with torch.no_grad():
        result = model(torch.arange(64)[None], output_attentions=True)
    assert 0.5 < result.logits.std() < 2
    assert all(layer[0, :, -1].max() > 4 / 64 for layer in result.attentions)


@pytest.mark.parametrize(
    "rope",
    [
        {},
        {"rope_theta": 5e5, "rope_scaling": LLAMA3},
        {"rope_parameters": {"rope_theta": 5e5, **LLAMA3}},
        {"rope_parameters": {"rope_theta": 1e6, "rope_type": "default"}},
        {"rope_scaling": {"type": "linear", "factor": 4.0}},
    ],
)
def test_rope_turns_as_fast(tmp_path, rope):
    edit_json(toy.write(tmp_path, SMALL) / "config.json", "rope_theta", "rope_scaling", **rope)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    theirs = transformers.AutoModel.from_config(config).rotary_emb.inv_freq
    assert open_model(tmp_path).config.frequencies == pytest.approx(theirs.tolist(), rel=1e-5)


def old_sentencepiece(folder):
    """As TinyLlama's and Mistral's: tokenizer.json is older than the setting `legacy`."""
    metadata = sentencepiece(320)
    core = open_model(convert(folder, folder / "toy.gguf", metadata=metadata)).tokenizer._core
    core.save(str(folder / "tokenizer.json"))
    edit_json(
        folder / "tokenizer_config.json",
        tokenizer_class="LlamaTokenizer",
        legacy=False,
        bos_token="<s>",
        eos_token="</s>",
        chat_template="the</s>hello {{ messages[0].content }}</s>the",
    )
    return folder


@pytest.mark.parametrize("kind", ["toy", "SentencePiece", "real"])
def test_the_tokens_are_the_same(tmp_path, kind):
    folder = smollm() if kind == "real" else toy.write(tmp_path, SMALL)
    if kind == "SentencePiece":
        old_sentencepiece(folder)
    ours, theirs = open_model(folder).tokenizer, transformers.AutoTokenizer.from_pretrained(folder)
    assert [ours.encode(text) for text in TEXTS] == [theirs.encode(text) for text in TEXTS]
    for text in (TEXTS[0], " ".join(TEXTS)):
        chat = [{"role": "user", "content": text}]
        expected = theirs.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        assert ours.encode_chat(text) == expected
