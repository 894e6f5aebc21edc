"""The configs that `auto_tune_gemm` has chosen: one versioned JSON file, for all cards."""

import contextlib
import dataclasses
import functools
import json
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from kernelsteps.ops.gemm.config import GemmConfig
from kernelsteps.ops.gemm.product import Product
from kernelsteps.runtime import user_folders, warm
from kernelsteps.runtime.cards import Card
from kernelsteps.runtime.files import lock, write_atomically
from kernelsteps.sim.printable import printable

KIND, FORMAT = "kernelsteps tuning choices", 1

Choices = Mapping[str, Mapping[str, GemmConfig]]  # by card, and then by problem


def path() -> Path | None:
    """KERNELSTEPS_TUNING_FILE, or the platform's usual place. None if that needs a missing home."""
    given = os.environ.get("KERNELSTEPS_TUNING_FILE")
    try:
        return Path(given).expanduser() if given else _usual_path()
    except RuntimeError:
        return None


@functools.cache
def _usual_path() -> Path | None:
    folder = user_folders.data()
    return folder / "tuning.json" if folder else None


def _warn(text: str) -> None:
    warnings.warn(printable(text), stacklevel=1)


def _card_key(card: Card) -> str:
    return f"{card.name}, {card.multiprocessors} SMs"


def _problem_key(product: Product) -> str:
    """Such as "float16 64x4096x4096 NTN". A "T" is a column-major A, B or C."""
    matrices = product.a, product.b.transposed(), product.c
    layouts = "".join("T" if 1 not in (v.strides[-1], v.shape[-1]) else "N" for v in matrices)
    sizes = "x".join(map(str, (*product.c.shape, product.a.shape[-1])))
    return f"{product.a.dtype} {sizes} {layouts}"


def _parse(content: Any) -> Choices:
    if not isinstance(content, dict) or content.get("kind") != KIND:
        raise ValueError("it is not a file of tuning choices")
    if content.get("format") != FORMAT:
        raise ValueError(
            f"it has format {content.get('format')!r}, and this version reads {FORMAT}"
        )
    try:
        return {
            card: {problem: GemmConfig(**fields) for problem, fields in problems.items()}
            for card, problems in content["gemm"].items()
        }
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"it is damaged ({error})") from None


@functools.lru_cache(maxsize=1)
def _read(file: Path, stamp: tuple[int, ...]) -> Choices | None:
    try:
        return _parse(json.loads(file.read_bytes()))
    except (OSError, ValueError, RecursionError) as error:
        _warn(f"{file} is ignored, and the library chooses: {error}")
        return None


def _choices(file: Path | None) -> Choices | None:
    """None for a file that cannot be used, which is noted once."""
    if file is None:
        return {}
    try:
        status = file.stat()
    except OSError:
        return {}
    if status.st_size == 0 and file.is_file():  # as mktemp leaves it
        return {}
    return _read(file, (status.st_ino, status.st_mtime_ns, status.st_size))


warm.WATCHED.append(lambda: _choices(path()))  # another process may tune


def recall(card: Card, product: Product) -> GemmConfig | None:
    """What was chosen for this very problem on this card."""
    own = (_choices(path()) or {}).get(_card_key(card))
    return own.get(_problem_key(product)) if own else None


@contextlib.contextmanager
def _alone(folder: Path) -> Iterator[None]:
    """So that two processes that tune at once both keep their choices."""
    handle = os.open(folder, os.O_RDONLY)
    try:
        lock(handle)
        yield
    finally:
        os.close(handle)


def remember(card: Card, product: Product, config: GemmConfig) -> None:
    """Add a choice. A file that is not ours to read is left as it is, with a note."""
    if not (given := path()):
        cure = "set KERNELSTEPS_TUNING_FILE to the full path of a file for it"
        _warn(f"the choice is not remembered, because {user_folders.NO_HOME}: {cure}")
        return
    file = Path(os.path.realpath(given))  # so that a link stays a link
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with _alone(file.parent):
            if (known := _choices(file)) is None:
                raise OSError("it holds something else: move it away, or upgrade kernelsteps")
            own = {**known.get(_card_key(card), {}), _problem_key(product): config}
            content = {"kind": KIND, "format": FORMAT, "gemm": {**known, _card_key(card): own}}
            text = json.dumps(content, indent=1, default=dataclasses.asdict)
            write_atomically(file, f"{text}\n".encode())
    except OSError as error:
        _warn(f"the choice is not remembered in {file}: {error}")
    warm.forget()
