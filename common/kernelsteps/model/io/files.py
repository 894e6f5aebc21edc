"""Reading a model's text files, and saying what is wrong with a file that cannot be read."""

import json
from collections.abc import Callable
from pathlib import Path

from kernelsteps.model.io.settings import FileSettings
from kernelsteps.runtime.errors import ModelError

# From the name of one of a model's files to its path, if it has that file. This may download it.
Find = Callable[[str], Path | None]

_IMPOSTORS = {
    (b"version https://git-lfs",): "is a git-LFS pointer, not the file itself. Run `git lfs pull`",
    (b"<!doctype", b"<html"): "is a web page. Download the file itself, not the page that shows it",
    (b"pk\x03\x04", b"\x80\x02c", b"\x80\x02}", b"\x80\x02\x8a", b"\x80\x04\x95"): (
        "is a zip or a pickle, and pickles are never loaded, since they can run code. "
        "Use the model's safetensors or GGUF"
    ),
}


class Unreachable(ModelError):
    """The model is not in the cache, and Hugging Face cannot be reached or will not serve it."""


def first_bytes(path: Path, count: int = 64) -> bytes:
    """A file's first `count` bytes, or all of them for -1."""
    try:
        with path.open("rb") as file:
            return file.read(count)
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}") from error


def unreadable(path: Path, fault: str) -> ModelError:
    """The error for a file: what it really is, if its start tells, and otherwise `fault`."""
    start = first_bytes(path)
    if not start:
        return ModelError(f"{path} is empty. Download it again")
    for marks, truth in _IMPOSTORS.items():
        if start.lstrip().lower().startswith(marks):
            return ModelError(f"{path} {truth}")
    return ModelError(f"{path} {fault}")


def read_text(path: Path) -> str:
    """In any of the encodings that JSON may have, with or without a byte order mark."""
    data = first_bytes(path, -1)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise unreadable(path, f"is not UTF-8 at byte {error.start}. Save it as UTF-8") from error


def read_settings(path: Path) -> FileSettings:
    text = read_text(path)
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise unreadable(path, f"is not JSON ({error}). Mend it, or download it again") from error
    if not isinstance(values, dict):
        raise ModelError(f"{path} must hold a JSON object, in braces")
    return FileSettings(str(path), values)


def optional_settings(find: Find, file: str) -> FileSettings:
    """The object that one of a model's JSON files holds, which is empty if the model lacks it."""
    path = find(file)
    return read_settings(path) if path else FileSettings(file, {})
