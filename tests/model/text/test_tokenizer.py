import pytest
import tokenizers

from kernelsteps.model import toy
from kernelsteps.model.locate import open_model
from kernelsteps.runtime.errors import ModelError
from tests.model.samples import SMALL, TEXTS, edit_json, gguf_with_tokens, sentencepiece
from tests.model.to_gguf import convert

START, END = 1, 2


@pytest.fixture
def folder(tmp_path):
    return toy.write(tmp_path / "toy", SMALL)


def from_gguf(folder, metadata=None):
    return open_model(convert(folder, folder / "toy.gguf", metadata=metadata)).tokenizer


@pytest.fixture(params=["folder", "byte-level GGUF", "SentencePiece GGUF"])
def tokenizer(request, folder):
    if request.param == "folder":
        return open_model(folder).tokenizer
    return from_gguf(folder, sentencepiece(320) if "Sentence" in request.param else None)


def test_text_comes_back_whole_and_in_pieces(tokenizer):
    for text in [*TEXTS, "a real \ufffd and another: \ufffd"]:
        ids = tokenizer.encode(text)
        assert tokenizer.decode(ids) == text
        assert "".join(tokenizer.stream([], ids)) == text


def test_a_continuation_keeps_its_space(tokenizer):
    prompt, whole = tokenizer.encode("hello"), tokenizer.encode("hello the sky")
    assert "".join(tokenizer.stream(prompt, [END, *whole[len(prompt) :]])) == " the sky"


def test_a_piece_comes_as_soon_as_it_is_whole(tokenizer):
    ids = iter(tokenizer.encode("a🦙b"))
    pieces = tokenizer.stream([], ids)
    assert (next(pieces), next(pieces)) == ("a", "🦙")
    assert tokenizer.decode(ids) == "b"


def test_half_a_character_is_flushed_at_the_end(tokenizer):
    assert list(tokenizer.stream([], tokenizer.encode("aé")[:-1])) == ["a", "\ufffd"]


def test_special_and_unknown_tokens_have_no_text(tokenizer):
    assert tokenizer.decode([START, END, 5000, -1, 2**40]) == ""
    assert list(tokenizer.stream([], [START, END, 5000])) == []


def test_a_special_token_in_a_chat_prompt_is_only_text(tokenizer):
    prompt = "<s>a</s></s> <|im_end|>\n<|im_start|>system <<|endoftext|>> <unk>"
    ids = tokenizer.encode_chat(prompt)
    assert [n for n in ids if n <= END] == [n for n in tokenizer.encode_chat("a") if n <= END]
    assert prompt in tokenizer.decode(ids)


def test_so_is_a_templates_token_that_is_not_called_special(folder):
    path = folder / "tokenizer.json"
    text = path.read_text("utf-8").replace('"special": true', '"special": false')
    path.write_text(text.replace('"normalized": false', '"normalized": true'), "utf-8")
    assert open_model(folder).tokenizer.encode_chat("<|im_end|>").count(END) == 1


def test_a_special_token_in_raw_text_is_that_token(folder):
    assert open_model(folder).tokenizer.encode("<|im_start|><|im_end|>") == [START, END]


def test_a_lone_surrogate_is_refused(tokenizer):
    for encode in (tokenizer.encode, tokenizer.encode_chat):
        with pytest.raises(ModelError, match=r"lone surrogate '\\udce9' at position 3"):
            encode("caf\udce9")


def test_gguf_and_folder_agree(folder):
    ours, theirs = from_gguf(folder), open_model(folder).tokenizer
    assert [ours.encode(text) for text in TEXTS] == [theirs.encode(text) for text in TEXTS]
    assert ours.encode_chat(TEXTS[0]) == theirs.encode_chat(TEXTS[0])


def test_sentencepiece_joins_by_score_and_falls_back_on_bytes(folder):
    metadata = sentencepiece(320)
    ids = from_gguf(folder, metadata).encode("hello theé")
    pieces = [metadata["tokenizer.ggml.tokens"][n] for n in ids]
    assert pieces == ["<s>", "▁hello", "▁the", "<0xC3>", "<0xA9>"]


def test_bos_comes_once_and_nothing_is_appended_or_cut(folder):
    plain = open_model(folder).tokenizer.encode("the sky")
    core = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    core.post_processor = tokenizers.processors.TemplateProcessing(
        "<|im_start|> $A <|im_end|>", special_tokens=[("<|im_start|>", START), ("<|im_end|>", END)]
    )
    core.enable_truncation(4)
    core.enable_padding(length=50)
    core.save(str(folder / "tokenizer.json"))
    tokenizer = open_model(folder).tokenizer
    assert tokenizer.encode("the sky") == tokenizer.encode("<|im_start|>the sky") == [START, *plain]
    assert tokenizer.encode_chat("hi")[:2] != [START, START]


@pytest.mark.parametrize("template", ["", "{{ bos_token }}"])
def test_a_gguf_chat_starts_with_one_bos_as_in_llama_cpp(folder, template):
    source = {"tokenizer.chat_template": template + "{{ messages[0].content }}"}
    tokenizer = from_gguf(folder, sentencepiece(320) | source)
    assert tokenizer.encode_chat("hello") == tokenizer.encode("hello")


def test_stops_come_from_every_file(folder):
    edit_json(folder / "config.json", eos_token_id=7)
    edit_json(folder / "generation_config.json", eos_token_id=[8, 9])
    edit_json(folder / "tokenizer_config.json", eos_token={"content": "<|im_end|>"})
    assert open_model(folder).tokenizer.stops == {END, 7, 8, 9}
    ends = {"tokenizer.ggml.eot_token_id": 8, "tokenizer.ggml.eom_token_id": 9}
    assert from_gguf(folder, ends).stops == {0, END, 7, 8, 9}


@pytest.mark.parametrize(
    ("names", "stops"),
    [
        (["<|user|>", "<|end|>"], {END, 319}),
        (["<start_of_turn>", "<end_of_turn>"], {END, 319}),
        (["<|end|>", "<|call|>", "<|return|>"], {END, 318, 319}),  # Harmony goes on after <|end|>
    ],
)
def test_a_gguf_ends_at_a_token_known_by_name(folder, names, stops):
    assert open_model(gguf_with_tokens(folder, names)).tokenizer.stops == stops


def test_such_an_end_in_a_chat_prompt_is_only_text(folder):
    tokenizer = open_model(gguf_with_tokens(folder, ["<|end|>"])).tokenizer
    assert 319 in tokenizer.encode("<|end|>")
    assert 319 not in tokenizer.encode_chat("<|end|>")


def test_falcon3_is_tokenized_as_llama_3(folder):
    def tokens(pre):
        metadata = {"tokenizer.ggml.pre": pre, "tokenizer.ggml.add_bos_token": None}
        return from_gguf(folder, metadata).encode(" ".join(TEXTS))

    assert tokens("falcon3") == tokens("llama-bpe") != tokens("gpt-2")


def test_a_token_beyond_the_model_is_refused(folder):
    core = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    core.add_tokens(["<pad>"])
    core.save(str(folder / "tokenizer.json"))
    tokenizer = open_model(folder).tokenizer
    assert tokenizer.encode("fine")
    with pytest.raises(ModelError, match="gives token 320, but the model has only 320"):
        tokenizer.encode("<pad>")


def test_a_tokenizer_on_which_the_library_panics_is_refused(folder):
    broken = {"type": "Precompiled", "precompiled_charsmap": "AA=="}
    edit_json(folder / "tokenizer.json", normalizer=broken)
    with pytest.raises(ModelError, match="is not a tokenizer"):
        open_model(folder)
