"""From the metadata of a GGUF file to a Tokenizer that splits text as llama.cpp does."""

from typing import NamedTuple

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from kernelsteps.model.chat import Template
from kernelsteps.model.settings import Settings
from kernelsteps.model.tokenizer import Tokenizer
from kernelsteps.runtime.errors import ModelError

_KEY = "tokenizer.ggml."
_SPACE = "▁"  # SentencePiece's
# llama.cpp stops at these by name, since many files list only one of their ends.
_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>")


class _Splitting(NamedTuple):
    """How a byte-level tokenizer cuts text into words, which a file gives only by name."""

    patterns: tuple[str, ...]  # each cuts the pieces that the one before has left
    whole_words: bool = False  # whether a word in the vocabulary skips the merges
    bos: bool = False  # if the file does not say


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_LEAD, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LLAMA3 = (
    rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_LEAD}\p{{L}}+|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _BLANKS
)
_TEKKEN = (
    f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _BLANKS
)
_SPLITTINGS = {
    "default": _Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2": _Splitting((_GPT2,)),
    "smollm": _Splitting((r"\p{N}", _GPT2)),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _Splitting((_LLAMA3,), True, True)),
    "tekken": _Splitting((_TEKKEN,), True, True),
}


def read_tokenizer(name: str, settings: Settings, vocab: int) -> Tokenizer | None:
    """None for a file without a vocabulary."""
    if settings.get(_KEY + "model") in (None, "none", "no_vocab"):
        return None
    model = settings.choice(_KEY + "model", ("gpt2", "llama"))
    tokens = settings.items(_KEY + "tokens", str)
    kinds: list[int] = [TokenType.NORMAL] * len(tokens)
    if settings.get(_KEY + "token_type") is not None:
        kinds = settings.items(_KEY + "token_type", int, len(tokens))
    ids = {token: n for n, token in enumerate(tokens) if kinds[n] != TokenType.UNUSED}
    roles = _roles(settings, len(tokens), sentencepiece=model == "llama")
    if model == "llama":
        core, bos = _sentencepiece(settings, ids, kinds), True
    else:
        splitting = _SPLITTINGS[settings.choice(_KEY + "pre", _SPLITTINGS, "default")]
        core, bos = _byte_level(settings, ids, splitting), splitting.bos
    _add_whole_tokens(core, ids, kinds)
    bos = settings.flag(_KEY + "add_bos_token", bos)
    stops = [roles[role] for role in ("eos", "eot", "eom") if role in roles]
    stops += [ids[end] for end in _ENDS if end in ids]
    return Tokenizer(
        name,
        core,
        vocab=vocab,
        start=[roles["bos"]] if bos and "bos" in roles else [],
        stops=stops,
        template=_template(name, settings, {role: tokens[n] for role, n in roles.items()}),
        start_chats=True,  # as llama.cpp does. transformers leaves it to the template
    )


def _roles(settings: Settings, size: int, sentencepiece: bool) -> dict[str, int]:
    roles = {}
    defaults = {"unknown": 0, "bos": 1, "eos": 2} if sentencepiece else {}
    for role in ("bos", "eos", "eot", "eom", "unknown", "padding"):
        key = f"{_KEY}{role}_token_id"
        token = settings.get(key, defaults.get(role))
        if type(token) is int and 0 <= token < size:
            roles[role] = token
        elif token is not None and role in ("bos", "eos"):  # the others are often -1 for none
            raise settings.wrong(key, f"one of the {size} tokens")
    return roles


def _template(name: str, settings: Settings, roles: dict[str, str]) -> Template | None:
    source = settings.get("tokenizer.chat_template", "")
    if not isinstance(source, str):
        raise settings.wrong("tokenizer.chat_template", "a string")
    # Templates say unk_token and pad_token.
    tokens = {f"{role[:3]}_token": token for role, token in roles.items()}
    return Template(name, source, tokens) if source else None


def _byte_level(
    settings: Settings, ids: dict[str, int], splitting: _Splitting
) -> tokenizers.Tokenizer:
    merges = []
    for merge in settings.items(_KEY + "merges", str):
        left, _, right = merge.partition(" ")
        if not (left in ids and right in ids and left + right in ids):
            raise ModelError(
                f"{settings.source} is damaged: it merges {merge[:80]!r}, "
                "but lacks the tokens for that. Download it again"
            )
        merges.append((left, right))
    core = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=splitting.whole_words))
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_bytes])
    core.decoder = decoders.ByteLevel()
    return core


def _sentencepiece(
    settings: Settings, ids: dict[str, int], kinds: list[int]
) -> tokenizers.Tokenizer:
    """It joins the neighbours that make the token of the best score, so scores give the merges."""
    scores = settings.items(_KEY + "scores", float, len(kinds))
    pieces = [token for token, n in ids.items() if kinds[n] == TokenType.NORMAL]
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(pieces, key=lambda piece: -scores[ids[piece]])
        for cut in range(min(len(piece), 256) - 1, 0, -1)
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    unknown = next((token for token, n in ids.items() if kinds[n] == TokenType.UNKNOWN), None)
    options = {"unk_token": unknown} if unknown else {}
    core = tokenizers.Tokenizer(models.BPE(ids, merges, byte_fallback=True, **options))
    inward: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
    outward = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if settings.flag(_KEY + "add_space_prefix", True):
        inward.append(normalizers.Prepend(_SPACE))
        outward.append(decoders.Replace(Regex(r"\A "), ""))
    core.normalizer = normalizers.Sequence(inward)
    core.decoder = decoders.Sequence(outward)
    return core


def _add_whole_tokens(core: tokenizers.Tokenizer, ids: dict[str, int], kinds: list[int]) -> None:
    """These are found in a text before it is cut into words."""
    special = (TokenType.CONTROL, TokenType.UNKNOWN)
    core.add_tokens(
        [
            AddedToken(token, normalized=False, special=kinds[n] in special)
            for token, n in ids.items()
            if kinds[n] in (*special, TokenType.USER_DEFINED)
        ]
    )
