"""The cards that have been probed: their versioned JSON files, and finding one by its name."""

import dataclasses
import functools
import math
import os
import re
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, field_validator

from kernelsteps.measure import versioned
from kernelsteps.runtime import sources, user_folders
from kernelsteps.runtime.cards import Card, Multiprocessor
from kernelsteps.runtime.files import write_atomically
from kernelsteps.sim.printable import printable
from kernelsteps.sim.timing.speeds import Speeds

FORMAT = 1
BUNDLED = sources.BUNDLED / "common/results/cards"
STORED = "nvidia-h100-80gb-hbm3"  # the card of the stored results
# These are differences, or absent on some cards. Any other number may be divided by.
_MAY_BE_ZERO = "block_start", "warp_start", "block_turnaround", "wgmma_latency", "reserved_bytes"
_CURE = "`kernelsteps probe` adds the card that it runs on"


class ProbedCard(BaseModel):
    """One run of `kernelsteps probe`."""

    model_config = ConfigDict(frozen=True)

    format: Literal[1] = 1
    date: str
    driver: str
    card: Card
    multiprocessor: Multiprocessor
    speeds: Speeds

    @field_validator("card", "multiprocessor", "speeds")
    @classmethod
    def _is_possible(cls, part: Any) -> Any:
        for name, value in dataclasses.asdict(part).items():
            if isinstance(value, str) and not (slug(value) and value.isprintable()):
                raise ValueError(f"{name} must be printable, with a letter or a digit")
            if type(value) not in (int, float) or (value == 0 and name in _MAY_BE_ZERO):
                continue
            if not 0 < value < math.inf:
                raise ValueError(f"{name} is {value}, but must be a finite number above 0")
        return part

    def save(self, path: Path) -> None:
        """Write the file, whole or not at all."""
        write_atomically(path, (self.model_dump_json(indent=1) + "\n").encode())


def slug(name: str) -> str:
    """A name's words in lower case, with hyphens between them."""
    return "-".join(re.findall("[a-z0-9]+", name.lower()))


def own_folder() -> Path | None:
    """Where the user's own cards lie, or None without a home folder."""
    data = user_folders.data()
    return data / "cards" if data else None


def load(path: Path) -> ProbedCard:
    """Read a file that `ProbedCard.save` wrote. Any failure is a ValueError that names it."""
    try:
        return versioned.load(path, ProbedCard, FORMAT, "a card's file", subject="card")
    except OSError as error:
        raise ValueError(f"{printable(str(path))} cannot be read: {error.strerror}") from None


@functools.cache
def of_the_course() -> ProbedCard:
    """The stored card as it comes with the course, even if the reader has probed its like."""
    return load(BUNDLED / f"{STORED}.json")


def _known() -> dict[str, ProbedCard | ValueError]:
    """By slug, the bundled ones first. A damaged file's error stands under the file's name."""
    known: dict[str, ProbedCard | ValueError] = {}
    for folder in filter(None, (BUNDLED, own_folder())):
        for path in sorted(folder.glob("[!.]*.json")):
            try:
                probed = load(path)
                known[slug(probed.card.name)] = probed
            except ValueError as error:
                known[slug(path.stem)] = error
    return known


def names() -> list[str]:
    """The full name of each card whose file can be read, the bundled ones first."""
    return [one.card.name for one in _known().values() if isinstance(one, ProbedCard)]


def find(caller: str, name: str | os.PathLike[str] | None) -> ProbedCard:
    """The card with this name, or with these whole words in it, or in the file at this path.

    None gives the card of the stored results if that was probed, and otherwise the first.
    """
    if not isinstance(name, str | os.PathLike | None):
        raise TypeError(f"{caller}: card is {name!r}, but must be a card's name or a file's path")
    try:
        if name is None:
            return _usual()
        if isinstance(name, str) and os.sep not in name and not name.endswith(".json"):
            return _named(name)
        return load(Path(os.path.expanduser(name)))  # noqa: PTH111, as Path's raises without a home
    except ValueError as error:
        raise ValueError(f"{caller}: {error}") from None


def _usable(entry: ProbedCard | ValueError) -> ProbedCard:
    if isinstance(entry, ValueError):
        raise ValueError(f"{entry}. Delete that file, or probe its card again")
    return entry


def _usual() -> ProbedCard:
    if not (known := _known()):
        raise ValueError(f"no card has been probed: {_CURE}")
    readable = [one for one in known.values() if isinstance(one, ProbedCard)]
    return _usable(known.get(STORED) or [*readable, *known.values()][0])


def _named(name: str) -> ProbedCard:
    known, words = _known(), slug(name)
    matches = [words] if words in known else [key for key in known if f"-{words}-" in f"-{key}-"]
    if len(matches) == 1:
        return _usable(known[matches[0]])
    problem = "fits several cards" if matches else "has not been probed"
    listed = ", ".join(names()) or "none"
    damage = "".join(f". {one}" for one in known.values() if isinstance(one, ValueError))
    raise ValueError(f"card {name!r} {problem}. Known cards: {listed}. {_CURE}{damage}")
