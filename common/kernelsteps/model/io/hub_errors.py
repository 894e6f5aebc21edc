"""The errors of huggingface_hub, as ours: each names its cause and its cure."""

from typing import Any

from huggingface_hub import errors

from kernelsteps.model.io.files import Unreachable
from kernelsteps.runtime.errors import ModelError

_BAD_TOKEN = "Invalid credentials"  # how the server's message starts


def explained(repository: str, error: BaseException) -> ModelError:
    """The error for one that was raised while asking for `repository`."""
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__  # a download wraps most refusals as if there were no network
    if isinstance(error, errors.GatedRepoError):
        return ModelError(
            f"{repository} is gated. Accept its licence at https://huggingface.co/{repository}, "
            "and log in with `hf auth login`"
        )
    if isinstance(error, errors.HFValidationError):
        return _unknown(repository)
    response = getattr(error, "response", None)
    if response is not None and response.status_code >= 400:
        return _refusal(repository, response)
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return ModelError(
            f"{repository} cannot be kept in the cache: {error}. "
            "Make room there, or set HF_HOME to another folder"
        )
    reason = str(error.__cause__ or error).partition("\n")[0]
    if isinstance(error, errors.OfflineModeIsEnabled):
        reason = "HF_HUB_OFFLINE is set"
    return Unreachable(
        f"{repository} is no file or folder here, it is not in the cache, and Hugging Face "
        f"cannot be reached ({reason}). Check the path, or connect to the network"
    )


def _refusal(repository: str, response: Any) -> ModelError:
    status, words = response.status_code, response.headers.get("X-Error-Message", "")
    answer = f"HTTP {status}" + f": {words[:300]!r}" * bool(words)
    if status == 401 and words.startswith(_BAD_TOKEN):
        return ModelError(
            f"Hugging Face does not accept your access token for {repository} ({answer}). "
            "Log in again with `hf auth login`, or correct HF_TOKEN, which wins over that"
        )
    if status in (401, 404):
        return _unknown(repository)
    if status == 403:
        return Unreachable(
            f"access to {repository} on Hugging Face is forbidden ({answer}). Check that your "
            "access token has the permission to read it, and that no proxy or firewall blocks it"
        )
    if status == 429:
        return Unreachable(
            f"Hugging Face has had too many requests from you, and holds back {repository} "
            f"({answer}). Try again in a few minutes, or for a higher rate limit log in with "
            "`hf auth login`"
        )
    return Unreachable(f"Hugging Face fails to serve {repository} ({answer}). Try again later")


def _unknown(repository: str) -> ModelError:
    return ModelError(
        f"there is no folder {repository!r}, and Hugging Face offers no model of that name. "
        "Check the spelling, or for a private model log in with `hf auth login`"
    )
