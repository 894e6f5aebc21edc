"""The special and added tokens that the files beside a tokenizer.json declare.

Which file wins is as in transformers 5.
"""

from collections.abc import Mapping

from tokenizers import AddedToken

from kernelsteps.model.io.files import Find, optional_settings
from kernelsteps.model.io.settings import FileSettings

_LISTED = "added_tokens_decoder"
_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"


def declared_tokens(
    find: Find, settings: FileSettings, own: Mapping[int, AddedToken], defaults: Mapping[str, str]
) -> tuple[list[AddedToken], dict[str, str]]:
    """The tokens found in a text before it is cut into words, and the roles, such as `bos_token`.

    They come from tokenizer_config.json's `settings`, tokenizer.json's `own` tokens, older files,
    and last the `defaults`. One that the vocabulary lacks gets the next free number.
    """
    modern = _LISTED in settings.values  # then the older files are ignored
    older = {} if modern else optional_settings(find, "special_tokens_map.json").values
    settings = FileSettings(settings.source, {**defaults, **settings.values, **older})
    roles, extras = _roles(settings), _extras(settings)
    special = {token.content: token for token in [*roles.values(), *extras]}
    numbered = _listed(settings) if modern else _in_added_tokens_json(find, special) | dict(own)
    added = {token.content: token for _, token in sorted(numbered.items())}
    for token in roles.values():
        added.setdefault(token.content, token).special = True
    for token in extras:
        added.setdefault(token.content, token)
    return list(added.values()), {role: token.content for role, token in roles.items()}


def _roles(settings: FileSettings) -> dict[str, AddedToken]:
    """The usual ones, and any that the model has invented, such as `eot_token`."""
    values = {role: settings.get(role) for role in _ROLES}
    for key, value in settings.values.items():
        if key.endswith("_token") and isinstance(value, str | dict):
            values[key] = value
    if isinstance(named := settings.get("extra_special_tokens"), dict):
        values |= named
    return {
        role: _token(settings, role, value, special=True)
        for role, value in values.items()
        if value is not None
    }


def _extras(settings: FileSettings) -> list[AddedToken]:
    """Special tokens without a role. transformers 5 renamed their list."""
    for key in ("extra_special_tokens", "additional_special_tokens"):
        if (values := settings.get(key)) and isinstance(values, list):
            return [_token(settings, key, value, special=True) for value in values]
    return []


def _listed(settings: FileSettings) -> dict[int, AddedToken]:
    listed = settings.section(_LISTED)
    if not all(key.isdecimal() and len(key) < 10 for key in listed.values):
        raise settings.wrong(_LISTED, "an object whose keys are tokens' numbers")
    return {int(key): _token(listed, key, value) for key, value in listed.values.items()}


def _in_added_tokens_json(find: Find, special: Mapping[str, object]) -> dict[int, AddedToken]:
    numbers = optional_settings(find, "added_tokens.json")
    tokens = {}
    for text, number in numbers.values.items():
        if type(number) is not int:
            raise numbers.wrong(text, "a token's number")
        tokens[number] = _token(numbers, text, text, special=text in special)
    return tokens


def _token(settings: FileSettings, key: str, value: object, special: bool = False) -> AddedToken:
    """`value`, which was found under `key`, is a token's text, or an object with its flags too."""
    fields = FileSettings(settings.source, value if isinstance(value, dict) else {"content": value})
    text = fields.get("content")
    if not isinstance(text, str):
        raise settings.wrong(key, "a token's text")
    flags = {flag: fields.flag(flag) for flag in _FLAGS if fields.get(flag) is not None}
    if special:
        flags["special"] = True
    return AddedToken(text.encode(errors="replace").decode(), **flags)  # JSON allows surrogates
