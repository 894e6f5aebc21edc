"""A prompt far beyond the context is refused from its start, and one that fits never is."""

import itertools
from dataclasses import replace

import pytest
import tokenizers

from kernelsteps.model import toy
from kernelsteps.model.arguments import checked_prompt, checked_tokens
from kernelsteps.model.locate import open_model
from kernelsteps.model.text.tokenizer import Tokenizer
from kernelsteps.runtime.errors import ModelError
from tests.model.samples import SMALL, edit_json, sentencepiece
from tests.model.to_gguf import convert

BLANKS = " " * 300_000


@pytest.fixture
def folder(tmp_path):
    return toy.write(tmp_path, SMALL)


def assert_fits_exactly(tokenizer, prompt, raw):
    tokens = tokenizer.encode(prompt) if raw else tokenizer.encode_chat(prompt)
    config = replace(SMALL, context=len(tokens) + 1)
    assert checked_prompt(tokenizer, prompt, raw, config) == tokens
    return len(tokens)


@pytest.mark.thorough
@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("kind", ["byte-level", "SentencePiece"])
@pytest.mark.parametrize("unit", ["the rain in spain ", "a", "日"])
def test_megabytes_are_refused_after_a_small_part(folder, monkeypatch, raw, kind, unit):
    if kind == "SentencePiece":
        folder = convert(folder, folder / "toy.gguf", metadata=sentencepiece(320))
    tokenizer, read, ids = open_model(folder).tokenizer, [], Tokenizer._ids

    def counted(self, core, text):
        read.append(len(text))
        assert sum(read) < 10**5
        return ids(self, core, text)

    monkeypatch.setattr(Tokenizer, "_ids", counted)
    with pytest.raises(ModelError, match=r"over 2,048 tokens in its 3,600,000 characters"):
        checked_prompt(tokenizer, unit * (3_600_000 // len(unit)), raw, SMALL)


def test_length_is_the_cause_when_the_template_fails_on_it(folder):
    edit_json(folder / "tokenizer_config.json", chat_template="{{ messages[0].content * 10**4 }}")
    with pytest.raises(ModelError, match="over 2,048 tokens"):
        checked_prompt(open_model(folder).tokenizer, "a" * 10**6, False, SMALL)


@pytest.mark.thorough
@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("unit", ["the rain in spain ", "<|endoftext|>"])
def test_a_long_prompt_that_fits_to_the_token_is_taken(folder, raw, unit):
    assert assert_fits_exactly(open_model(folder).tokenizer, unit * 11_000, raw) >= 11_000


def test_so_is_one_that_the_template_trims(folder):
    edit_json(folder / "tokenizer_config.json", chat_template="{{ messages[0].content | trim }}")
    assert assert_fits_exactly(open_model(folder).tokenizer, f"{BLANKS}a{BLANKS}", False) == 1


def test_so_is_one_whose_spaces_a_token_swallows(folder):
    token = {"content": "<|im_end|>", "special": True, "lstrip": True, "rstrip": True}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder={"2": token})
    prompt = f"{BLANKS}<|im_end|>{BLANKS}"
    assert assert_fits_exactly(open_model(folder).tokenizer, prompt, True) == 1


def test_so_is_one_that_is_a_single_unknown_token():
    model = tokenizers.models.BPE({"<unk>": 0}, [], unk_token="<unk>", fuse_unk=True)
    tokenizer = Tokenizer("toy", tokenizers.Tokenizer(model), vocab=1)
    assert assert_fits_exactly(tokenizer, "日" * 300_000, True) == 1


def test_endless_tokens_are_refused():
    with pytest.raises(ModelError, match="at least 2,049 tokens"):
        checked_tokens("stream", itertools.repeat(1), SMALL)
