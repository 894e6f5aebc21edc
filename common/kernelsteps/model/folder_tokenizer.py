"""From the tokenizer files of transformers to a Tokenizer."""

import tokenizers
from tokenizers import pre_tokenizers

from kernelsteps.model.chat import Template
from kernelsteps.model.files import Find, read_settings, read_text, unreadable
from kernelsteps.model.settings import Settings
from kernelsteps.model.tokenizer import Tokenizer

_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")


def read_tokenizer(name: str, find: Find, config: Settings, vocab: int) -> Tokenizer | None:
    """None for a model without tokenizer.json. `config` is its config.json."""
    path = find("tokenizer.json")
    if path is None:
        return None
    text = read_text(path)
    try:
        core = tokenizers.Tokenizer.from_str(text)
        core.no_padding()
        core.no_truncation()
        start = _start(core)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic of the library's Rust is not an Exception
        raise unreadable(path, f"is not a tokenizer ({error}). Download it again") from error
    settings = _optional(find, "tokenizer_config.json")
    if settings.get("legacy") is False:
        _space_only_at_the_start(core)
    roles = _roles(_optional(find, "special_tokens_map.json")) | _roles(settings)
    ids = {role: found for role in roles if (found := core.token_to_id(roles[role])) is not None}
    if settings.flag("add_bos_token") and "bos_token" in ids:
        start = [ids["bos_token"]]
    stops = _stops(config) + _stops(_optional(find, "generation_config.json"))
    if "eos_token" in ids:
        stops.append(ids["eos_token"])
    source = _template(find, settings)
    template = Template(name, source, roles) if source else None
    return Tokenizer(name, core, vocab=vocab, start=start, stops=stops, template=template)


def _optional(find: Find, file: str) -> Settings:
    path = find(file)
    return read_settings(path) if path else Settings(file, {})


def _space_only_at_the_start(core: tokenizers.Tokenizer) -> None:
    """An old SentencePiece file also puts one after each special token, unlike transformers."""
    old = core.normalizer and core.normalizer.normalize_str("a b") == "▁a▁b"
    if old and core.pre_tokenizer is None:
        core.normalizer = None
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)


def _start(core: tokenizers.Tokenizer) -> list[int]:
    """What the tokenizer puts before a text. What it puts after one would end the prompt."""
    sample = core.encode("a")
    added = sample.special_tokens_mask
    return list(sample.ids[: added.index(0) if 0 in added else None])


def _roles(settings: Settings) -> dict[str, str]:
    roles = {}
    for role in _ROLES:
        token = settings.get(role)
        text = token.get("content") if isinstance(token, dict) else token
        if isinstance(text, str):
            roles[role] = text.encode(errors="replace").decode()  # JSON can hold lone surrogates
        elif token is not None:
            raise settings.wrong(role, "a token's text")
    return roles


def _stops(settings: Settings) -> list[int]:
    value = settings.get("eos_token_id", [])
    stops = list(value) if isinstance(value, list) else [value]
    if any(type(stop) is not int for stop in stops):
        raise settings.wrong("eos_token_id", "a token's number, or a list of them")
    return stops


def _template(find: Find, settings: Settings) -> str:
    if path := find("chat_template.jinja"):
        return read_text(path)
    source = settings.get("chat_template", "")
    if isinstance(source, list):
        named = settings.items("chat_template", dict)
        source = next((one.get("template") for one in named if one.get("name") == "default"), "")
    if not isinstance(source, str):
        raise settings.wrong("chat_template", "a string, or a list of named templates")
    return source
