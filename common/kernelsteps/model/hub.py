"""A model's files from Hugging Face, or from its cache. No network gives a ConnectionError."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import tqdm

from kernelsteps.model.checkpoint import Checkpoint
from kernelsteps.model.folder import SINGLE, open_folder
from kernelsteps.runtime.errors import ModelError

_WAIT_SECONDS = 10
_SETTINGS = "tokenizer_config.json", "generation_config.json"  # a model opens without them


class _NoBar(tqdm):
    """The library's switch for its bars is global, and forgets the user's settings."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(disable=True)  # type: ignore[no-untyped-call]


def open_repository(repository: str, progress: bool) -> Checkpoint:
    """A chat model that is whole in the cache is used as it is, without a word to the network."""
    cached, from_cache = partial(_cached, repository), None
    try:
        from_cache = open_folder(repository, cached)
    except ModelError:
        if cached("config.json") and cached(SINGLE):  # so no download would mend it
            raise
    chats = from_cache and from_cache.tokenizer and from_cache.tokenizer.has_template
    if from_cache and chats and all(map(cached, _SETTINGS)):
        return from_cache
    try:
        listed = _listing(repository, progress)
    except (ConnectionError, ModelError):
        if from_cache:
            return from_cache
        raise
    if "config.json" not in listed and _choices(listed):
        raise ModelError(
            f"{repository} holds GGUF files, so name one, as {repository}/<file>.{_choices(listed)}"
        )
    return open_folder(
        repository, lambda file: _download(repository, file, progress) if file in listed else None
    )


def fetch_file(repository: str, file: str, progress: bool) -> Path:
    """One file, from the cache if it is there."""
    if path := _cached(repository, file):
        return path
    if file not in (listed := _listing(repository, progress)):
        raise ModelError(f"{repository} has no {file}.{_choices(listed)}")
    return _download(repository, file, progress)


def _choices(listed: set[str]) -> str:
    files = sorted(file for file in listed if file.endswith(".gguf"))
    return f" It has {', '.join(files)}" if files else ""


def _cached(repository: str, file: str) -> Path | None:
    with _explained(repository, progress=False):
        path = huggingface_hub.try_to_load_from_cache(repository, file)
    return Path(path) if isinstance(path, str) else None


def _listing(repository: str, progress: bool) -> set[str]:
    """This asks only once, whereas with no network a download would go on trying."""
    with _explained(repository, progress):
        info = huggingface_hub.model_info(repository, timeout=_WAIT_SECONDS)
    return {file.rfilename for file in info.siblings or ()}


def _download(repository: str, file: str, progress: bool) -> Path:
    bar = None if progress else _NoBar
    with _explained(repository, progress):
        return Path(huggingface_hub.hf_hub_download(repository, file, tqdm_class=bar))


@contextmanager
def _explained(repository: str, progress: bool) -> Iterator[None]:
    """Put the library's errors in our words, and keep its log quiet unless progress is wanted."""
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    logger.setLevel(level if progress else logging.CRITICAL)
    try:
        yield
    except Exception as error:  # those of the network have other classes in each version
        raise _explanation(repository, error) from error
    finally:
        logger.setLevel(level)


def _explanation(repository: str, error: Exception) -> Exception:
    if isinstance(error, errors.GatedRepoError):
        return ModelError(
            f"{repository} is gated. Accept its licence at https://huggingface.co/{repository}, "
            "and log in with `hf auth login`"
        )
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
        return ModelError(
            f"there is no folder {repository!r}, and Hugging Face offers no model of that name. "
            "Check the spelling, or for a private model log in with `hf auth login`"
        )
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return ModelError(
            f"{repository} cannot be kept in the cache: {error}. "
            "Make room there, or set HF_HOME to another folder"
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return ConnectionError("HF_HUB_OFFLINE is set")
    reason = str(error.__cause__ or error).partition("\n")[0]
    return ConnectionError(f"HTTP {status}" if status else reason)
